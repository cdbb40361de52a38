"""Holds a Metal source to the rules that g++ does not know, by compiling it as clang's C++ for OpenCL.

That language has Metal's address spaces, has no standard library, and can be made to refuse `double` and C++17.
"""

import re
from pathlib import Path

from tools.emulator import shared_memory, toolchain
from tools.emulator.errors import DialectError

_LANGUAGE = ["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc", "-target", "x86_64-linux-gnu"]
_CXX14_ONLY = ["-Werror=pre-c++17-compat", "-Werror=c++20-extensions", "-Werror=c++23-extensions"]
_METAL_FEATURES = "-all,+cl_khr_fp16"

# OpenCL declares such storage only in a kernel, which cannot be a template. A reference has the same type.
_SHARED_DECLARATION = "__local {type} (&{name}){extents} = *(__local {type} (*){extents})0;"
_ATTRIBUTE = re.compile(r"\[\[.*?\]\]")


def check_address_spaces(source: str) -> None:
    """Raises DialectError if Apple's compiler would refuse `source`, a whole kernel as MLX generates it."""
    clang = toolchain.clang()

    def check(passed: Path) -> None:
        _check(clang, source)
        passed.touch()

    toolchain.cached([toolchain.identity(clang), source], ".checked", check)


def _check(clang: str, source: str) -> None:
    prelude = toolchain.NATIVE / "opencl" / "metal.h"
    text = toolchain.run([clang, *_LANGUAGE, "-include", prelude, "-E", "-"], source, DialectError)

    helpers, _, _ = text.partition("[[kernel]]")
    if shared_memory.declares_storage(helpers):
        raise DialectError("Threadgroup memory can be declared only in the kernel's own body.")

    text = shared_memory.rewrite(_ATTRIBUTE.sub("", text), _SHARED_DECLARATION, qualifier="__local")
    command = [clang, *_LANGUAGE, *_CXX14_ONLY, "-fsyntax-only", "-Xclang", f"-cl-ext={_METAL_FEATURES}", "-"]
    toolchain.run(command, text, DialectError)
