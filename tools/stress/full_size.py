"""Loads and runs K-EXAONE-236B's whole shape, from sparse files: python -m tools.stress.full_size [--memory-limit SIZE]

The files have a default conversion's 153 GiB of tensors, nearly all of them holes that read as zeros. Attention and
experts then add nothing, so each token follows from the one before through the embedding and the head. Those are real
for the first ids, and numpy checks the reply. Routers are real too, and each expert's matrices begin with their own
number, which is looked for in the pool afterwards.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from exaone_mlx import load
from exaone_mlx.bench.scale import write_tokenizer
from exaone_mlx.checkpoint.files import MTP_FILE, TYPE_NAMES, Folder
from exaone_mlx.checkpoint.loader import placeholder_layout
from exaone_mlx.cli.display import figures
from exaone_mlx.config import Config
from exaone_mlx.machine import memory
from exaone_mlx.model.linear import PARTS, Linear
from exaone_mlx.model.network import Model
from exaone_mlx.model.synthetic import REAL_WIDTH, default_format, raw_config
from exaone_mlx.streaming.experts import pool_of
from exaone_mlx.streaming.pool import Pool
from exaone_mlx.support.units import format_bytes

REAL_IDS = 512
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PROMPT = [200, 301, 402]


class Listing:
    """`Weights` that note the tensors which a model asks for. None of them is ever evaluated."""

    def __init__(self) -> None:
        self.tensors: dict[str, mx.array] = {}

    def __contains__(self, name: str) -> bool:
        return True

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        self.tensors[name] = mx.zeros(shape, dtype or mx.bfloat16)
        return self.tensors[name]

    def linear(self, path: str, *shape: int) -> Linear:
        format = default_format(path)
        arrays = mx.quantize(mx.zeros(shape, mx.bfloat16), **format._asdict())
        self.tensors |= {f"{path}.{part}": array for part, array in zip(PARTS, arrays, strict=True)}
        return Linear(arrays, format)

    def materialize(self, module: nn.Module) -> None:
        pass


def write_holes(path: Path, config: Config) -> None:
    """One file a layer, with a header and nothing else."""
    listing = Listing()
    Model(config, listing)
    files: dict[str, dict[str, mx.array]] = {}
    for name, tensor in listing.tensors.items():
        file = f"model-{name.split('.')[2]}.safetensors" if name.startswith("model.layers.") else "model.safetensors"
        files.setdefault(MTP_FILE if name.startswith("mtp.") else file, {})[name] = tensor
    for file, tensors in files.items():
        header, end = {}, 0
        for name, tensor in tensors.items():
            span = [end, end + tensor.nbytes]
            header[name] = {"dtype": TYPE_NAMES[str(tensor.dtype)], "shape": tensor.shape, "data_offsets": span}
            end += tensor.nbytes
        encoded = json.dumps(header).encode()
        with open(path / file, "wb") as stream:
            stream.write(len(encoded).to_bytes(8, "little") + encoded)
            stream.truncate(stream.tell() + end)


def stamps(config: Config) -> Iterator[tuple[int, int, str, int, int]]:
    """The place of each routed matrix (among the sparse layers, in the model, projection, expert), and its number."""
    sparse = [layer for layer, spec in enumerate(config.layers) if spec.sparse]
    number = 0
    for index, layer in enumerate(sparse):
        for projection in PROJECTIONS:
            for expert in range(config.experts):
                number += 1
                yield index, layer, projection, expert, number


def write_values(folder: Folder) -> np.ndarray:
    """Returns the token that follows each real one."""
    config, layout = folder.config, placeholder_layout(folder)

    def put(file: str, offset: int, values: mx.array) -> None:
        with open(folder.path / file, "r+b") as stream:
            stream.seek(offset)
            stream.write(np.array(values.view(mx.uint8)).data)

    def begin_with(name: str, values: mx.array) -> None:
        put(folder.entries[name].file, folder.entries[name].offset, values)

    mx.random.seed(0)
    for name, entry in folder.entries.items():
        if "norm" in name:
            begin_with(name, mx.ones(entry.shape, mx.bfloat16))
        elif name.endswith("mlp.gate.weight"):
            begin_with(name, mx.random.normal(entry.shape) / math.sqrt(config.hidden_size))
    for _, layer, projection, expert, number in stamps(config):
        matrix = layout.expert(f"model.layers.{layer}.mlp.switch_mlp.{projection}.weight", expert)
        put(matrix.file, matrix.offset, mx.array([number], mx.uint32))

    # The MTP layer passes the next token's embedding through, and so drafts well.
    embedding = mx.random.normal((REAL_IDS, config.hidden_size)).astype(mx.bfloat16)
    head = embedding[mx.random.permutation(REAL_IDS)] / math.sqrt(config.hidden_size)
    passing = mx.eye(config.hidden_size, 2 * config.hidden_size, dtype=mx.bfloat16)
    for path, table in (("model.embed_tokens", embedding), ("lm_head", head), ("mtp.fc", passing)):
        for part, values in zip(PARTS, mx.quantize(table, **default_format(path)._asdict()), strict=True):
            begin_with(f"{path}.{part}", values)
    embedding, head = (np.array(table.astype(mx.float32)) for table in (embedding, head))
    return (embedding @ head.T).argmax(axis=1)


def check_slots(pool: Pool, config: Config) -> int:
    """Returns how many matrices were checked."""
    checked = 0
    for index, layer, projection, expert, number in stamps(config):
        experts, residents = pool.layers[index].experts, pool.residents[index]
        if residents.holds[expert]:
            stack = experts.down if projection == "down_proj" else experts.gate_up
            first_row = config.expert_width if projection == "up_proj" else 0
            found = np.asarray(stack.arrays[0])[residents.slot_of[expert], first_row, 0]
            assert found == number, f"layer {layer} has another matrix in place of expert {expert}'s {projection}"
            checked += 1
    return checked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--memory-limit", default="11.5GB")
    parser.add_argument("--max-tokens", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        path, raw = Path(scratch), raw_config(REAL_WIDTH)
        config = Config.parse(raw)
        (path / "config.json").write_text(json.dumps(raw))
        write_tokenizer(path, config.vocab_size)
        write_holes(path, config)
        following = write_values(Folder(path))
        mx.clear_cache()
        files = [file.stat() for file in path.iterdir()]
        size, on_disk = sum(file.st_size for file in files), sum(512 * file.st_blocks for file in files)
        print(f"{format_bytes(size)} of files, in {format_bytes(on_disk)} of disk", flush=True)

        started = time.perf_counter()
        with load(path, memory_limit=args.memory_limit, prefill_step_size=64, decode_concurrency=1) as llm:
            print(f"loaded in {time.perf_counter() - started:.0f} s", flush=True)
            result = llm.generate(PROMPT, max_tokens=args.max_tokens, temperature=0, ignore_eos=True)
            print(figures(result), f"| {result.stats.total_time:.0f} s")
            expected = following[[PROMPT[-1], *result.tokens[:-1]]].tolist()
            assert result.tokens == expected, f"the reply is {result.tokens}, and numpy's is {expected}"
            print(f"the reply {result.tokens} is numpy's")
            if pool := pool_of(llm.worker.engine.model):
                print(f"all {check_slots(pool, config)} matrices in the pool are the right ones")
        print(f"peak resident memory {format_bytes(memory.peak_resident_memory())}")


if __name__ == "__main__":
    main()
