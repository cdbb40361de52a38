"""Turns a kernel's one source into Metal or CUDA, and defines the fused module that launches it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..model.runner import MAX_COMPILED_ROWS

SOURCE = Path(__file__).parent / "source"
LANES = 32  # threads in a SIMD group, or a warp
NAMES: dict[str | None, str] = {"metal": "Metal", "cuda": "CUDA"}  # of each backend, in reports

# Where a thread is. These go in the body, because that is where MLX looks for the names of Metal's attributes.
POSITIONS = {
    "metal": {
        "group_x": "threadgroup_position_in_grid.x",
        "group_y": "threadgroup_position_in_grid.y",
        "thread_id": "thread_index_in_threadgroup",
        "simd_id": "simdgroup_index_in_threadgroup",
        "lane": "thread_index_in_simdgroup",
    },
    "cuda": {
        "group_x": "blockIdx.x",
        "group_y": "blockIdx.y",
        "thread_id": "threadIdx.x",
        "simd_id": "threadIdx.x / LANES",
        "lane": "threadIdx.x % LANES",
    },
}

ROW_COUNTS = tuple(range(1, MAX_COMPILED_ROWS + 1))


def backend() -> str | None:
    """ "metal" or "cuda"; None on a CPU."""
    if mx.default_device() != mx.gpu:
        return None
    return "metal" if mx.metal.is_available() else "cuda"


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: mx.Dtype


@dataclass(frozen=True)
class Kernel:
    name: str  # its body is source/NAME.kernel
    headers: tuple[str, ...] = ()

    def __call__(
        self,
        inputs: Mapping[str, mx.array],
        outputs: Mapping[str, Output],
        constants: Mapping[str, int | bool | mx.Dtype],  # each combination is compiled separately
        groups: tuple[int, int],
        threads: int,
    ) -> list[mx.array]:
        language = backend()
        build = mx.fast.metal_kernel if language == "metal" else mx.fast.cuda_kernel
        function = _build(self, build, language, tuple(inputs), tuple(outputs))
        groups_x, groups_y = groups
        return function(
            inputs=list(inputs.values()),
            template=[*constants.items(), ("THREADS", threads)],
            grid=(groups_x * threads, groups_y, 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[output.shape for output in outputs.values()],
            output_dtypes=[output.dtype for output in outputs.values()],
        )


@cache
def _build(
    kernel: Kernel, build: Callable[..., Any], language: str, inputs: Sequence[str], outputs: Sequence[str]
) -> Callable[..., list[mx.array]]:
    header = "\n".join((SOURCE / name).read_text() for name in (f"{language}.h", "common.h", *kernel.headers))
    positions = "".join(f"const int {name} = int({value});\n" for name, value in POSITIONS[language].items())
    body = (SOURCE / f"{kernel.name}.kernel").read_text()
    return build(f"exaone_{kernel.name}", list(inputs), list(outputs), positions + body, header=header)


def number(value: float) -> mx.array:
    """An input for a value that must not cause another compilation, or that is no integer."""
    return mx.array([value])


def threads_for(items: int, most: int) -> int:
    """Whole SIMD groups, with a thread for each item if that is no more than `most`."""
    return min(most, math.ceil(items / LANES) * LANES)


class Fused(nn.Module):
    name: ClassVar[str]
    replaces: ClassVar[type[nn.Module]]
    chain_length: ClassVar[int] = 48  # how many layers take long enough to time

    def __init__(self, stock: Any, row_counts: Collection[int] = ROW_COUNTS) -> None:
        super().__init__()
        self.stock = stock
        self.row_counts = frozenset(row_counts)

    def __call__(self, x: mx.array, *rest: mx.array | None) -> Any:
        if x.shape[0] in self.row_counts:
            return self.launch(x, *rest)
        return self.stock(x, *rest)

    @property
    def is_supported(self) -> bool:
        return True

    @property
    def variant(self) -> tuple[object, ...]:
        """Modules with equal variants run the same compiled code, so checking one checks them all."""
        raise NotImplementedError

    def launch(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def example(self, rows: int, dtype: mx.Dtype, rng: np.random.Generator) -> list[mx.array]:
        """Inputs to check and time it on."""
        raise NotImplementedError

    def comparable(self, inputs: list[mx.array], outputs: list[mx.array]) -> list[mx.array]:
        """The outputs in a form that every correct implementation agrees on."""
        return outputs


def random_rows(rows: int, width: int, dtype: mx.Dtype, rng: np.random.Generator) -> mx.array:
    return mx.array(rng.standard_normal((rows, width), np.float32)).astype(dtype)
