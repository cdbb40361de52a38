"""Counts the bytes that kernels load."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

# Not thread-local: the engine launches its kernels from a thread of its own.
_lock = threading.Lock()
_tallies: dict[object, dict[str, int]] = {}


@contextlib.contextmanager
def counting_reads() -> Iterator[dict[str, int]]:
    """Yields the bytes loaded from each buffer, by name, summed over the launches that any thread makes in the block.

    Every load counts, however many threads load the same bytes. Only within one expression may the compiler fold two
    into one, as in `x[i] + x[i]`. A name that no launch had is missing, not zero, so that a misspelt one cannot pass
    for a frugal kernel.
    """
    key = object()
    tally: dict[str, int] = {}
    with _lock:
        _tallies[key] = tally
    try:
        yield tally
    finally:
        with _lock:
            del _tallies[key]


def is_counting() -> bool:
    return bool(_tallies)


def add(bytes_read: Mapping[str, int]) -> None:
    with _lock:
        for tally in _tallies.values():
            for name, count in bytes_read.items():
                tally[name] = tally.get(name, 0) + count
