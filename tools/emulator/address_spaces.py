"""Holds a Metal source to the rules that g++ does not know, by compiling it as clang's C++ for OpenCL.

That language has Metal's address spaces, has no standard library, and can be made to refuse `double` and C++17.
It is stricter than Metal about structs: it cannot copy one out of another address space, nor call a constructor for a
temporary. It knows only the names in native/opencl/metal.h, which leaves out the helpers in MLX's utils.h.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import shared_memory, toolchain
from .errors import DialectError

Node = dict[str, Any]  # of clang's syntax tree

_LANGUAGE = ["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc", "-target", "x86_64-linux-gnu"]
_CXX14_ONLY = ["-Werror=pre-c++17-compat", "-Werror=c++20-extensions", "-Werror=c++23-extensions"]
_METAL_FEATURES = "-all,+cl_khr_fp16"

# OpenCL declares such storage only in a kernel, which cannot be a template. A reference has the same type.
_SHARED_DECLARATION = "__local {type} (&{name}){extents} = *(__local {type} (*){extents})0;"
_ATTRIBUTE = re.compile(r"\[\[.*?\]\]")

_ADDRESS_SPACE = re.compile(r"\b__(global|constant|local|private)\b")
_POINTER_CAST = re.compile(r"\([\w\s:]+[*&]\s*\)|_cast\s*<[\w\s:]+[*&]\s*>")
_ENDS_AS_POINTER = re.compile(r"[*&]\s*(const|__restrict)?\s*$")
_VARIABLES = {"VarDecl", "ParmVarDecl", "FieldDecl"}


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
    options = ["-fsyntax-only", "-Xclang", f"-cl-ext={_METAL_FEATURES}", "-Xclang", "-ast-dump=json"]
    tree = json.loads(toolchain.run([clang, *_LANGUAGE, *_CXX14_ONLY, *options, "-"], text, DialectError))

    # Metal refuses two things that OpenCL allows.
    if any(node.get("kind") == "LambdaExpr" for node in _walk(tree)):
        raise DialectError("Metal has no lambdas before version 3.2.")
    for spelling in [*_POINTER_CAST.findall(text), *_declared_pointers(tree, text.encode())]:
        if not _ADDRESS_SPACE.search(spelling):
            raise DialectError(f"A pointer or reference needs an explicit address space, even `thread`: {spelling}")


def _declared_pointers(tree: Node, text: bytes) -> Iterator[str]:
    """Each declaration of a pointer or reference as the source spells it: clang's types have defaults filled in."""
    for node in _walk(tree):
        if node.get("kind") in _VARIABLES and "name" in node and not node.get("isImplicit"):
            before_name = text[node["range"]["begin"]["offset"] : node["loc"]["offset"]].decode()
            if _ENDS_AS_POINTER.search(before_name):
                yield before_name + node["name"]


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node.get("inner", []):
        yield from _walk(child)
