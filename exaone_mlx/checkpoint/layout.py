"""Any stored layout, seen under mlx-lm's names.

The Hub stores experts one by one, transformers can store them fused, and mlx-lm stacks them.
FP8 weights come out multiplied by their scales.
"""

import re
from collections.abc import Callable, Mapping

import mlx.core as mx

from ..config import Json
from ..errors import CheckpointError, require
from .files import DTYPES, Entry

Reader = Callable[[str, slice], mx.array]
ALL = slice(None)
FP8_SCALES = ("_scale_inv", "_scale")
SINGLE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+_proj\.\w+)")
FUSED_EXPERTS = re.compile(r"(.+)\.experts\.(gate_up|down)_proj")


class Layout:
    def __init__(self, entries: Mapping[str, Entry], read: Reader, raw_config: Json) -> None:
        self._entries, self._read = entries, read
        self._fp8_block = (raw_config.get("quantization_config") or {}).get("weight_block_size")
        self._whole: dict[str, str] = {}
        self._halves: dict[str, tuple[str, int]] = {}
        self._experts: dict[str, dict[int, str]] = {}
        scales = {name + end for name, entry in entries.items() if entry.dtype == "F8_E4M3" for end in FP8_SCALES}
        for name in entries.keys() - scales:
            if match := SINGLE_EXPERT.fullmatch(name):
                self._experts.setdefault(f"{match[1]}.switch_mlp.{match[3]}", {})[int(match[2])] = name
            elif (match := FUSED_EXPERTS.fullmatch(name)) and match[2] == "down":
                self._whole[f"{match[1]}.switch_mlp.down_proj.weight"] = name
            elif match:
                for half, part in enumerate(("gate", "up")):
                    self._halves[f"{match[1]}.switch_mlp.{part}_proj.weight"] = (name, half)
            else:
                self._whole[name.replace("mlp.e_score", "mlp.gate.e_score")] = name
        self.names = {*self._whole, *self._halves, *self._experts}

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._halves:
            experts, rows, columns = self._entries[self._halves[name][0]].shape
            return experts, rows // 2, columns
        if name not in self._experts:
            return self._entries[self._whole[name]].shape
        stored = self._experts[name]
        first = self._entries[stored[min(stored)]].shape
        for e in range(len(stored)):
            require(e in stored, f"the checkpoint lacks expert {e} of {name}", CheckpointError)
            shape = self._entries[stored[e]].shape
            require(shape == first, f"{stored[e]} has shape {shape}, unlike the other experts", CheckpointError)
        return len(stored), *first

    def dtype(self, name: str) -> mx.Dtype:
        stored = self._entries[self.stored_name(name)].dtype
        return mx.bfloat16 if stored == "F8_E4M3" else DTYPES[stored]

    def stored_name(self, name: str, expert: int = 0) -> str:
        if name in self._experts:
            return self._experts[name][expert]
        return self._halves[name][0] if name in self._halves else self._whole[name]

    def expert(self, name: str, expert: int) -> Entry:
        """Where one matrix of a stack is stored. In every layout it is one run of bytes."""
        entry = self._entries[self.stored_name(name, expert)]
        if name in self._experts:
            return entry
        count, rows, columns = entry.shape
        stride = entry.nbytes // count
        offset = entry.offset + expert * stride
        if name in self._halves:
            _, half = self._halves[name]
            rows, offset = rows // 2, offset + half * stride // 2
        return Entry(entry.file, entry.dtype, (rows, columns), offset)

    def read(self, name: str, rows: slice = ALL) -> mx.array:
        """A tensor, or a range of its first axis: some experts of a stack, or some rows of a matrix."""
        if name in self._experts:
            stored = self._experts[name]
            return mx.stack([self._values(stored[e], ALL) for e in range(len(stored))[rows]])
        values = self._values(self.stored_name(name), rows)
        return mx.split(values, 2, axis=1)[self._halves[name][1]] if name in self._halves else values

    def _values(self, name: str, rows: slice) -> mx.array:
        entry = self._entries[name]
        if entry.dtype != "F8_E4M3":
            return self._read(name, rows)
        scale_name = next((name + end for end in FP8_SCALES if name + end in self._entries), "")
        require(scale_name and len(entry.shape) == 2, f"the FP8 tensor {name} has no usable scales", CheckpointError)
        scales = self._read(scale_name, ALL).astype(mx.float32)
        scales = scales.reshape(scales.shape[0] if scales.ndim else 1, -1)
        for axis, (size, count) in enumerate(zip(entry.shape, scales.shape, strict=True)):
            block = self._fp8_block[axis] if self._fp8_block else size // count
            require(-(-size // block) == count, f"{scale_name} does not fit the shape of {name}", CheckpointError)
            scales = mx.take(scales, mx.arange(size)[ALL if axis else rows] // block, axis=axis)
        return (mx.from_fp8(self._read(name, rows), mx.float32) * scales).astype(mx.bfloat16)
