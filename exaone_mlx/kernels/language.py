"""Turns a kernel's one source into Metal or CUDA, and launches it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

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


def backend() -> str | None:
    """Either "metal" or "cuda", or None on a CPU."""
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
