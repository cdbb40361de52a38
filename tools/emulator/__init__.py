"""Runs GPU kernels on a Linux CPU, to check their logic where there is no GPU.

g++ compiles a kernel against the headers in native/. The threads of a threadgroup are fibers, which meet at barriers
and SIMD functions. Each launch runs in both thread orders, on poisoned outputs and between unreadable pages.

It cannot show speed, a GPU's rounding, real memory ordering, register limits or the bugs of a GPU's compiler.
It has no atomics, simdgroup_matrix, swizzles or partial threadgroups.
"""

from .address_spaces import check_address_spaces
from .cuda import cuda_kernel
from .errors import CompileError, DialectError, LaunchError, MissingToolError
from .metal import metal_kernel
from .reads import counting_reads

__all__ = [
    "CompileError",
    "DialectError",
    "LaunchError",
    "MissingToolError",
    "check_address_spaces",
    "counting_reads",
    "cuda_kernel",
    "metal_kernel",
]
