"""`exaone-mlx bench`."""

import json

from exaone_mlx.bench import scale
from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.cli.main import main
from tests.support.processes import run


def test_bench_runs_both_engines(monkeypatch, capsys):
    monkeypatch.setitem(scale.SCALE_WIDTH, "vocab_size", 2048)  # the head is most of a model of two layers
    only = ["quantized, auto at 0.8", "depth 1, acceptance 0.8"]
    arguments = ["--layers", 2, "--repeats", 1, "--max-tokens", 24, "--json", "--only", *only]
    main(["bench", *map(str, arguments)])
    report = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in report["measured"]] == only
    assert all(row["baseline"]["engine"] == "mlx-lm" and row["speedup"] > 0 for row in report["measured"])
    assert report["measured"][1]["acceptance_by_position"][0] > 0.4


def test_bench_on_a_model_with_real_prompts():
    only = ["auto, Korean", "start to end", "MTP window"]
    arguments = ["--model", DEMO, "--mtp-variants", "--repeats", 1, "--max-tokens", 12, "--only", *only]
    rows = [line.split("|")[1:-1] for line in run("-m", "exaone_mlx", "bench", *arguments).stdout.splitlines()]
    command, korean, variant = ([cell.strip() for cell in row] for row in rows[4:])
    assert command[0] == "command, start to end" and command[3].endswith("x mlx-lm")
    assert korean[0] == "auto, Korean" and korean[3].endswith("x mlx-lm")
    assert variant[0] == "depth 3, MTP window 128, RoPE" and len(variant[5].split()) == 3
