"""Time of calibrating one expert at real width: python -m tools.measure.expert [--tokens N]

The model has random weights and one layer, in which only the experts and the hidden size are real.
The bundled text sends about 500 tokens to a real expert.
"""

import argparse
import inspect
import json
import shutil
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np

from exaone_mlx import convert
from exaone_mlx.chat.template import Template
from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.checkpoint.writer import Shard
from exaone_mlx.converter import corpus
from exaone_mlx.model.synthetic import raw_config

EXPERTS = 4
HIDDEN, WIDTH, HEAD = 6144, 2048, 128
DOCUMENT_TOKENS = 256


def write_source(folder: Path) -> None:
    vocabulary = json.loads((DEMO / "config.json").read_text())["vocab_size"]
    attention = {"num_attention_heads": 1, "num_key_value_heads": 1}
    experts = {"is_moe_layer": [True], "num_experts": EXPERTS, "num_experts_per_tok": 1, "num_shared_experts": 0}
    config = raw_config(attention | experts | {"vocab_size": vocabulary}, layers=1)
    shutil.copytree(DEMO, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))

    layer = "model.layers.0"
    matrices = dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, HIDDEN))
    matrices |= {f"{layer}.self_attn.{name}_proj": (HEAD, HIDDEN) for name in "qkv"}
    matrices |= {f"{layer}.self_attn.o_proj": (HIDDEN, HEAD), f"{layer}.mlp.gate": (EXPERTS, HIDDEN)}
    for expert in range(EXPERTS):
        for name, shape in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
            matrices[f"{layer}.mlp.experts.{expert}.{name}_proj"] = shape
    norms = dict.fromkeys(["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"], HIDDEN)
    norms |= {f"{layer}.self_attn.{name}_norm": HEAD for name in "qk"}

    random = np.random.default_rng(0)
    tensors = {f"{layer}.mlp.e_score_correction_bias": mx.zeros(EXPERTS)}
    for path, shape in matrices.items():
        values = random.standard_normal(shape, np.float32) / shape[1] ** 0.5
        tensors[f"{path}.weight"] = mx.array(values, mx.bfloat16)
    for path, size in norms.items():
        tensors[f"{path}.weight"] = mx.ones(size, mx.bfloat16)
    mx.save_safetensors(folder / "model.safetensors", tensors)


def measure(source: Path, tokens: int) -> dict[str, float]:
    """An expert's time runs from the last write of the expert before it to its own last write."""

    def text(template: Template, held_out: bool) -> corpus.Documents:
        ids = template.tokenizer.encode(inspect.getsource(argparse))
        ids = ids[-EXPERTS * tokens // 4 :] if held_out else ids[: EXPERTS * tokens]
        return [ids[start : start + DOCUMENT_TOKENS] for start in range(0, len(ids), DOCUMENT_TOKENS)]

    clocks = []
    append = Shard.append

    def timed_append(shard: Shard, name: str, *rest: object) -> None:
        append(shard, name, *rest)
        if name.endswith("switch_mlp.down_proj.biases"):
            # MLX computes on other threads, so this one's time is Python's: building graphs and dispatching them.
            clocks.append([time.perf_counter(), time.process_time(), time.thread_time()])

    corpus.bundled = text
    Shard.append = timed_append
    with tempfile.TemporaryDirectory() as scratch:
        report = convert(source, Path(scratch) / "output", q_bits=4).report
    seconds = np.diff(clocks, axis=0).mean(axis=0).round(3)
    return dict(zip(["seconds", "cpu_seconds", "python_seconds"], seconds, strict=True)) | {"kl": round(report.kl, 6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512, help="for each expert, on average")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        write_source(source)
        print(json.dumps(measure(source, args.tokens)))


if __name__ == "__main__":
    main()
