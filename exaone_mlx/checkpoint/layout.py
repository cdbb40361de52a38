"""Any stored layout, seen under mlx-lm's names.

The Hub stores experts one by one, transformers can store them fused, and mlx-lm stacks them.
FP8 weights come out multiplied by their scales.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import mlx.core as mx

from ..config import Json
from ..errors import CheckpointError, require
from .files import DTYPES, Entry

Reader = Callable[[str, slice], mx.array]
ALL = slice(None)
FP8 = "F8_E4M3"
FP8_SCALES = ("_scale_inv", "_scale")  # after the name of the tensor that they scale
SINGLE_EXPERT = re.compile(r"(?P<mlp>.+)\.experts\.(?P<expert>\d+)\.(?P<tensor>\w+_proj\.\w+)")
FUSED_GATE_UP = re.compile(r"(?P<mlp>.+)\.experts\.gate_up_proj")
FUSED_DOWN = re.compile(r"(?P<mlp>.+)\.experts\.down_proj")


class Half(NamedTuple):
    """One half of a fused stack, where each expert's gate rows are above its up rows."""

    stored: str
    which: int


class Layout:
    def __init__(self, entries: Mapping[str, Entry], read: Reader, raw_config: Json) -> None:
        self._entries, self._read = entries, read
        self._fp8_block = (raw_config.get("quantization_config") or {}).get("weight_block_size")
        # Each of mlx-lm's names is in one of these, which say where its tensor is stored.
        self._whole: dict[str, str] = {}
        self._halves: dict[str, Half] = {}
        self._experts: dict[str, dict[int, str]] = {}
        scales = {name + suffix for name, entry in entries.items() if entry.dtype == FP8 for suffix in FP8_SCALES}
        for stored in entries.keys() - scales:
            self._add(stored)
        self.names = {*self._whole, *self._halves, *self._experts}

    @classmethod
    def of_headers(cls, entries: Mapping[str, Entry], raw_config: Json) -> "Layout":
        """A layout whose tensors are placeholders of the right shapes and types, so that no weights are read."""
        return cls(entries, lambda name, rows: entries[name].placeholder(), raw_config)

    def _add(self, stored: str) -> None:
        if match := SINGLE_EXPERT.fullmatch(stored):
            stack = self._experts.setdefault(f"{match['mlp']}.switch_mlp.{match['tensor']}", {})
            stack[int(match["expert"])] = stored
        elif match := FUSED_DOWN.fullmatch(stored):
            self._whole[f"{match['mlp']}.switch_mlp.down_proj.weight"] = stored
        elif match := FUSED_GATE_UP.fullmatch(stored):
            self._halves[f"{match['mlp']}.switch_mlp.gate_proj.weight"] = Half(stored, 0)
            self._halves[f"{match['mlp']}.switch_mlp.up_proj.weight"] = Half(stored, 1)
        else:
            self._whole[stored.replace("mlp.e_score", "mlp.gate.e_score")] = stored

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._halves:
            experts, rows, columns = self._entries[self._halves[name].stored].shape
            return experts, rows // 2, columns
        if name not in self._experts:
            return self._entries[self._whole[name]].shape
        stack = self._experts[name]
        first = self._entries[stack[min(stack)]].shape
        for expert in range(len(stack)):
            require(expert in stack, f"the checkpoint lacks expert {expert} of {name}", CheckpointError)
            shape = self._entries[stack[expert]].shape
            require(shape == first, f"{stack[expert]} has shape {shape}, unlike the other experts", CheckpointError)
        return len(stack), *first

    def dtype(self, name: str) -> mx.Dtype:
        stored = self._entries[self.stored_name(name)].dtype
        return mx.bfloat16 if stored == FP8 else DTYPES[stored]

    def stored_name(self, name: str, expert: int = 0) -> str:
        if name in self._experts:
            return self._experts[name][expert]
        if name in self._halves:
            return self._halves[name].stored
        return self._whole[name]

    def expert(self, name: str, expert: int) -> Entry:
        """Where one matrix of a stack is stored. In every layout it is one run of bytes."""
        entry = self._entries[self.stored_name(name, expert)]
        if name in self._experts:
            return entry
        count, rows, columns = entry.shape
        stride = entry.nbytes // count
        offset = entry.offset + expert * stride
        if name in self._halves:
            rows //= 2
            offset += self._halves[name].which * stride // 2
        return Entry(entry.file, entry.dtype, (rows, columns), offset)

    def read(self, name: str, rows: slice = ALL) -> mx.array:
        """A tensor, or a range of its first axis: some experts of a stack, or some rows of a matrix."""
        if name in self._experts:
            stack = self._experts[name]
            wanted = range(len(stack))[rows]
            return mx.stack([self._values(stack[expert], ALL) for expert in wanted])
        values = self._values(self.stored_name(name), rows)
        if name in self._halves:
            return mx.split(values, 2, axis=1)[self._halves[name].which]
        return values

    def _values(self, name: str, rows: slice) -> mx.array:
        if self._entries[name].dtype != FP8:
            return self._read(name, rows)
        scales = self._fp8_scales(name, rows)
        return (mx.from_fp8(self._read(name, rows), mx.float32) * scales).astype(mx.bfloat16)

    def _fp8_scales(self, name: str, rows: slice) -> mx.array:
        """A scale for each weight of these rows. One is stored for each block, each row, or the whole matrix."""
        shape = self._entries[name].shape
        scale_name = next((name + suffix for suffix in FP8_SCALES if name + suffix in self._entries), "")
        require(scale_name and len(shape) == 2, f"the FP8 tensor {name} has no usable scales", CheckpointError)
        scales = self._read(scale_name, ALL).astype(mx.float32)
        scales = scales.reshape(scales.shape[0] if scales.ndim else 1, -1)
        for axis, wanted in enumerate((rows, ALL)):
            size, count = shape[axis], scales.shape[axis]
            block = self._fp8_block[axis] if self._fp8_block else size // count
            require(math.ceil(size / block) == count, f"{scale_name} does not fit the shape of {name}", CheckpointError)
            scales = mx.take(scales, mx.arange(size)[wanted] // block, axis=axis)
        return scales
