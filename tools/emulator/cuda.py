"""Compiles and runs kernels written for mx.fast.cuda_kernel.

MLX generates their text only in its CUDA build, so `CudaKernel.generate` has to follow what that does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from . import nvrtc, toolchain
from .custom_kernel import CustomKernel, Template
from .program import Program, entry_point

_TYPES = {
    mx.bool_: "bool",
    mx.int8: "int8_t",
    mx.int16: "int16_t",
    mx.int32: "int32_t",
    mx.int64: "int64_t",
    mx.uint8: "uint8_t",
    mx.uint16: "uint16_t",
    mx.uint32: "uint32_t",
    mx.uint64: "uint64_t",
    mx.float16: "__half",
    mx.bfloat16: "__nv_bfloat16",
    mx.float32: "float",
}
_LAYOUT_TYPES = {"shape": "Shape", "strides": "Strides", "ndim": "int"}

_TEXT = """
#include "mlx/backend/cuda/device/utils.cuh"

#include <cooperative_groups.h>

{header}namespace mlx::core::cu {{

namespace cg = cooperative_groups;

__global__ void custom_kernel_{name}(
    {parameters}) {{
{constants}
{source}
}}

}}
"""


@dataclass(frozen=True)
class _Parameter:
    type: str
    name: str

    def argument(self, index: int) -> str:
        converter = "Reference" if self.type.endswith(" int") else "Pointer"
        return f"emulator::{converter}{{buffers[{index}]}}"


class CudaKernel(CustomKernel):
    def specialise(self, inputs: Sequence[mx.array], template: Template, output_dtypes: Sequence[mx.Dtype]) -> Program:
        parameters = self._parameters(inputs, output_dtypes)
        arguments = [parameter.argument(index) for index, parameter in enumerate(parameters)]
        entry = entry_point(f"mlx::core::cu::custom_kernel_{self.name}", arguments)
        source = self.generate(inputs, template, output_dtypes)
        return Program(self.name, source, [toolchain.NATIVE / "cuda", toolchain.MLX_INCLUDE], lambda text: text + entry)

    def generate(self, inputs: Sequence[mx.array], template: Template, output_dtypes: Sequence[mx.Dtype]) -> str:
        parameters = self._parameters(inputs, output_dtypes)
        return _TEXT.format(
            header=self.header,
            name=self.name,
            parameters=",\n    ".join(f"{parameter.type} {parameter.name}" for parameter in parameters),
            constants="".join(f"  {_constant(name, value)}\n" for name, value in template),
            source=self.source,
        )

    def _parameters(self, inputs: Sequence[mx.array], output_dtypes: Sequence[mx.Dtype]) -> list[_Parameter]:
        parameters = []
        for name, array in zip(self.input_names, inputs, strict=True):
            parameters.append(_Parameter(f"const {_TYPES[array.dtype]}*", name))  # a scalar too, unlike on Metal
            for part in self.layout_parameters(name, array):
                parameters.append(_Parameter(f"const __grid_constant__ {_LAYOUT_TYPES[part]}", f"{name}_{part}"))
        for name, dtype in zip(self.output_names, output_dtypes, strict=True):
            parameters.append(_Parameter(f"{_TYPES[dtype]}*", name))
        return parameters


def cuda_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    shared_memory: int = 0,
) -> CudaKernel:
    """Stands in for mx.fast.cuda_kernel. It uses only g++: `compile_kernel` asks NVIDIA's compiler."""
    if shared_memory:
        raise NotImplementedError("The emulator has no dynamic shared memory.")
    return CudaKernel(name, input_names, output_names, source, header, ensure_row_contiguous)


def compile_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str,
    inputs: Sequence[mx.array],
    template: Template | None,
    output_dtypes: Sequence[mx.Dtype],
) -> None:
    """Raises CompileError, with NVRTC's log, unless the kernel compiles for an H100."""
    kernel = CudaKernel(name, input_names, output_names, source, header)
    nvrtc.check(kernel.generate(inputs, template or [], output_dtypes))


def _constant(name: str, value: bool | int | mx.Dtype) -> str:
    """A template argument. On CUDA the kernel is no template: each one is a declaration at the top of its body."""
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    if isinstance(value, int):
        return f"constexpr int {name} = {value};"
    return f"using {name} = {_TYPES[value]};"
