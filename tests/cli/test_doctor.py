"""`exaone-mlx doctor`, apart from its kernel trials, which tests/kernels has."""

import json

import mlx.core as mx
import pytest

from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.cli.main import main
from exaone_mlx.kernels import agreement, language
from exaone_mlx.machine import memory
from exaone_mlx.streaming import probe
from tests.support.mac import pretend_mac
from tests.support.pools import limit_for
from tests.support.processes import run


@pytest.mark.parametrize(
    ("mac", "fits", "to_fix"),
    [
        ({"installed_gb": 512}, "the default", []),
        ({"installed_gb": 192}, "the default", ["iogpu.wired_limit_mb=184320"]),
        ({"installed_gb": 192, "wired_gb": 180}, "the default", []),
        ({"installed_gb": 128}, "--bpw 4.5", ["iogpu.wired_limit_mb=122880"]),
        ({"installed_gb": 64}, "--bpw 4.5", ["iogpu.wired_limit_mb=57344"]),
        ({"installed_gb": 16}, "does not fit", ["A Mac with 64 GB"]),
    ],
)
def test_what_fits_and_what_to_fix(monkeypatch, capsys, mac, fits, to_fix):
    pretend_mac(monkeypatch, **mac)
    monkeypatch.setattr(language, "backend", lambda: None)
    monkeypatch.setattr(probe, "PROBE_BYTES", 2**24)
    main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    streams = mac["installed_gb"] in (64, 128)
    assert ("disk" in report["system"]) == ("GB/s disk" in report["sizes"][-1]) == streams
    assert report["system"]["memory"] == f"{mac['installed_gb']}.0 GiB" and fits in report["system"]["K-EXAONE-236B"]
    *advice, no_gpu = report["advice"]
    assert all(part in line for part, line in zip(to_fix, advice, strict=True)) and "no GPU" in no_gpu


def test_it_starts_with_the_sizes_at_this_disks_speed(monkeypatch, capsys):
    pretend_mac(monkeypatch, 128)
    monkeypatch.setattr(language, "backend", lambda: None)
    speeds = []
    for rate in (1e9, 9e9):
        monkeypatch.setattr(probe, "rate_of_scratch_file", lambda rate=rate: rate)
        main(["doctor"])
        answer, _, _, _, first_size, *_ = capsys.readouterr().out.splitlines()
        assert answer == "For this 128 GB Mac we recommend size 1: --bpw 4.5."
        speeds.append(float(first_size.split("|")[5].partition("-")[0]))
    assert 2 * speeds[0] < speeds[1]


def test_a_streamed_model_gets_its_own_disk_timed(tiny_folder, monkeypatch, capsys):
    limit = limit_for(tiny_folder, 2)
    monkeypatch.setattr(memory, "device_memory", lambda: limit)
    monkeypatch.setattr(memory, "wired_limit", lambda: None)
    monkeypatch.setattr(language, "backend", lambda: None)
    main(["doctor", "--json", "--model", str(tiny_folder)])
    system = json.loads(capsys.readouterr().out)["system"]
    assert system["disk"].endswith("GB/s in parallel reads") and "2 of each layer's 8" in system["its experts"]


def test_a_model_that_is_short_of_context_gets_this_macs_sysctl(monkeypatch, capsys):
    pretend_mac(monkeypatch, 8, wired_gb=0.5)
    monkeypatch.setattr(language, "backend", lambda: None)
    main(["doctor", "--model", str(DEMO)])
    assert capsys.readouterr().out.count("iogpu.wired_limit_mb=6144") == 1


def test_an_old_macos_is_a_fault(monkeypatch, capsys):
    pretend_mac(monkeypatch, 512, macos="14.7")
    monkeypatch.setattr(language, "backend", lambda: None)
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    assert "- Update to macOS 15" in capsys.readouterr().out


def test_a_model_that_does_not_load_is_reported_with_the_rest(tmp_path):
    done = run("-m", "exaone_mlx", "doctor", "--model", tmp_path)
    assert done.returncode == 1 and "| chip" in done.stdout
    assert "The model does not load" in done.stdout and "config.json" in done.stdout


def test_the_comparison_sees_a_device_that_attends_wrongly(monkeypatch):
    monkeypatch.setattr(agreement, "PASSES", (200, 1, 4))
    monkeypatch.setattr(agreement, "KV_BITS", (None,))
    assert [each.passed for each in agreement.compare_with_cpu()] == [True, True]
    attention = mx.fast.scaled_dot_product_attention

    def windowless_in_bfloat16(queries, *rest, **options):
        if queries.dtype == mx.bfloat16:
            options.pop("window_size", None)
        return attention(queries, *rest, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", windowless_in_bfloat16)
    assert [each.passed for each in agreement.compare_with_cpu()] == [True, False]
