"""Writes mlx-lm's layout. A file appears under its name only once it is whole."""

import fcntl
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import mlx.core as mx
import numpy as np

from ..config import Config, Json
from ..errors import CapacityError, require
from ..model.linear import Format
from ..support.units import format_bytes
from ..support.volumes import available_bytes
from .files import DTYPES, INDEX, LENGTH_BYTES, MTP_PREFIX, TYPE_NAMES, Files

PRIVATE, SHARED = 0o600, 0o666  # a new file's mode, before the umask
PAGE_BYTES = 16384  # on Apple Silicon
SMALL_TENSOR_BYTES = 2**20
HEADER_BYTES = PAGE_BYTES  # kept free at the start of a shard, whose header is known only at the end
DROPPED_SETTINGS = ("quantization_config", "torch_dtype", "model_file")
SKIP_DISK_CHECK = "EXAONE_MLX_SKIP_DISK_CHECK"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_CLASS = "PreTrainedTokenizerFast"
MODEL_FILE = "exaone_mlx_model.py"
MODEL_FILE_SOURCE = '''"""mlx-lm's own exaone_moe would compute this model wrongly, so it loads exaone-mlx's modules."""

from exaone_mlx.mlx_lm_model import Model, ModelArgs  # noqa: F401
'''


def check_disk(folder: Path, needed: int) -> None:
    """`folder` need not exist yet."""
    if os.environ.get(SKIP_DISK_CHECK):
        return
    free = available_bytes(folder)
    message = f"{folder} needs {format_bytes(needed)} of disk, but {format_bytes(free)} is free"
    require(needed <= free, f"{message}. To go on all the same, set {SKIP_DISK_CHECK}=1", CapacityError)


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """The error of a failed write, as on a full disk, has no file name of its own."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def atomic(path: Path, mode: int = SHARED) -> Iterator[BinaryIO]:
    """Write, then rename: a kill or a full disk leaves `path` as it was. For one writer of `path` at a time."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)  # a killed run's file would keep its own mode
    try:
        with errors_naming(path), open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            _make_durable(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _make_durable(file: BinaryIO) -> None:
    os.fsync(file.fileno())
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache, which a power cut empties
        with suppress(OSError):  # a network volume may have only fsync
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)


def write_file(path: Path, content: bytes | str | Json, mode: int = SHARED) -> None:
    if isinstance(content, dict):
        content = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    with atomic(path, mode) as file:
        file.write(content.encode() if isinstance(content, str) else content)


class Shard:
    """A safetensors file that takes its tensors piece by piece, so that a stack of experts is never held.

    macOS reads an expert straight into its slot only if the expert is aligned in the file. The format allows no
    padding between tensors, so the small tensors that are not whole pages go last.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._header: Json = {"__metadata__": {"format": "mlx"}}
        self._cursors: dict[str, int] = {}
        self._end = 0
        self._last: dict[str, bytearray] = {}

    def append(self, name: str, piece: mx.array, length: int | None = None) -> None:
        """`length` is that of the whole tensor's first axis."""
        if name not in self._header:
            rows, *row_shape = piece.shape
            length = length or rows
            self._header[name] = {"dtype": TYPE_NAMES[str(piece.dtype)], "shape": [length, *row_shape]}
            nbytes = length * (piece.nbytes // rows)
            if nbytes % PAGE_BYTES and nbytes < SMALL_TENSOR_BYTES:
                self._last[name] = bytearray()
            else:
                self._place(name, nbytes)
        content = np.ascontiguousarray(piece.view(mx.uint8)).reshape(-1).data
        if name in self._last:
            self._last[name] += content
        else:
            self._write(name, content)

    def _place(self, name: str, nbytes: int) -> None:
        self._header[name]["data_offsets"] = [self._end, self._end + nbytes]
        self._cursors[name] = self._end
        self._end += nbytes

    def _write(self, name: str, content: memoryview | bytearray) -> None:
        self._file.seek(HEADER_BYTES + self._cursors[name])
        self._cursors[name] += self._file.write(content)

    def close(self) -> None:
        for name, content in self._last.items():
            entry = self._header[name]
            self._place(name, math.prod(entry["shape"]) * DTYPES[entry["dtype"]].size)
            self._write(name, content)
        header = json.dumps(self._header).encode().ljust(HEADER_BYTES - LENGTH_BYTES)
        assert len(header) == HEADER_BYTES - LENGTH_BYTES
        assert all(self._header[name]["data_offsets"][1] == end for name, end in self._cursors.items())
        self._file.seek(0)
        self._file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)


@contextmanager
def write_shard(path: Path) -> Iterator[Shard]:
    with atomic(path) as file:
        shard = Shard(file)
        yield shard
        shard.close()


def write_index(folder: Path, shards: list[Files]) -> None:
    entries = {name: entry for shard in shards for name, entry in shard.entries.items()}
    weight_map = {name: entry.file for name, entry in sorted(entries.items())}
    total_size = sum(entry.nbytes for entry in entries.values())
    write_file(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def _mlx_lm_can_run(config: Config) -> bool:
    """mlx-lm's exaone_moe has one window, no clamp, and RoPE on global layers only if there are no others."""
    if len(config.windows) > 1:
        return False
    for layer in config.layers:
        gets_rope = bool(layer.window) or not config.windows
        if layer.clamp or layer.rope != gets_rope:
            return False
    return True


def with_plain_tokenizer(source: Files, file: str) -> Json:
    """One of the source's configs, changed so that transformers uses tokenizer.json as it is, like us.

    A class such as GPT2Tokenizer keeps only the vocabulary and merges, and brings its own normalizer and regex.
    """
    settings = source.read_json(file)
    if "tokenizer_class" in settings and "tokenizer.json" in source.sizes:
        settings["tokenizer_class"] = TOKENIZER_CLASS
    return settings


def output_config(raw: Json, config: Config, dtype: mx.Dtype, formats: dict[str, Format]) -> Json:
    output = {key: value for key, value in raw.items() if key not in DROPPED_SETTINGS}
    output["dtype"] = str(dtype).rpartition(".")[2]
    if _mlx_lm_can_run(config):
        output |= {
            "is_moe_layer": [layer.sparse for layer in config.layers],
            "layer_types": ["sliding_attention" if layer.window else "full_attention" for layer in config.layers],
            "sliding_window": max(config.windows, default=None),
            "head_dim": config.head_dim,
            "num_key_value_heads": config.kv_heads,
            "num_shared_experts": config.shared_experts,
            "rms_norm_eps": config.norm_eps,
        }
    else:
        output["model_file"] = MODEL_FILE
        # Without this key a loader that ignores `model_file` fails, where it would have been wrong.
        output.pop("is_moe_layer", None)
        output["mlp_layer_types"] = ["sparse" if layer.sparse else "dense" for layer in config.layers]
    if trunk := {path: format for path, format in formats.items() if not path.startswith(MTP_PREFIX)}:
        output["quantization"] = _quantization(trunk)
    return output


def _quantization(formats: dict[str, Format]) -> Json:
    """As mlx-lm writes it: the commonest format, and then each matrix that has another."""
    counts = Counter(formats.values())
    usual = max(sorted(counts), key=lambda format: counts[format])
    exceptions = {path: format._asdict() for path, format in formats.items() if format != usual}
    return usual._asdict() | exceptions
