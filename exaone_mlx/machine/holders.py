"""Who holds this machine's memory now, so that a load does not take the same memory a second time.

Each of our models claims its memory before it reads a weight, in a file that stays locked while the model is open.
Other programs are judged by what macOS says of them.
"""

import ctypes
import os
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import psutil

from ..support.folders import cache_folder, locked
from ..support.records import live_records, published
from ..support.units import format_bytes
from . import memory
from .plan import MemoryPlan

# macOS compresses and swaps ordinary programs. One that has this share of the memory is taken to hold a model.
LARGE_SHARE = 0.25
# A full context of the 236B model is under this share of its weights. The bound keeps a toy's claim small.
CACHE_PER_WEIGHT = 0.125
UNWIRING_SECONDS = 0.5
RUSAGE_INFO_V0, RUSAGE_WORDS, PHYS_FOOTPRINT = 0, 12, 9  # from macOS's <sys/resource.h>


class Holder(NamedTuple):
    name: str
    nbytes: int


class Room(NamedTuple):
    """What is left of a memory limit, and who has the rest."""

    limit: int
    holders: list[Holder]

    def reason(self) -> str:
        largest_first = sorted(self.holders, key=lambda holder: -holder.nbytes)
        held = [f"{holder.name} holds {format_bytes(holder.nbytes)}" for holder in largest_first[:3]]
        return ", and ".join(held) or "memory is in use on another rank's machine"


class Claim:
    """One model's hold on the machine's memory, from before its load until it is closed."""

    def __init__(self) -> None:
        self._release = ExitStack()

    def take(self, model: str, plan: MemoryPlan, limit: int, is_limit_given: bool) -> Room:
        """Claims the weights, a pass and one full context, or as much as others leave of `limit`."""
        most_cache = int(CACHE_PER_WEIGHT * plan.weights)
        wanted = min(plan.needed(plan.context(limit)), memory.least_needed(plan) + most_cache)
        folder = cache_folder("claims")
        with ExitStack() as turn:
            with suppress(OSError):  # with no folder to write to, other loads still see a large program
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                turn.enter_context(locked(folder))  # of two loads that start together, the second sees the first
            room = _room(folder, limit, is_limit_given)
            with suppress(OSError):
                self._release.enter_context(published(folder, [os.getpid(), model, min(wanted, room.limit)]))
        return room

    def release(self) -> None:
        """Call this after the model has been freed."""
        with self._release:
            memory.unwire(self)


def _room(folder: Path, limit: int, is_limit_given: bool) -> Room:
    if mx.cuda.is_available():  # each GPU has memory of its own
        return Room(limit, [])

    # 1. Our models, and this process's other arrays. They share Metal's wired limit with the new model.
    held: Counter[int] = Counter()  # by process
    models = defaultdict(list)
    for pid, model, nbytes in live_records(folder):
        if psutil.pid_exists(pid):  # several Macs may share a home folder
            held[pid] += nbytes
            models[pid].append(model)
    held[os.getpid()] = max(held[os.getpid()], mx.get_active_memory())
    ceiling = max(limit, memory.most_wired_on_mac(memory.physical_memory()))
    left_by_ours = max(limit, memory.wired_limit() or ceiling) - held.total()

    # 2. Other programs. They are only an estimate, which a user overrules by giving a limit.
    unnamed = 0
    if memory.wired_limit() and not is_limit_given:
        held |= _large_programs()
        unnamed = _wired_beyond(memory.physical_memory() - ceiling + held.total())

    holders = [Holder(_describe(pid, models[pid]), nbytes) for pid, nbytes in held.items() if nbytes >= memory.MIB]
    if unnamed:
        holders.append(Holder("another user's program or macOS (see Wired Memory in Activity Monitor)", unnamed))
    return Room(max(0, min(limit, left_by_ours, ceiling - held.total() - unnamed)), holders)


def _large_programs() -> Counter[int]:
    least = LARGE_SHARE * memory.physical_memory()
    footprints = {pid: _footprint(pid) for pid in psutil.pids() if pid != os.getpid()}
    return Counter({pid: nbytes for pid, nbytes in footprints.items() if nbytes >= least})


def _footprint(pid: int) -> int:
    """Activity Monitor's figure, which has Metal's buffers and no file cache. 0 for another user's process."""
    usage = (ctypes.c_uint64 * RUSAGE_WORDS)()
    _libproc().proc_pid_rusage(pid, RUSAGE_INFO_V0, usage)
    return int(usage[PHYS_FOOTPRINT])


@cache
def _libproc() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libproc.dylib")


def _wired_beyond(explained: int) -> int:
    """The wired bytes beyond `explained`. Waits while they fall, as they may when a model has just closed."""
    wired = _wired_now()
    while wired > explained:
        time.sleep(UNWIRING_SECONDS)
        before, wired = wired, _wired_now()
        if wired > before - memory.WIRING_SLACK:
            break
    return max(0, wired - explained)


def _wired_now() -> int:
    return int(psutil.virtual_memory().wired)


def _describe(pid: int, models: list[str]) -> str:
    loaded = f" with {', '.join(dict.fromkeys(models))}" if models else ""
    if pid == os.getpid():
        return f"this process{loaded}"
    try:
        # Up to the first option, since a later word may be an API key.
        words = takewhile(lambda word: word == "-m" or not word.startswith("-"), psutil.Process(pid).cmdline()[:3])
    except psutil.Error:
        return f"process {pid}{loaded}"
    return f"`{' '.join(Path(word).name for word in words)}` (process {pid}){loaded}"
