"""Weight matrices: quantized or not, alone or as a stack of experts, with or without an adapter's term."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

OUTPUTS, INPUTS = -2, -1  # the axes of a matrix
PARTS = ("weight", "scales", "biases")  # a checkpoint's names for a matrix's arrays, in their order
MAX_ELEMENTS = 2**31 - 1  # of an array: not every kernel can index further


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
    is_sorted: bool = False  # by slot if there are slots, or else by expert
    slots: mx.array | None = None  # where each of `experts` is, in a stack that holds only some of them


class Linear(nn.Module):
    """A matrix [out, in] or a stack [experts, out, in]. Quantized, `arrays` is (weight, scales, biases)."""

    def __init__(self, arrays: Sequence[mx.array], format: Format | None = None) -> None:
        super().__init__()
        self.arrays = list(arrays)
        self.packing = format._asdict() if format else {}

    @property
    def format(self) -> Format | None:
        return Format(**self.packing) if self.packing else None

    @property
    def outputs(self) -> int:
        return self.arrays[0].shape[OUTPUTS]

    @property
    def groups(self) -> int:
        """How many quantization groups lie along its inputs."""
        _, scales, *_ = self.arrays
        return scales.shape[INPUTS]

    def tensors(self, path: str) -> dict[str, mx.array]:
        """Its arrays, under the names that they have in a checkpoint."""
        return {f"{path}.{part}": array for part, array in zip(PARTS, self.arrays, strict=False)}

    def __call__(self, x: mx.array) -> mx.array:
        if self.packing:
            return mx.quantized_matmul(x, *self.arrays, **self.packing)
        return x @ self.arrays[0].T

    def gather(self, x: mx.array, pairs: Pairs) -> mx.array:
        """Multiply vectors [n, 1, in] by matrices of the stack."""
        matrices = pairs.experts if pairs.slots is None else pairs.slots
        indices = {"lhs_indices": pairs.vectors, "rhs_indices": matrices, "sorted_indices": pairs.is_sorted}
        if self.packing:
            return mx.gather_qmm(x, *self.arrays, **self.packing, **indices)
        return mx.gather_mm(x, self.arrays[0].swapaxes(-1, -2), **indices)

    def rows(self, index: mx.array | slice) -> mx.array:
        picked = [array[index] for array in self.arrays]
        return mx.dequantize(*picked, **self.packing) if self.packing else picked[0]

    def map(self, change: Callable[[mx.array], mx.array]) -> "Linear":
        return Linear([change(array) for array in self.arrays], self.format)

    def select(self, outputs: mx.array) -> "Linear":
        """The matrix that gives only these outputs."""
        return self.map(lambda array: array[outputs])

    def shard(self, axis: int, rank: int, ranks: int) -> "Linear":
        # Without the copy, the slice would keep the whole matrix alive.
        return self.map(lambda array: mx.contiguous(mx.split(array, ranks, axis)[rank]))


class Joined(nn.Module):
    """Projections of one input that are not one matrix, as when their formats differ."""

    def __init__(self, parts: Sequence[Linear]) -> None:
        super().__init__()
        self.parts = list(parts)

    def __call__(self, x: mx.array) -> mx.array:
        return mx.concatenate([part(x) for part in self.parts], axis=-1)

    def gather(self, x: mx.array, pairs: Pairs) -> mx.array:
        return mx.concatenate([part.gather(x, pairs) for part in self.parts], axis=-1)


Base = TypeVar("Base", bound=Linear | Joined, covariant=True)


class Adapted(nn.Module, Generic[Base]):
    """A projection plus a LoRA term: `base(x) + b(a(x))`, with `a` [rank, in] and `b` [out, rank], or stacks of them.

    It is not a `Linear` and has no `arrays`, so code that reads weights directly cannot overlook the term.
    """

    def __init__(self, base: Base, a: Linear, b: Linear) -> None:
        super().__init__()
        self.base, self.a, self.b = base, a, b

    @property
    def outputs(self) -> int:
        return self.b.outputs

    def __call__(self, x: mx.array) -> mx.array:
        return mx.addmm(self.base(x), self.a(x), self.b.arrays[0].T)

    def gather(self, x: mx.array, pairs: Pairs) -> mx.array:
        # `a` and `b` hold every expert, even where `base` holds only some.
        by_expert = Pairs(pairs.experts, pairs.vectors, pairs.is_sorted and pairs.slots is None)
        narrow = self.a.gather(x, by_expert)
        if pairs.vectors is not None:
            # Each pair now has a vector of its own. Indices made on the host cost no kernel.
            pair_ids = np.arange(pairs.experts.size, dtype=np.uint32).reshape(pairs.experts.shape)
            by_expert = by_expert._replace(vectors=mx.array(pair_ids))
        return self.base.gather(x, pairs) + self.b.gather(narrow, by_expert).astype(x.dtype)

    def rows(self: "Adapted[Linear]", index: mx.array | slice) -> mx.array:
        return mx.addmm(self.base.rows(index), self.b.rows(index), self.a.arrays[0])

    def select(self: "Adapted[Linear]", outputs: mx.array) -> "Adapted[Linear]":
        return Adapted(self.base.select(outputs), self.a, self.b.select(outputs))

    def shard(self: "Adapted[Linear]", axis: int, rank: int, ranks: int) -> "Adapted[Linear]":
        """The term is linear, so where inputs are split, the sum over the ranks completes it along with the base."""
        base = self.base.shard(axis, rank, ranks)
        if axis == INPUTS:
            return Adapted(base, self.a.shard(axis, rank, ranks), self.b)
        return Adapted(base, self.a, self.b.shard(axis, rank, ranks))


Matrix = Linear | Adapted[Linear]


def base_of(matrix: Matrix) -> Linear:
    return matrix.base if isinstance(matrix, Adapted) else matrix


def fuse(*parts: Matrix) -> Linear | Joined | Adapted[Linear | Joined]:
    """One projection whose output is the parts' outputs side by side."""
    base = _side_by_side([base_of(part) for part in parts])
    adapted = [part for part in parts if isinstance(part, Adapted)]
    if not adapted:
        return base

    # The terms become one, of their ranks together: its `b` is block diagonal, and zero for a part with no term.
    a = mx.concatenate([part.a.arrays[0] for part in adapted], axis=OUTPUTS)
    *stack, total_rank, _ = a.shape
    b = mx.zeros((*stack, sum(part.outputs for part in parts), total_rank), a.dtype)
    row = column = 0
    for part in parts:
        if isinstance(part, Adapted):
            rank = part.a.outputs
            b[..., row : row + part.outputs, column : column + rank] = part.b.arrays[0]
            column += rank
        row += part.outputs
    return Adapted(base, Linear([a]), Linear([b]))


def _side_by_side(parts: Sequence[Linear]) -> Linear | Joined:
    too_large = sum(part.arrays[0].size for part in parts) > MAX_ELEMENTS
    same_format = len({part.format for part in parts}) == 1
    if too_large or not same_format:
        return Joined(parts)
    columns = zip(*(part.arrays for part in parts), strict=True)
    return Linear([mx.concatenate(list(arrays), axis=OUTPUTS) for arrays in columns], parts[0].format)


class Weights(Protocol):
    """Where modules get their parameters, by mlx-lm's names. A source checks each shape."""

    def __contains__(self, name: str) -> bool: ...

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array: ...

    def linear(self, path: str, *shape: int) -> Matrix: ...

    def materialize(self, module: nn.Module) -> None:
        """A module is complete: its fused copies can replace what they were made from."""
