"""What a conversion of the real model would be, for each Mac."""

import json

import pytest

from exaone_mlx import CapacityError, InputError, convert
from exaone_mlx.bench.scale import REAL_WIDTH, raw_config
from exaone_mlx.quantize import recipe
from exaone_mlx.units import GIB


@pytest.fixture
def real_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(raw_config(REAL_WIDTH) | {"num_nextn_predict_layers": 1}))
    return tmp_path


def test_plans_for_each_mac(real_config):
    plans = {gb: convert(real_config, dry_run=True, fit=f"{gb}GB").summary for gb in (96, 128, 256, 512)}
    wired_gb = {96: 88, 128: 120, 256: 240, 512: 384}
    for gb, plan in plans.items():
        assert plan.memory <= 0.95 * wired_gb[gb] * GIB and plan.longest_context >= 32768
    assert 2.5 < plans[96].bits_per_weight < plans[128].bits_per_weight < 4.5 < 8 < plans[256].bits_per_weight
    assert "iogpu.wired_limit_mb=122880" in plans[128].wired_limit and plans[512].wired_limit is None
    assert convert(real_config, dry_run=True).summary.bits_per_weight == pytest.approx(5.55, abs=0.05)
    two = convert(real_config, dry_run=True, fit="128GB", macs=2).summary
    assert two.bits_per_weight > 7.5 and two.memory <= 0.95 * 120 * GIB
    with pytest.raises(CapacityError, match="cannot hold"):
        convert(real_config, dry_run=True, fit="64GB")
    with pytest.raises(InputError, match="1, 2, 4, 8"):
        convert(real_config, dry_run=True, macs=3)


def test_the_sysctl_is_asked_for_from_95_percent_of_the_default_limit(real_config):
    summary = convert(real_config, dry_run=True, bpw=4.9).summary
    assert 0.95 * 144 * GIB < summary.memory < 144 * GIB
    assert summary.wired_limit == "sudo sysctl iogpu.wired_limit_mb=184320"


def test_a_mac_that_cannot_hold_the_default_gets_the_best_that_fits(real_config, monkeypatch):
    monkeypatch.setattr(recipe.sys, "platform", "darwin")
    monkeypatch.setattr(recipe.memory, "physical_memory", lambda: 128 * GIB)
    summary = convert(real_config, dry_run=True).summary
    assert (
        "does not fit this 128 GB Mac" in summary.note
        and summary.size == convert(real_config, dry_run=True, fit="128GB").summary.size
    )
