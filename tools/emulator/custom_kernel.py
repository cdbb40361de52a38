"""The calling convention that mx.fast.metal_kernel and mx.fast.cuda_kernel share."""

import abc
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from .launch import Output, as_words, launch
from .program import Program
from .runtime import Buffer, Grid, Size3

Template = Sequence[tuple[str, bool | int | mx.Dtype]]

# On Metal, MLX passes an input with fewer elements in the constant address space.
_MIN_DEVICE_ELEMENTS = 8


@dataclass
class CustomKernel(abc.ABC):
    name: str
    input_names: Sequence[str]
    output_names: Sequence[str]
    source: str
    header: str = ""
    ensure_row_contiguous: bool = True
    _programs: dict[Hashable, Program] = field(default_factory=dict, init=False, repr=False)

    @abc.abstractmethod
    def specialise(self, inputs: Sequence[mx.array], template: Template, output_dtypes: Sequence[mx.Dtype]) -> Program:
        """The program for arguments of these types."""

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array | float],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: Size3,
        threadgroup: Size3,
        template: Template | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: Any = None,
    ) -> list[mx.array]:
        arrays = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
        program = self._program(arrays, template or [], output_dtypes)
        if verbose:
            print(program.source)

        mx.eval(arrays)
        arguments: list[Buffer | Output] = []
        for name, array in zip(self.input_names, arrays, strict=True):
            arguments += self._input_buffers(name, array)
        for name, shape, dtype in zip(self.output_names, output_shapes, output_dtypes, strict=True):
            arguments.append(Output(name, shape, dtype, init_value))
        return launch(program, arguments, _divide(grid, threadgroup))

    def layout_parameters(self, name: str, array: mx.array) -> list[str]:
        """Which of an input's shape, strides and ndim follow it. MLX passes those that the source mentions."""
        if array.ndim == 0:
            return []
        return [part for part in ("shape", "strides", "ndim") if f"{name}_{part}" in self.source]

    def _program(self, inputs: Sequence[mx.array], template: Template, output_dtypes: Sequence[mx.Dtype]) -> Program:
        input_kinds = tuple((array.dtype, array.ndim == 0, array.size < _MIN_DEVICE_ELEMENTS) for array in inputs)
        signature = (input_kinds, repr(template), tuple(output_dtypes))  # repr tells True from 1
        if signature not in self._programs:
            self._programs[signature] = self.specialise(inputs, template, output_dtypes)
        return self._programs[signature]

    def _input_buffers(self, name: str, array: mx.array) -> list[Buffer]:
        data = as_words(array)
        if self.ensure_row_contiguous:
            data = np.ascontiguousarray(data)
        elif any(stride < 0 for stride in data.strides):
            raise NotImplementedError(f"`{name}` has a negative stride, which the emulator cannot pass.")

        buffers = [Buffer(name, data)]
        for part in self.layout_parameters(name, array):
            layout: dict[str, np.ndarray] = {
                "shape": np.array(data.shape, np.int32),
                "strides": np.array(data.strides, np.int64) // data.itemsize,
                "ndim": np.array(data.ndim, np.int32),
            }
            buffers.append(Buffer(f"{name}_{part}", layout[part]))
        return buffers


def _divide(threads: Size3, threadgroup: Size3) -> Grid:
    if min(*threads, *threadgroup) < 1:
        raise ValueError(f"The grid {threads} or the threadgroup {threadgroup} is empty.")
    size = np.minimum(threadgroup, threads)  # as MLX does
    groups, left_over = np.divmod(threads, size)
    if left_over.any():
        raise ValueError(f"The emulator has no partial threadgroups: {threadgroup} must divide the grid {threads}.")
    return Grid(tuple(groups.tolist()), tuple(size.tolist()))
