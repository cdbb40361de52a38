"""`exaone-mlx doctor` on a GPU. Under the emulator its layers are narrow, and its times mean nothing."""

import json

import mlx.core as mx
import pytest

from exaone_mlx import load
from exaone_mlx.cli import doctor
from exaone_mlx.cli.main import main
from exaone_mlx.kernels import agreement, selection, trial
from tests.kernels import device

NARROW = {"hidden_size": 128, "moe_intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def small_when_emulated(gpu, monkeypatch):
    if not device.REAL:
        real = doctor.raw_config
        monkeypatch.setattr(doctor, "raw_config", lambda _: real(NARROW))
        monkeypatch.setattr(mx, "enable_compile", lambda: None)
        monkeypatch.setattr(trial, "REPEATS", 0)
        for kind in selection.KINDS:
            monkeypatch.setattr(kind, "chain_length", 2)
    yield
    monkeypatch.undo()


def test_a_sound_machine(capsys):
    main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [each["passed"] for each in report["agreement"]] == [True] * 4
    assert list(report["kernels"]) == [kind.name for kind in selection.KINDS]
    for outcome in report["kernels"].values():
        assert [timing["rows"] for timing in outcome["timings"]] == [1, 2, 3, 4, 6, 8, 16, 32]


def test_it_reports_a_faulty_kernel_and_lets_a_mended_one_back(converted_demo, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(agreement, "PASSES", (2,))
    device.fix_races(monkeypatch)
    launches = device.count_launches(monkeypatch)

    def router_is_used():
        with load(converted_demo.path) as llm:
            launches.clear()
            llm.logits([200])
        return launches["router_select"] > 0

    with monkeypatch.context() as faulty:
        device.plant(faulty, tmp_path, "router_select.kernel", " * routing_scale[0]", "")
        with pytest.raises(SystemExit, match="1"):
            main(["doctor", "--model", str(converted_demo.path)])
    assert 'The "router" kernel is not used, because it differs' in capsys.readouterr().out
    assert not router_is_used()
    main(["doctor", "--model", str(converted_demo.path)])
    assert router_is_used()
