"""How much memory a machine gives the model, and what must fit in it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from .config import Config
from .errors import CapacityError
from .model.cache import CacheLayout
from .units import GIB, format_bytes

MIN_CONTEXT = 1024
COMMAND_BUFFERS = {"MLX_MAX_OPS_PER_BUFFER": "1000", "MLX_MAX_MB_PER_BUFFER": "400"}
COMMAND_BUFFER_BYTES = 10 * GIB


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def device_memory() -> int:
    """On a Mac, what Metal may wire: beyond it the machine swaps."""
    info = mx.device_info() if mx.default_device() == mx.gpu else {}
    return int(info.get("max_recommended_working_set_size") or info.get("total_memory") or physical_memory() * 0.9)


def claim(working: int) -> None:
    # MLX keeps freed buffers for reuse, but as a context grows their sizes never come up again.
    mx.set_cache_limit(max(working, GIB // 8))
    if mx.metal.is_available():  # or macOS pages the weights out between tokens
        mx.set_wired_limit(device_memory())


@contextmanager
def few_freed_buffers() -> Iterator[None]:
    """By default MLX keeps freed buffers until the machine's memory is nearly full."""
    before = mx.set_cache_limit(2 * GIB)
    try:
        yield
    finally:
        mx.set_cache_limit(before)


def widen_command_buffers(weights: int) -> int:
    """At Metal's default limits every expert gather ends a command buffer.

    Wider ones hold more memory during prefill, so they are used only where there is plenty; this
    returns how much to set aside. It must come before the first use of the GPU.
    """
    spare = default_wired_on_mac(physical_memory()) - weights
    if sys.platform != "darwin" or spare < 2 * COMMAND_BUFFER_BYTES or COMMAND_BUFFERS.keys() & os.environ.keys():
        return 0
    os.environ.update(COMMAND_BUFFERS)
    return min(COMMAND_BUFFER_BYTES, weights)


def usable_on_mac(installed: int) -> int:
    """The most that can be wired while macOS keeps what it needs."""
    return installed - max(min(8 * GIB, installed // 4), installed // 16)


def default_wired_on_mac(installed: int) -> int:
    return installed * 3 // 4 if installed > 36 * GIB else installed * 2 // 3


def wired_limit_command(size: int) -> str:
    return f"sudo sysctl iogpu.wired_limit_mb={size // 2**20}"


def working_bytes(config: Config, itemsize: int, rows: int = 2048) -> int:
    """Room for one prefill pass: the activations of the layers in flight, and the chunk's keys in every window."""
    experts = config.experts_per_token * (3 * config.hidden_size + 3 * config.expert_width)
    keys = 2 * config.kv_heads * config.head_dim * len(config.layers)
    return rows * itemsize * (4 * experts + keys)


def room_for_caches(limit: int, weights: int, layout: CacheLayout, rows: int) -> int:
    """What is left of `limit` for keys and values. Raises if not even a short conversation fits."""
    working = working_bytes(layout.config, layout.itemsize, rows)
    needed = weights + working + layout.bytes_for(MIN_CONTEXT)
    if needed <= limit:
        return limit - weights - working
    installed = physical_memory()
    if sys.platform == "darwin" and device_memory() <= limit and needed <= usable_on_mac(installed):
        remedy = f"Raise the limit with `{wired_limit_command(usable_on_mac(installed))}`"
    else:
        remedy = f"Make a smaller one with `exaone-mlx convert --fit {round(installed / GIB)}GB`"
    raise CapacityError(
        f"the model needs {format_bytes(needed)} ({format_bytes(weights)} of weights), "
        f"but the memory limit is {format_bytes(limit)}. {remedy}."
    )
