"""What this machine gives a model: its memory, and the wiring of that memory."""

import logging
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx

from ..errors import CapacityError
from ..support.units import GIB, format_bytes
from .plan import MemoryPlan

log = logging.getLogger(__name__)
MIB = 2**20
MIN_CONTEXT = 1024
HOST_SHARE = 0.9  # of the memory of a machine without a GPU
WIRED_SHARE = 0.95  # above this share of the wired limit, each allocation empties MLX's pool of freed buffers
WIRING_SLACK = 64 * MIB  # Metal rounds small buffers up, so it counts a little more than MLX does
FIRST_MACOS_THAT_WIRES = 15
# The share of memory that macOS 26 lets Metal wire, from this many GB up. Earlier releases stop at three quarters.
DEFAULT_WIRED_SHARES = {0: 2 / 3, 48: 0.75, 64: 0.81, 128: 0.84, 256: 0.87, 512: 0.906}
MIN_FREED_BYTES = 128 * MIB  # of freed buffers that MLX may keep for reuse while a model runs
FEW_FREED_BYTES = 2 * GIB  # of freed buffers that MLX may keep during a conversion

_wired_owners: set[object] = set()  # the process has one wired limit, for all its open models


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_resident_memory() -> int:
    """The most memory that this process has held, MLX's and all the rest."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure starts from the parent process's.
    _, _, after = Path("/proc/self/status").read_text().partition("VmHWM:")
    return 1024 * int(after.split()[0])


def wired_limit() -> int | None:
    """What Metal may wire now: beyond it the Mac swaps. None on other devices."""
    limit: int | None = mx.device_info().get("max_recommended_working_set_size")
    return limit


def device_memory() -> int:
    """The most that a model, its caches and a pass should use here."""
    if wired := wired_limit():
        return usable(wired)
    return int(mx.device_info().get("total_memory") or physical_memory() * HOST_SHARE)


def usable(wired: int) -> int:
    return int(wired * WIRED_SHARE)


def default_wired_on_mac(installed: int) -> int:
    """For planning another Mac. `wired_limit` has this one's."""
    return int(installed * max(share for gb, share in DEFAULT_WIRED_SHARES.items() if gb * GIB <= installed))


def most_wired_on_mac(installed: int) -> int:
    """The highest wired limit that leaves macOS what it needs."""
    for_macos = max(min(8 * GIB, installed // 4), installed // 16)
    return installed - for_macos


def usable_on_mac(installed: int) -> int:
    """The most that a model may use, once the wired limit has been raised."""
    return usable(most_wired_on_mac(installed))


def wired_limit_settings(installed: int) -> str:
    """The kernel has two limits of its own on wired memory. Left under the GPU's, they can freeze the Mac."""
    limit = most_wired_on_mac(installed)
    return f"iogpu.wired_limit_mb={limit // MIB} vm.global_user_wire_limit={limit} vm.user_wire_limit={limit}"


def wired_limit_command(installed: int) -> str:
    return f"sudo sysctl {wired_limit_settings(installed)}"


def command_to_raise_limit() -> str | None:
    """The `sysctl` for this Mac. None if its limit is that high already, and on other machines."""
    wired, installed = wired_limit(), physical_memory()
    if wired and wired // MIB < most_wired_on_mac(installed) // MIB:
        return wired_limit_command(installed)
    return None


def too_old_to_wire() -> bool:
    major = platform.mac_ver()[0].partition(".")[0]  # empty on other systems
    return bool(major) and int(major) < FIRST_MACOS_THAT_WIRES


def wire_loaded_model(owner: object) -> None:
    """Keep what is allocated now in memory, or macOS pages the weights out between tokens.

    The limit leaves no room for later buffers, because wiring and unwiring every temporary has been
    linked to kernel panics under concurrent requests.
    """
    if too_old_to_wire():
        log.warning(
            "macOS %s cannot keep the weights wired in memory, which makes a large model far slower. "
            "Update to macOS %d or later.",
            platform.mac_ver()[0],
            FIRST_MACOS_THAT_WIRES,
        )
    elif wired_limit():
        mx.synchronize()
        _wired_owners.add(owner)
        _fit_wired_limit()


def rewire() -> None:
    """As `wire_loaded_model`, after some of a model's arrays have been replaced by others."""
    mx.synchronize()
    mx.clear_cache()
    if _wired_owners:
        _fit_wired_limit()


def unwire(owner: object) -> None:
    """Once a model is freed, its part of the limit would have every temporary wired."""
    if owner in _wired_owners:
        _wired_owners.remove(owner)
        _fit_wired_limit()


def _fit_wired_limit() -> None:
    mx.clear_cache()  # or freed buffers would be wired in the place of weights
    wanted = mx.get_active_memory() + WIRING_SLACK if _wired_owners else 0
    mx.set_wired_limit(min(wanted, wired_limit() or 0))


def limit_freed_buffers(working: int) -> None:
    """MLX keeps freed buffers for reuse, but as a context grows their sizes never come up again."""
    mx.set_cache_limit(max(working, MIN_FREED_BYTES))


@contextmanager
def few_freed_buffers() -> Iterator[None]:
    """By default MLX keeps freed buffers until the machine's memory is nearly full."""
    before = mx.set_cache_limit(FEW_FREED_BYTES)
    try:
        yield
    finally:
        mx.set_cache_limit(before)


def load_limit(plan: MemoryPlan) -> int:
    """The limit that `load` uses for a model, unless it is given one."""
    wired, limit = wired_limit(), device_memory()
    if not wired:
        return limit
    needed = plan.needed(MIN_CONTEXT)
    if limit < needed <= wired:
        # Slow is better than refused, and earlier releases planned conversions up to the wired limit.
        log.warning(
            "The model needs %s of the %s that Metal may wire, and MLX is slower above %.0f%% of that. %s.",
            format_bytes(needed),
            format_bytes(wired),
            100 * WIRED_SHARE,
            _remedy(needed),
        )
        return wired
    return limit


def least_needed(plan: MemoryPlan) -> int:
    """The memory that the model needs for a short conversation."""
    return plan.needed(min(MIN_CONTEXT, plan.layout.config.context_length))


def fits(plan: MemoryPlan, limit: int) -> bool:
    return least_needed(plan) <= limit


def require_room(plan: MemoryPlan, limit: int, given: bool = False, hint: str = "") -> None:
    """`given` says that the user set the limit. `hint` is a last sentence for the error."""
    if fits(plan, limit):
        return
    needed = least_needed(plan)
    remedy = "Raise --memory-limit" if given else _remedy(needed)
    if plan.weights < limit:
        remedy += ", or leave more room with a smaller --prefill-step-size"
        if plan.uses_disk:
            remedy += " or no --prompt-cache-dir"
    message = (
        f"the model needs {format_bytes(needed)} ({format_bytes(plan.weights)} of weights), "
        f"but the memory limit is {format_bytes(limit)}. {remedy}."
    )
    raise CapacityError(f"{message} {hint}." if hint else message)


def _remedy(needed: int) -> str:
    installed, command = physical_memory(), command_to_raise_limit()
    if command and device_memory() < needed <= most_wired_on_mac(installed):
        return f"Raise the limit with `{command}`"
    return f"Make a smaller one with `exaone-mlx convert --fit {round(installed / GIB)}GB`"
