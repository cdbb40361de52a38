"""A LoRA adapter as `mlx_lm.lora` writes it, and the `Weights` that add it to a checkpoint's."""

import hashlib
import re
from collections.abc import Callable
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ..config import Config
from ..errors import CheckpointError, InputError, check_number, require
from ..model.linear import Adapted, Linear, Matrix, Weights
from ..model.network import Model
from .files import DRAFTER_FILE, DTYPES, Folder, SingleFile
from .loader import StoredWeights

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapters.safetensors"
FACTOR = re.compile(r"(?P<path>.+)\.lora_[ab]")
LAYER = re.compile(r"model\.layers\.(?P<index>\d+)\..+")
EMBEDDING = "model.embed_tokens"
ALL_LAYERS = -1  # as mlx-lm writes num_layers
MAX_SCALE = 10**6  # far beyond any that trains; mlx-lm's default is 20
OTHER_KINDS = {
    "dora": (
        "a DoRA adapter, and only LoRA runs unfused. Train it as LoRA; or, if the unquantized model fits in memory, "
        "run `mlx_lm.fuse --dequantize` and then `exaone-mlx convert --q-bits 8` on the result. "
        "Fewer bits would round much of the adapter away"
    ),
    "full": "a full fine-tune, and only LoRA runs unfused; make a model of it with `mlx_lm.fuse`",
}


class Factors(NamedTuple):
    """The term of one matrix is `b @ a`. The adapter's scale is already in `b`."""

    a: mx.array
    b: mx.array


def tensor_file(adapter_path: str | Path) -> Path:
    """An adapter is named by its folder, or by one of the checkpoints that training saved there."""
    path = Path(expanduser(adapter_path))
    return path if path.suffix == ".safetensors" and not path.is_dir() else path / TENSOR_FILE


def drafter_file(adapter_path: str | Path) -> Path:
    """Where the drafter that was trained for this adapter is kept."""
    return tensor_file(adapter_path).with_suffix(f".{DRAFTER_FILE}")


class Adapter:
    """Opening an adapter checks its config and its header, and keeps no tensor."""

    def __init__(self, path: str | Path) -> None:
        self._path = tensor_file(path)
        folder = Folder(self._path.parent)
        self.name = folder.name
        self._read_config(folder)

        require(self._path.name in folder.sizes, f"{self.name} has no {self._path.name}", CheckpointError)
        self._written_at = self._path.stat().st_mtime_ns
        self._file = SingleFile(self._path)
        self.paths = self._adapted_paths()
        self.fingerprint = self._fingerprint()

    def _read_config(self, folder: Folder) -> None:
        config = folder.read_json(CONFIG_FILE)
        require("peft_type" not in config, f"{self.name} is a PEFT adapter; only mlx-lm's are read", CheckpointError)
        kind = str(config.get("fine_tune_type", "lora"))
        if kind in OTHER_KINDS:
            raise CheckpointError(f"{self.name} is {OTHER_KINDS[kind]}")
        try:
            require(kind == "lora", f"fine_tune_type {kind!r} is not implemented")
            require(isinstance(config.get("lora_parameters"), dict), "lora_parameters must be an object")
            given = config["lora_parameters"]
            self.rank, self.scale = given.get("rank"), given.get("scale")
            self._keys = given.get("keys") or []
            self._layer_count = config.get("num_layers", ALL_LAYERS)
            check_number("rank", self.rank, 1, whole=True)
            check_number("scale", self.scale, -MAX_SCALE, MAX_SCALE)
            require(isinstance(self._layer_count, int), "num_layers must be an integer")
            require(isinstance(self._keys, list), "keys must be a list")
        except InputError as error:
            raise CheckpointError(f"{self.name}/{CONFIG_FILE}: {error}") from None

    def _adapted_paths(self) -> set[str]:
        entries, paths = self._file.entries, set()
        require(entries, f"{self._path} holds no tensors", CheckpointError)
        for name, entry in entries.items():
            match = FACTOR.fullmatch(name)
            is_matrix = len(entry.shape) >= 2 and entry.nbytes and mx.issubdtype(DTYPES[entry.dtype], mx.floating)
            if not match or not is_matrix:
                raise CheckpointError(f"{self._path} holds {name}, which is not a LoRA factor")
            path = match["path"]
            for factor in (f"{path}.lora_a", f"{path}.lora_b"):
                require(factor in entries, f"{self._path} lacks {factor}", CheckpointError)
            paths.add(path)
        return paths

    @property
    def adapts_experts(self) -> bool:
        return any(_is_stack(path) for path in self.paths)

    def _fingerprint(self) -> str:
        """A digest of the tensors and the scale, and not of the path, since training rewrites the file in place."""
        with open(self._path, "rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
        digest.update(repr(float(self.scale)).encode())
        return digest.hexdigest()

    def build(self, build: Callable[[Config, Weights], Model], config: Config, weights: StoredWeights) -> Model:
        """The model that `build` makes, adapted. With lazy weights nothing is read, and only the fit is checked."""
        self._check_layers(config)
        if weights.lazy:
            factors = {path: self._factors(path, self._placeholder, weights.dtype) for path in self.paths}
        else:
            factors = self._read(weights.dtype)
        model = build(config, AdaptedWeights(weights, self, factors))
        if factors:
            raise self.misfit(f"this one has no {min(factors)} to adapt")
        return model

    def misfit(self, reason: str) -> CheckpointError:
        return CheckpointError(f"the adapter {self.name} is for another model: {reason}")

    def _check_layers(self, config: Config) -> None:
        """mlx-lm adapts the last `num_layers` layers, and what `keys` names in full. So the depth must match."""
        depth = len(config.layers)
        first = depth - self._layer_count if self._layer_count > 0 else 0
        for path in sorted(self.paths):
            match = LAYER.fullmatch(path)
            if not match or path in self._keys:
                continue
            layer = int(match["index"])
            if layer < first:
                raise self.misfit(f"layer {layer} is not among the last {self._layer_count} of this one's {depth}")

    def _read(self, dtype: mx.Dtype) -> dict[str, Factors]:
        """Read every factor now, so that damage is found before the minutes that the model takes."""
        factors = {}
        for path in sorted(self.paths):
            factors[path] = self._factors(path, self._file.tensor, dtype)
            a, b = factors[path]
            is_finite = mx.isfinite(a).all() & mx.isfinite(b).all()
            require(is_finite.item(), f"{self._path} has NaN or infinite values in {path}", CheckpointError)
        is_unchanged = self._path.stat().st_mtime_ns == self._written_at  # or the fingerprint would be another's
        require(is_unchanged, f"{self._path} changed while it was being read; load it again", CheckpointError)
        return factors

    def _placeholder(self, name: str) -> mx.array:
        return mx.zeros(self._file.entries[name].shape)

    def _factors(self, path: str, read: Callable[[str], mx.array], dtype: mx.Dtype) -> Factors:
        """mlx-lm lays out the factors of stacks, embeddings and other matrices in three different ways."""
        lora_a, lora_b = read(f"{path}.lora_a"), read(f"{path}.lora_b")
        if _is_stack(path):
            a, b = lora_a, lora_b
            if mx.default_device() == mx.cpu:  # which multiplies unquantized stacks only in float32
                dtype = mx.float32
        elif path == EMBEDDING:
            a, b = lora_b, lora_a
        else:
            a, b = lora_a.T, lora_b.T
        b = self.scale * b.astype(mx.float32)
        return Factors(mx.contiguous(a.astype(dtype)), mx.contiguous(b.astype(dtype)))


class AdaptedWeights:
    """`Weights` whose matrices carry their terms. Each term is taken out of `factors`, so that fusing frees it."""

    def __init__(self, base: StoredWeights, adapter: Adapter, factors: dict[str, Factors]) -> None:
        self.base, self.adapter, self.factors = base, adapter, factors
        self.array, self.materialize = base.array, base.materialize

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def linear(self, path: str, *shape: int) -> Matrix:
        matrix = self.base.linear(path, *shape)
        if path not in self.factors:
            return matrix
        a, b = self.factors.pop(path)
        *stack, outputs, inputs = shape
        rank = self.adapter.rank
        if a.shape != (*stack, rank, inputs) or b.shape != (*stack, outputs, rank):
            raise self.adapter.misfit(
                f"{path} is {shape} here, which at rank {rank} is no product of its factors {b.shape} and {a.shape}"
            )
        return Adapted(matrix, Linear([a]), Linear([b]))


def _is_stack(path: str) -> bool:
    return ".switch_mlp." in path
