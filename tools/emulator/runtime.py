"""Builds the C++ runtime, and runs a compiled kernel on it once."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from . import toolchain
from .errors import LaunchError

Size3 = tuple[int, int, int]

SOURCES = toolchain.NATIVE / "runtime"

# Fortified longjmp refuses to jump to another stack, which is how fibers switch.
_FLAGS = ["-std=c++20", "-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]

_lock = threading.RLock()  # the runtime's state is global
_library: ctypes.CDLL | None = None


@dataclass(frozen=True)
class Buffer:
    name: str
    data: np.ndarray
    is_output: bool = False


@dataclass(frozen=True)
class Grid:
    groups: Size3
    group_size: Size3


@dataclass(frozen=True)
class Order:
    reverse: bool
    poison: int  # the byte that fills memory which the kernel has not written


class _Buffer(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("is_output", ctypes.c_bool),
        ("bytes_read", ctypes.c_size_t),
    ]


class _Launch(ctypes.Structure):
    _fields_ = [
        ("kernel", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_uint),
        ("groups", ctypes.c_uint * 3),
        ("group_size", ctypes.c_uint * 3),
        ("reverse", ctypes.c_bool),
        ("poison", ctypes.c_uint8),
    ]


def load() -> ctypes.CDLL:
    """Loads the runtime globally, which is how the kernels that are loaded later find its functions."""
    global _library
    with _lock:
        if _library is None:
            path = toolchain.cached(["runtime", toolchain.identity(toolchain.gxx())], ".so", _compile)
            _library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
            _library.emulator_run.restype = ctypes.c_char_p
        return _library


def run(entry: int, buffers: Sequence[Buffer], grid: Grid, order: Order) -> dict[str, int]:
    """Runs the kernel at address `entry`. Returns the bytes read from each buffer, if it was built to count them."""
    records = (_Buffer * len(buffers))(*map(_record, buffers))
    launch = _Launch(entry, records, len(records), grid.groups, grid.group_size, order.reverse, order.poison)
    with _lock:
        failure = load().emulator_run(ctypes.byref(launch))
    if failure is not None:
        raise LaunchError(failure.decode())
    return {record.name.decode(): record.bytes_read for record in records}


def _record(buffer: Buffer) -> _Buffer:
    begin, end = byte_bounds(buffer.data)
    return _Buffer(buffer.name.encode(), begin, end - begin, buffer.is_output)


def _compile(path: Path) -> None:
    toolchain.run([toolchain.gxx(), *_FLAGS, *sorted(SOURCES.glob("*.cpp")), "-o", path])
