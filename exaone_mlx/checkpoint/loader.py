"""Builds a model from a checkpoint, strictly: every tensor is used, and each has its expected shape."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..config import Config
from ..errors import CheckpointError, require
from ..model.linear import Format, Linear
from ..model.network import Model
from .files import Files, Folder
from .layout import ALL, Layout, Reader

FLOAT_TYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
FLOAT_MODES = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}  # by bits and group size
KNOWN_BITS = (2, 3, 4, 5, 6, 8)
KNOWN_GROUP_SIZES = (16, 32, 64, 128)
WORD_BITS = 32

FINAL_NORM = "model.norm.weight"
NORM_TOLERANCE = 0.01  # the same weights may be stored in another float type


class StoredWeights:
    """The `Weights` of a layout. With `lazy`, nothing is read or allocated."""

    def __init__(self, layout: Layout, dtype: mx.Dtype, lazy: bool = False) -> None:
        self.layout, self.dtype, self.lazy = layout, dtype, lazy
        self.unused = set(layout.names)

    def __contains__(self, name: str) -> bool:
        return name in self.layout.names

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        require(name in self, f"the checkpoint lacks {name}", CheckpointError)
        stored = self.layout.shape(name)
        require(stored == shape, f"{name} has shape {stored}, but config.json implies {shape}", CheckpointError)
        self.unused.discard(name)
        values = self.read(name)
        return values.astype(dtype or self.dtype) if mx.issubdtype(values.dtype, mx.floating) else values

    def read(self, name: str) -> mx.array:
        return self.layout.read(name)

    def linear(self, path: str, *shape: int) -> Linear:
        is_quantized = f"{path}.weight" in self and f"{path}.scales" in self
        if not is_quantized:
            weight = self.array(f"{path}.weight", *shape)
            require(weight.dtype == self.dtype, f"the checkpoint lacks {path}.scales", CheckpointError)
            return Linear([weight])

        *leading, columns = shape
        format = self._format(path, columns)
        words, groups = columns * format.bits // WORD_BITS, columns // format.group_size
        arrays = [self.array(f"{path}.weight", *leading, words), self.array(f"{path}.scales", *leading, groups)]
        if format.mode == "affine":
            arrays.append(self.array(f"{path}.biases", *leading, groups))
        return Linear(arrays, format)

    def _format(self, path: str, columns: int) -> Format:
        """The stored shapes tell how a matrix is packed, and the type of its scales tells the mode."""
        unknown = f"{path} is quantized in a way that does not fit config.json"
        packed, scales = self.layout.shape(f"{path}.weight"), self.layout.shape(f"{path}.scales")
        is_packed = self.layout.dtype(f"{path}.weight") == mx.uint32
        require(is_packed and packed and scales and scales[-1], unknown, CheckpointError)
        bits, group_size = packed[-1] * WORD_BITS // columns, columns // scales[-1]
        mode = "affine"
        if self.layout.dtype(f"{path}.scales") == mx.uint8:
            mode = FLOAT_MODES.get((bits, group_size), "")
        is_known = mode and bits in KNOWN_BITS and group_size in KNOWN_GROUP_SIZES
        require(is_known, unknown, CheckpointError)
        return Format(bits, group_size, mode)

    def materialize(self, module: nn.Module) -> None:
        if not self.lazy:
            mx.synchronize(mx.cpu)  # finish reading: the GPU's watchdog would not let it wait for the disk
            mx.synchronize()  # finish the module before, so that only one is fused while the next is read
            mx.async_eval(module.parameters())

    def check_all_used(self, config: Config) -> None:
        may_be_unused = {"lm_head.weight"} if config.tied_head else set()
        extra = sorted(self.unused - may_be_unused)
        message = f"the checkpoint has {len(extra)} tensors that config.json has no place for, such as {extra[:3]}"
        require(not extra, message, CheckpointError)


def stored_dtype(layout: Layout) -> mx.Dtype:
    require(FINAL_NORM in layout.names, f"the checkpoint lacks {FINAL_NORM}", CheckpointError)
    return layout.dtype(FINAL_NORM)


def float_type(name: str) -> mx.Dtype:
    require(name in FLOAT_TYPES, f"dtype must be one of {', '.join(FLOAT_TYPES)}, not {name!r}")
    return FLOAT_TYPES[name]


def compute_dtype(layout: Layout, requested: str | None) -> mx.Dtype:
    # MLX's CPU backend multiplies unquantized experts only in float32.
    up_projections = [name.removesuffix(".weight") for name in layout.names if name.endswith("up_proj.weight")]
    is_quantized = all(f"{path}.scales" in layout.names for path in up_projections)
    if mx.default_device() == mx.cpu and not is_quantized:
        require(requested in (None, "float32"), "on the CPU, unquantized experts run only in float32")
        return mx.float32
    return float_type(requested) if requested else stored_dtype(layout)


def placeholder_layout(files: Files) -> Layout:
    """The checkpoint's shapes and types, from its headers alone."""
    return Layout.of_headers(files.entries, files.raw_config)


def folder_layout(folder: Folder) -> Layout:
    return Layout(folder.entries, _reader(folder), folder.raw_config)


def start_reading(unread: dict[str, mx.array], name: str) -> mx.array:
    values = unread.pop(name)  # keeping no reference lets fusing free the parts
    mx.async_eval(values)  # a module's tensors are read side by side
    return values


def _reader(folder: Folder) -> Reader:
    unread: dict[str, mx.array] = {}

    def read(name: str, rows: slice) -> mx.array:
        if name not in unread:
            file = folder.entries[name].file
            # A name can be in two files, as when a drafter replaces the checkpoint's own MTP layer.
            for other, tensor in mx.load(str(folder.path / file), format="safetensors").items():
                if other in folder.entries and folder.entries[other].file == file:
                    unread[other] = tensor
        values = start_reading(unread, name)
        return values if rows == ALL else values[rows]

    return read


def build_model(
    config: Config, weights: StoredWeights, build: Callable[[Config, StoredWeights], Model] = Model
) -> Model:
    model = build(config, weights)
    weights.check_all_used(config)
    return model


def weight_bytes(module: nn.Module) -> int:
    """An array that two modules share, as a tied head does, counts once."""
    distinct = {id(array): array for _, array in tree_flatten(module.parameters())}
    return sum(array.nbytes for array in distinct.values())


def final_norm(files: Files) -> mx.array:
    """The final norm's weights as they are stored, which tell one model from another. No other shard is opened."""
    entries = files.entries_under(FINAL_NORM)
    require(FINAL_NORM in entries, f"{files.name} lacks {FINAL_NORM}", CheckpointError)
    return files.read_entry(entries[FINAL_NORM])


def is_same_norm(first: mx.array, second: mx.array) -> bool:
    return bool(mx.allclose(first.astype(mx.float32), second.astype(mx.float32), rtol=NORM_TOLERANCE))
