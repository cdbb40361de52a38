"""Compiles a kernel for the CPU, with g++."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import runtime, shared_memory, toolchain
from .errors import CompileError

_LANGUAGE = ["-xc++", "-std=c++20"]
_FLAGS = [
    *["-shared", "-fPIC", "-march=native", "-Wno-attributes", "-Wno-literal-suffix", "-Werror=return-type"],
    # Each library keeps its own statics, even where two kernels have the same name.
    *["-fvisibility=hidden", "-fno-gnu-unique"],
    # Kernels read words through any pointer, and the rounding must not depend on the optimiser.
    *["-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"],
]
_FAST_BUILD = ["-O2", "-fsanitize=bounds", "-fsanitize-undefined-trap-on-error"]
# The address sanitizer's instrumentation, without its library: each load calls a hook in count_reads.cpp. It is not
# optimised, so loads are not hoisted from loops or merged between statements.
_COUNTING_BUILD = [
    *["-O0", "-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"],
    *["--param=asan-instrument-writes=0", "--param=asan-stack=0", "--param=asan-globals=0"],
]

# One threadgroup runs at a time, so its threads can share a static.
_SHARED_DECLARATION = "static {type} {name}{extents}; ::emulator::declare_shared(&{name}, sizeof {name});"


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    includes: Sequence[Path]
    # Takes the preprocessed source. Returns it as plain C++, with an `entry_point`.
    translate: Callable[[str], str]
    flags: Sequence[str] = ()
    # What `translate` depends on besides the source, for the cache's key.
    variant: str = ""

    @functools.cached_property
    def entry(self) -> int:
        """The address of the function that runs one thread."""
        return self._load(_FAST_BUILD)

    @functools.cached_property
    def counting_entry(self) -> int:
        """The same, in a slow build that counts the bytes that it reads."""
        return self._load(_COUNTING_BUILD)

    def _load(self, build: Sequence[str]) -> int:
        key = [toolchain.identity(toolchain.gxx()), self.source, self.variant, *self.flags, *build]
        path = toolchain.cached(key, ".so", functools.partial(self._compile, build))
        runtime.load()
        try:
            library = ctypes.CDLL(str(path))  # ctypes never unloads it
        except OSError as error:
            raise CompileError(f"{self.name} calls a function that has no body: {error}") from None
        return ctypes.addressof(ctypes.c_char.in_dll(library, "emulator_entry"))

    def _compile(self, build: Sequence[str], path: Path) -> None:
        gxx = toolchain.gxx()
        includes = [f"-I{folder}" for folder in (runtime.SOURCES, *self.includes)]
        text = toolchain.run([gxx, *_LANGUAGE, *includes, "-E", "-P", "-"], self.source)
        text = self.translate(shared_memory.rewrite(text, _SHARED_DECLARATION, qualifier=""))
        # From a file, so that the log can quote the lines at fault.
        translated = path.with_name("kernel.cpp")
        translated.write_text(text)
        toolchain.run([gxx, *_LANGUAGE, *_FLAGS, *self.flags, *build, translated, "-o", path])


def entry_point(function: str, arguments: Sequence[str]) -> str:
    """C++ that calls the kernel for one thread. The arguments may use `buffers`."""
    return f"""
extern "C" __attribute__((visibility("default"))) void emulator_entry(void** buffers) {{
  {function}({", ".join(arguments)});
}}
"""
