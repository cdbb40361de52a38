"""Time and peak memory of converting at real width: python -m tools.measure.conversion SCRATCH EXPERTS [calibrated]

The source has random weights, the real vocabulary, one dense layer, one layer of EXPERTS experts and the MTP layer.
A calibrated run reads as much text as a conversion accepts, so its peak is the largest there can be.
"""

import argparse
import inspect
import json
import resource
import shutil
import sys
import time
from pathlib import Path

import mlx.core as mx

from exaone_mlx import convert
from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.checkpoint.writer import write_shard
from exaone_mlx.config import Config
from exaone_mlx.converter.plan import all_units
from exaone_mlx.model.synthetic import REAL_WIDTH, raw_config


def write_source(folder: Path, experts: int) -> None:
    raw = raw_config(REAL_WIDTH, 2) | {"num_experts": experts, "num_experts_per_tok": max(1, experts // 16)}
    config = Config.parse(raw)
    shutil.copytree(DEMO, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(raw))
    noise = (mx.random.normal((1024 * 18432,)) / 100).astype(mx.bfloat16)
    with write_shard(folder / "model.safetensors") as shard:
        for unit in all_units(config, mtp=True):
            for path, rows in zip(unit.paths, unit.rows, strict=True):
                shape = (1, rows, unit.columns) if unit.stack else (1024, unit.columns)
                for _ in range(unit.stack or rows // 1024):
                    shard.append(f"{path}.weight", noise[: shape[-2] * shape[-1]].reshape(shape), unit.stack or rows)
        norms = dict.fromkeys(
            ["model.norm", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"], config.hidden_size
        )
        for path in ("model.layers.0", "model.layers.1", "mtp.layers.0"):
            norms |= {f"{path}.{name}_layernorm": config.hidden_size for name in ("input", "post_attention")}
            norms |= {f"{path}.self_attn.{name}_norm": config.head_dim for name in "qk"}
        for path, size in norms.items():
            shard.append(f"{path}.weight", mx.ones(size, mx.bfloat16))
        shard.append("model.layers.1.mlp.gate.weight", mx.random.normal((experts, config.hidden_size)) / 100)
        shard.append("model.layers.1.mlp.e_score_correction_bias", mx.zeros(experts))


def main(scratch: str, experts: str, calibrated: str = "") -> None:
    root = Path(scratch)
    write_source(root / "source", int(experts))
    options = {"calibration_data": root / "text.txt"} if calibrated else {"calibration": False}
    (root / "text.txt").write_text(inspect.getsource(argparse) * 3)
    started = time.process_time()

    def progress(done: int, total: int) -> None:
        seconds = time.process_time() - started
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{done}/{total} shards: {seconds:.0f} s of CPU, peak {resident / 1e9:.1f} GB", flush=True)

    try:
        convert(root / "source", root / "output", progress=progress, **options)
    finally:
        for name in ("source", "output"):
            shutil.rmtree(root / name, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
