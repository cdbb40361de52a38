"""What a conversion of the real model would be, for each Mac."""

import json
import random
import re

import mlx.core as mx
import pytest

from exaone_mlx import CapacityError, InputError, convert
from exaone_mlx.checkpoint.files import TYPE_NAMES, Entry, Files, Folder
from exaone_mlx.cli.main import main
from exaone_mlx.converter.options import Options
from exaone_mlx.converter.publish import model_card
from exaone_mlx.converter.recipe import Recipe
from exaone_mlx.kernels import language
from exaone_mlx.machine import memory
from exaone_mlx.model.linear import Linear
from exaone_mlx.model.network import Model
from exaone_mlx.model.synthetic import REAL_WIDTH, raw_config
from exaone_mlx.runtime.startup import Settings, memory_limit, outline_model
from exaone_mlx.support.units import GIB
from tests.support.mac import pretend_mac
from tests.support.processes import run
from tools.rigs.servers import ROOT


@pytest.fixture
def real_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(raw_config(REAL_WIDTH) | {"num_nextn_predict_layers": 1}))
    return tmp_path


def test_plans_for_each_mac(real_config):
    plans = {gb: convert(real_config, dry_run=True, fit=f"{gb}GB").summary for gb in (96, 128, 256, 512)}
    wired_gb = {96: 88, 128: 120, 256: 240, 512: 384}
    for gb, plan in plans.items():
        assert plan.memory <= 0.95 * wired_gb[gb] * GIB and plan.longest_context >= 65536
    assert 2.5 < plans[96].bits_per_weight < plans[128].bits_per_weight < 4.5 < 7.9 < plans[256].bits_per_weight
    assert "iogpu.wired_limit_mb=122880" in plans[128].wired_limit and plans[512].wired_limit is None
    assert convert(real_config, dry_run=True).summary.bits_per_weight == pytest.approx(5.55, abs=0.05)
    two = convert(real_config, dry_run=True, fit="128GB", macs=2).summary
    assert two.bits_per_weight > 7.5 and two.memory <= 0.95 * 120 * GIB
    with pytest.raises(CapacityError, match="cannot hold"):
        convert(real_config, dry_run=True, fit="64GB")
    with pytest.raises(InputError, match="1, 2, 4, 8"):
        convert(real_config, dry_run=True, macs=3)


def test_the_sysctl_is_asked_for_from_95_percent_of_the_default_limit(real_config):
    summary = convert(real_config, dry_run=True, bpw=5.4).summary
    default_limit = memory.default_wired_on_mac(192 * GIB)
    assert 0.95 * default_limit < summary.memory < default_limit
    assert summary.wired_limit.startswith("sudo sysctl iogpu.wired_limit_mb=184320 ")


@pytest.mark.parametrize("calibration", [True, False])
@pytest.mark.parametrize("installed", [64, 96, 192])
def test_the_default_is_the_same_on_every_mac(real_config, monkeypatch, installed, calibration):
    pretend_mac(monkeypatch, installed)
    summary = convert(real_config, dry_run=True, calibration=calibration).summary
    assert summary.bits_per_weight == pytest.approx(5.55, abs=0.05) and not summary.risk
    if installed < 192:
        assert f"does not fit this {installed} GB Mac" in summary.note and summary.note in summary.lines()
        assert "stream its experts from the SSD" in summary.note and "We recommend --bpw 4.5" in summary.note
    else:
        assert not summary.note


@pytest.mark.parametrize(
    "options, small",
    [
        ({"q_bits": 4}, True),
        ({"q_bits": 3, "calibration": False}, True),
        ({"fit": "96GB"}, True),
        ({"bpw": 4.4}, True),
        ({"bpw": 5.1, "calibration": False}, True),
        ({"bpw": 4.5}, False),
        ({"q_bits": 5}, False),
        ({"fit": "256GB"}, False),
        ({"quantize": False}, False),
    ],
)
def test_small_plans_say_what_they_risk(real_config, options, small):
    lines = convert(real_config, dry_run=True, **options).summary.lines()
    assert any("Reasoning is at risk" in line for line in lines) == small


@pytest.mark.parametrize("options", [{}, {"q_group_size": 32}, {"macs": 2}, {"bpw": 5.6}, {"fit": "192GB"}])
def test_no_measurement_takes_a_plan_of_the_default_size_or_more_under_5_bits(real_config, options):
    plan, rng = Recipe(Folder(real_config).config, True, 2, Options(**options)).plan, random.Random(0)
    plan.measured = {unit.name: 10 ** rng.uniform(-9, 0) for unit in plan.choices if unit.sensitivity}
    formats = plan.forecast()
    assert min(format.bits for format in formats.values()) == 5 and plan.nbytes(formats) <= plan.budget


@pytest.mark.parametrize("options", [{}, {"fit": "128GB"}, {"fit": "96GB"}, {"bpw": 2.45}, {"bpw": 4.5, "macs": 2}])
def test_k_exaone_keeps_6_bits_outside_its_routed_experts_whatever_is_measured(real_config, options):
    plan, rng = Recipe(Folder(real_config).config, True, 2, Options(**options)).plan, random.Random(0)
    plan.measured = {unit.name: 10 ** rng.uniform(-9, 0) for unit in plan.choices if unit.sensitivity}
    formats = plan.forecast()
    others = [format.bits for name, format in formats.items() if "switch_mlp" not in name and "mtp" not in name]
    assert len(others) == 2 + 4 * 48 and min(others) == 6 and plan.nbytes(formats) <= plan.budget


def test_a_model_with_few_experts_does_not_pay_for_that_floor(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(raw_config(REAL_WIDTH) | {"num_experts": 32}))
    assert min(convert(tmp_path, dry_run=True, bpw=3.9).summary.formats["attention out"]) < "6-bit"


def test_a_size_too_small_for_that_floor_is_refused_unless_it_was_begun(real_config):
    with pytest.raises(InputError, match=r"at least 2\.4"):
        convert(real_config, dry_run=True, bpw=2.3)
    begun = Recipe(Folder(real_config).config, True, 2, Options(bpw=2.3), budget=68 * 10**9)
    assert begun.summary().bits_per_weight < 2.45


def test_the_toys_default_conversion_has_no_matrix_under_5_bits(converted_demo):
    formats = converted_demo.summary.formats.values()
    assert min(int(name.partition("-")[0]) for counts in formats for name in counts) >= 5


def test_a_mac_too_small_even_to_stream_is_not_told_to(real_config, monkeypatch):
    pretend_mac(monkeypatch, 16)
    note = convert(real_config, dry_run=True).summary.note
    assert "No size of this model runs on this 16 GB Mac" in note and "stream" not in note


@pytest.mark.parametrize(
    "installed, flags, limits",
    [
        (16, [], []),
        (64, [], ["57344"]),
        (128, [], ["122880"]),
        (192, [], ["184320"]),
        (512, [], []),
        (64, ["--q-bits", "4"], ["57344"]),
        (128, ["--fit", "256GB"], ["122880"]),
        (128, ["--fit", "128GB", "--macs", "2"], ["122880"]),
        (64, ["--fit", "128GB", "--macs", "2"], []),
        (256, ["--fit", "128GB"], []),
    ],
)
def test_the_only_wired_limit_printed_is_this_macs(real_config, monkeypatch, capsys, installed, flags, limits):
    pretend_mac(monkeypatch, installed)
    main(["convert", "--hf-path", str(real_config), "--dry-run", *flags])
    assert re.findall(r"wired_limit_mb=(\d+)", capsys.readouterr().out) == limits


def test_a_model_card_sets_no_limit_for_whoever_reads_it(real_config):
    summary = convert(real_config, dry_run=True).summary
    card = model_card(Folder(real_config), summary, None, custom_code=False)
    assert "wired_limit_mb" not in card and "exaone-mlx doctor" in card


def test_a_context_may_be_given_in_thousands(real_config, capsys):
    main(["convert", "--hf-path", str(real_config), "--dry-run", "--context", "128K"])
    assert "with a 131072-token context" in capsys.readouterr().out
    with pytest.raises(InputError, match="not a number of tokens"):
        convert(real_config, dry_run=True, context="1.5")


def test_a_dry_run_prints_the_risk(real_config):
    assert "Reasoning is at risk" in run("convert.py", "--hf-path", real_config, "--dry-run", "--q-bits", 4).stdout


@pytest.mark.parametrize("options, warning", [({"q_bits": 4}, "Reasoning is at risk"), ({}, "No size of this model")])
def test_warnings_come_before_any_work(tiny_folder, tmp_path, monkeypatch, caplog, options, warning):
    pretend_mac(monkeypatch, 1 / 128)
    logged = []
    result = convert(
        tiny_folder, tmp_path / "out", calibration=False, progress=lambda *_: logged.append(caplog.text), **options
    )
    assert warning in logged[0]
    assert "No size of this model" not in (result.path / "README.md").read_text()


class PlannedCheckpoint(Files):
    """The headers that a plan would write, and no weights."""

    def __init__(self, folder, recipe):
        self.name, self.raw_config, self.entries = "planned", Folder(folder).raw_config, {}
        forecast = recipe.plan.forecast()
        self._formats = {path: forecast[unit.name] for unit in recipe.units for path in unit.paths}
        Model(recipe.config, self)

    def __contains__(self, name):
        return True

    def array(self, name, *shape, dtype=mx.bfloat16):
        self.entries[name] = Entry("", TYPE_NAMES[str(dtype)], shape, 0)
        return mx.zeros(shape, dtype)

    def linear(self, path, *shape):
        format, (*leading, columns) = self._formats[path], shape
        weight = self.array(f"{path}.weight", *leading, columns * format.bits // 32, dtype=mx.uint32)
        grids = [self.array(f"{path}.{part}", *leading, columns // format.group_size) for part in ("scales", "biases")]
        return Linear([weight, *grids], format)

    def materialize(self, module):
        pass

    def read_range(self, file, offset, size):
        raise AssertionError("planning reads no weights")

    version = read_range


def documented_plans():
    rows = re.findall(
        r"^\| (\d+) GB \| (.+?) \|.*\| (\d+)K \| (.+?) \|$", (ROOT / "docs/converting.md").read_text(), re.M
    )
    assert len(rows) > 5
    return rows


@pytest.mark.parametrize("kv_bits", [None, 8])
@pytest.mark.parametrize(("installed", "flag", "context", "wired_mb"), documented_plans())
def test_the_context_that_a_plan_promises_is_what_load_gives(
    real_config, monkeypatch, installed, flag, context, wired_mb, kv_bits
):
    options = {"fit": flag.strip("`").split()[1] if "--fit" in flag else None, "kv_bits": kv_bits}
    summary = convert(real_config, dry_run=True, **options).summary
    assert summary.longest_context >= int(context) * 1024

    pretend_mac(monkeypatch, int(installed), wired_gb=int(wired_mb) / 1024 if wired_mb.isdigit() else None)
    monkeypatch.setattr(language, "backend", lambda: "metal")
    files = PlannedCheckpoint(real_config, Recipe(Folder(real_config).config, True, 2, Options(**options)))
    settings = Settings(kv_bits=kv_bits)
    plan = outline_model(files, settings).plan
    assert plan.needed(summary.context) == summary.memory
    assert plan.context(memory_limit(plan, settings)) == summary.longest_context
