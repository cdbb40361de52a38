"""Compiles CUDA with NVRTC, from NVIDIA's wheels. That needs neither a GPU nor a driver."""

import ctypes
import functools
import importlib.metadata
from pathlib import Path

from . import toolchain
from .errors import CompileError, MissingToolError

_WHEELS = ["nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-cccl"]

# What MLX passes on an H100.
_OPTIONS = ["--device-as-default-execution-space", "--gpu-architecture=sm_90a"]
_SUCCESS = 0


def check(source: str) -> None:
    """Raises CompileError, with the log, unless `source` compiles to machine code."""

    def compile_once(passed: Path) -> None:
        _compile(source)
        passed.touch()

    toolchain.cached([*(wheel.version for wheel in _wheels()), source], ".checked", compile_once)


def _compile(source: str) -> None:
    headers = _toolkit() / "include"
    includes = [toolchain.MLX_INCLUDE, toolchain.NATIVE / "nvrtc", headers / "cccl", headers]
    options = [*_OPTIONS, *(f"--include-path={folder}" for folder in includes)]
    c_options = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))

    library = _library()
    program = ctypes.c_void_p()
    if library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) != _SUCCESS:
        raise CompileError("NVRTC could not create a program.")
    try:
        if library.nvrtcCompileProgram(program, len(options), c_options) != _SUCCESS:
            size = ctypes.c_size_t()
            library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
            log = ctypes.create_string_buffer(size.value)
            library.nvrtcGetProgramLog(program, log)
            raise CompileError(log.value.decode()[: toolchain.MAX_LOG_CHARACTERS])
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def _wheels() -> list[importlib.metadata.Distribution]:
    try:
        return [importlib.metadata.distribution(name) for name in _WHEELS]
    except importlib.metadata.PackageNotFoundError:
        raise MissingToolError(f"Compiling CUDA needs version 13 of these packages: {', '.join(_WHEELS)}.") from None


def _toolkit() -> Path:
    """The folder into which all the wheels install."""
    return Path(str(_wheels()[0].locate_file("nvidia/cu13")))


@functools.cache
def _library() -> ctypes.CDLL:
    folder = _toolkit() / "lib"
    # NVRTC opens its built-ins by name alone, which finds them only if they are loaded already.
    for builtins in folder.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(folder / "libnvrtc.so.13"))
