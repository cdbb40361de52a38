"""On Linux, MLX runs g++ for each new kernel of `mx.compile`, and keeps the result in the temporary folder."""

import os
import subprocess
from pathlib import Path

import mlx.core as mx

PREAMBLE = "mlx/backend/cpu/compiled_preamble.h"
FLAGS = ["-std=c++17", "-O3", "-fPIC"]  # MLX's; with any others, g++ would ignore the precompiled header


def keep_kernels_in(folder):
    """For this process and its children. MLX takes no lock, so each worker needs its own folder."""
    os.environ["TMPDIR"] = str(folder)
    _precompile_preamble(folder / "mlx" / mx.__version__ / "cpu")


def _precompile_preamble(sources):
    """Most of a kernel's time goes to parsing this header. g++ first looks for it, precompiled, beside the source."""
    precompiled = sources / f"{PREAMBLE}.gch"
    if precompiled.exists():
        return
    precompiled.parent.mkdir(parents=True, exist_ok=True)
    headers, unfinished = Path(mx.__file__).with_name("include"), precompiled.with_suffix(".unfinished")
    subprocess.run(["g++", *FLAGS, "-w", "-I", headers, headers / PREAMBLE, "-o", unfinished], check=True)
    unfinished.rename(precompiled)
