"""Weight matrices, quantized or not, alone or as a stack of experts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn


class Format(NamedTuple):
    bits: int
    group_size: int
    mode: str = "affine"

    @property
    def bits_per_weight(self) -> float:
        """With a 16-bit scale and bias for each group."""
        return self.bits + 32 / self.group_size


class Pairs(NamedTuple):
    """Which vector meets which matrix of a stack."""

    experts: mx.array
    vectors: mx.array | None = None  # None takes them in order
    is_sorted: bool = False  # by expert


class Linear(nn.Module):
    """A matrix [out, in] or a stack [experts, out, in]. Quantized, `arrays` is (weight, scales, biases)."""

    def __init__(self, arrays: Sequence[mx.array], format: Format | None = None) -> None:
        super().__init__()
        self.arrays = list(arrays)
        self.packing = format._asdict() if format else {}

    @property
    def format(self) -> Format | None:
        return Format(**self.packing) if self.packing else None

    def __call__(self, x: mx.array) -> mx.array:
        if self.packing:
            return mx.quantized_matmul(x, *self.arrays, **self.packing)
        return x @ self.arrays[0].T

    def gather(self, x: mx.array, pairs: Pairs) -> mx.array:
        """Multiply vectors [n, 1, in] by matrices of the stack."""
        indices = {"lhs_indices": pairs.vectors, "rhs_indices": pairs.experts, "sorted_indices": pairs.is_sorted}
        if self.packing:
            return mx.gather_qmm(x, *self.arrays, **self.packing, **indices)
        return mx.gather_mm(x, self.arrays[0].swapaxes(-1, -2), **indices)

    def rows(self, index: mx.array | slice) -> mx.array:
        picked = [array[index] for array in self.arrays]
        return mx.dequantize(*picked, **self.packing) if self.packing else picked[0]

    def map(self, change: Callable[[mx.array], mx.array]) -> "Linear":
        return Linear([change(array) for array in self.arrays], self.format)


class Joined(nn.Module):
    """Projections of one input that are not one matrix, as when their formats differ."""

    def __init__(self, parts: Sequence[Linear]) -> None:
        super().__init__()
        self.parts = list(parts)

    def __call__(self, x: mx.array) -> mx.array:
        return mx.concatenate([part(x) for part in self.parts], axis=-1)

    def gather(self, x: mx.array, pairs: Pairs) -> mx.array:
        return mx.concatenate([part.gather(x, pairs) for part in self.parts], axis=-1)


def fuse(*parts: Linear) -> Linear | Joined:
    """One projection whose output is the parts' outputs side by side."""
    too_large = sum(part.arrays[0].size for part in parts) >= 2**31  # not every kernel can index that far
    same_format = len({part.format for part in parts}) == 1
    if too_large or not same_format:
        return Joined(parts)
    columns = zip(*(part.arrays for part in parts), strict=True)
    return Linear([mx.concatenate(list(arrays), axis=-2) for arrays in columns], parts[0].format)


class Weights(Protocol):
    """Where modules get their parameters, by mlx-lm's names. A source checks each shape."""

    def __contains__(self, name: str) -> bool: ...

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array: ...

    def linear(self, path: str, *shape: int) -> Linear: ...

    def settle(self, module: nn.Module) -> None:
        """A module is complete: its fused copies can replace what they were made from."""
