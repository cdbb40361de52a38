"""Runs Metal kernels: those written for mx.fast.metal_kernel, and MLX's own."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from . import toolchain
from .address_spaces import check_address_spaces
from .custom_kernel import CustomKernel, Template
from .errors import CompileError
from .program import Program, entry_point

# Kept now, because a test may put the emulator in its place.
_mlx_metal_kernel = mx.fast.metal_kernel

# MLX compiles every custom kernel after utils.h.
_PRELUDE = '#include <metal_stdlib>\n#include "mlx/backend/metal/kernels/utils.h"\n'
_INCLUDES = (toolchain.NATIVE / "metal", toolchain.MLX_INCLUDE)
_FLAGS = ("-fsingle-precision-constant",)  # 0.5 is a float in Metal

_INSTANTIATION = re.compile(r"template\s*\[\[host_name.*?decltype\((?P<function>[^;]*?)\)[^;]*;", re.DOTALL)
_FUNCTION_CONSTANT = re.compile(r"(?P<name>\w+)\s*\[\[function_constant\(\d+\)\]\]")
_BUFFER_ATTRIBUTE = re.compile(r"\[\[\s*buffer.*?\]\]", re.DOTALL)
_POSITION_ATTRIBUTE = re.compile(r"\[\[(?P<name>\w+)\]\]")


class MetalKernel(CustomKernel):
    def specialise(self, inputs: Sequence[mx.array], template: Template, output_dtypes: Sequence[mx.Dtype]) -> Program:
        function, source = self.generate(inputs, template, output_dtypes)
        check_address_spaces(source)
        if instantiation := _INSTANTIATION.search(source):
            function = instantiation["function"]  # the name with its template arguments
        return metal_program(source, function)

    def generate(
        self, inputs: Sequence[mx.array], template: Template, output_dtypes: Sequence[mx.Dtype]
    ) -> tuple[str, str]:
        """The name and the source that MLX would give to Apple's compiler. Exporting a graph needs no GPU."""
        kernel = _mlx_metal_kernel(self.name, self.input_names, self.output_names, self.source, header=self.header)

        def call(*arrays: mx.array) -> list[mx.array]:
            return kernel(
                inputs=list(arrays),
                template=list(template),
                grid=(1, 1, 1),
                threadgroup=(1, 1, 1),
                output_shapes=[(1,)] * len(output_dtypes),
                output_dtypes=list(output_dtypes),
            )

        records: list[dict[str, Any]] = []
        mx.export_function(records.append, call, *inputs)
        (primitive,) = (record for record in records if record.get("name") == "CustomKernel")
        name, source, *_ = primitive["arguments"]
        return name, source


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    atomic_outputs: bool = False,
    compile_options: Any = None,
) -> MetalKernel:
    """Stands in for mx.fast.metal_kernel. `compile_options` has no effect: the arithmetic here is always strict."""
    if atomic_outputs:
        raise NotImplementedError("The emulator has no atomics.")
    return MetalKernel(name, input_names, output_names, source, header, ensure_row_contiguous)


def metal_program(source: str, function: str, constants: Mapping[str, int] | None = None) -> Program:
    """`function` is a kernel in `source`, with its template arguments. Function constants not given are zero."""
    translate = functools.partial(_translate, function=function, constants=constants or {})
    name, _, _ = function.partition("<")
    return Program(name, _PRELUDE + source, _INCLUDES, translate, _FLAGS, variant=f"{function} {constants}")


def _translate(text: str, function: str, constants: Mapping[str, int]) -> str:
    def define(constant: re.Match[str]) -> str:
        return f"{constant['name']} = {constants.get(constant['name'], 0)}"

    text = _INSTANTIATION.sub("", text)  # the entry point instantiates the one that it needs
    text = _FUNCTION_CONSTANT.sub(define, text)
    text = _BUFFER_ATTRIBUTE.sub("", text)

    name, _, _ = function.partition("<")
    signature = re.search(rf"\bvoid\s+{name}\s*\((?P<parameters>[^{{]*)\{{", text)
    if signature is None:
        raise CompileError(f"The source has no kernel named {name}.")
    parameters = signature["parameters"].split(",")
    return text + entry_point(function, [_argument(index, parameter) for index, parameter in enumerate(parameters)])


def _argument(index: int, parameter: str) -> str:
    if attribute := _POSITION_ATTRIBUTE.search(parameter):
        return f"emulator::attributes::{attribute['name']}()"
    if "&" in parameter:
        return f"emulator::Reference{{buffers[{index}]}}"
    return f"emulator::Pointer{{buffers[{index}]}}"
