"""Finds and runs the compilers, and keeps what they make under build/emulator."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx

from .errors import CompileError, MissingToolError

NATIVE = Path(__file__).parent / "native"
CACHE = Path(__file__).parents[2] / "build" / "emulator"
MLX_INCLUDE = Path(mx.__file__).parent / "include"

# Newest first. Before 17, clang has no arithmetic on bfloat16.
CLANG_NAMES = [*(f"clang-{version}" for version in range(24, 16, -1)), "clang", "clang++"]
MAX_LOG_CHARACTERS = 6000


def gxx() -> str:
    path = shutil.which("g++")
    if path is None:
        raise MissingToolError("The emulator needs g++ 12 or later on PATH.")
    return path


def clang() -> str:
    names = CLANG_NAMES
    if chosen := os.environ.get("CLANG"):
        names = [chosen]
    for name in names:
        if path := shutil.which(name):
            return path
    raise MissingToolError(
        f"The address-space check needs clang, and found none of: {', '.join(names)}. "
        "Install it (apt-get install clang-19), or set CLANG to its path."
    )


def run(command: Sequence[str | Path], source: str = "", error: type[CompileError] = CompileError) -> str:
    """Gives `source` to a compiler, and returns what it prints."""
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    if process.returncode != 0:
        raise error(process.stderr[:MAX_LOG_CHARACTERS])
    return process.stdout


def cached(key: Sequence[str], suffix: str, make: Callable[[Path], object]) -> Path:
    """The file for `key`. If there is none yet, `make` writes it to the path that it is given."""
    digest = hashlib.sha256(repr([_emulator_digest(), *key]).encode()).hexdigest()
    path = CACHE / f"{digest[:32]}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Another process may want the same file, so it gets its name only when it is whole.
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            draft = Path(folder) / path.name
            make(draft)
            draft.replace(path)
    return path


@functools.cache
def identity(compiler: str) -> str:
    """The compiler's predefined macros, which tell its version and this CPU's instructions."""
    return run([compiler, "-march=native", "-dM", "-E", "-xc++", "-"])


@functools.cache
def _emulator_digest() -> str:
    """Changes with MLX's headers, the emulator's headers, and the Python that holds the flags and rewrites sources."""
    digest = hashlib.sha256(mx.__version__.encode())
    for path in sorted([*NATIVE.rglob("*"), *NATIVE.parent.glob("*.py")]):
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()
