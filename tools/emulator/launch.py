"""Launches a program on MLX arrays, in both thread orders, and checks what it wrote."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from . import reads, runtime
from .errors import LaunchError
from .program import Program
from .runtime import Buffer, Grid, Order

# The poisons differ, so that a kernel which really writes one of them is not accused of writing nothing.
FORWARD = Order(reverse=False, poison=0xFF)
BACKWARD = Order(reverse=True, poison=0x7F)

# numpy has no bfloat16, so arrays cross as unsigned integers of the same size.
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


@dataclass(frozen=True)
class Output:
    name: str
    shape: Sequence[int]
    dtype: mx.Dtype
    init_value: float | None = None

    def allocate(self, order: Order) -> Buffer:
        if self.init_value is not None:
            data = as_words(mx.full(self.shape, self.init_value, self.dtype)).copy()
        else:
            data = np.full(self.shape, self.poison(order), f"u{self.dtype.size}")
        return Buffer(self.name, data, is_output=True)

    def poison(self, order: Order) -> int:
        return int.from_bytes(bytes([order.poison]) * self.dtype.size)


def as_words(array: mx.array) -> np.ndarray:
    """Evaluates `array`, and returns its own memory, with its own strides."""
    return np.asarray(array.view(_UNSIGNED[array.dtype.size]))


def launch(program: Program, arguments: Sequence[Buffer | Output], grid: Grid) -> list[mx.array]:
    """`arguments` are in the order of the kernel's parameters. Returns an array for each Output."""
    forward = _allocate(arguments, FORWARD)
    backward = _allocate(arguments, BACKWARD)
    results = []
    try:
        runtime.run(program.entry, forward, grid, FORWARD)
        runtime.run(program.entry, backward, grid, BACKWARD)
        for argument, first, second in zip(arguments, forward, backward, strict=True):
            if isinstance(argument, Output):
                _check_agreement(argument, first.data, second.data)
                results.append(mx.array(first.data).view(argument.dtype))
        if reads.is_counting():
            reads.add(runtime.run(program.counting_entry, _allocate(arguments, FORWARD), grid, FORWARD))
    except LaunchError as error:
        raise LaunchError(f"{program.name}: {error}") from None
    return results


def _allocate(arguments: Sequence[Buffer | Output], order: Order) -> list[Buffer]:
    return [argument.allocate(order) if isinstance(argument, Output) else argument for argument in arguments]


def _check_agreement(output: Output, forward: np.ndarray, backward: np.ndarray) -> None:
    differs = forward != backward
    if not differs.any():
        return
    unwritten = (forward == output.poison(FORWARD)) & (backward == output.poison(BACKWARD))
    if unwritten.any():
        raise LaunchError(f"{_describe(output, unwritten)} never written")
    raise LaunchError(
        f"{_describe(output, differs)} changed with the thread order: there is a race, or a read of unwritten memory"
    )


def _describe(output: Output, mask: np.ndarray) -> str:
    first = np.argwhere(mask)[0].tolist()
    return f"{mask.sum()} of {mask.size} elements of `{output.name}`, from {first}, were"
