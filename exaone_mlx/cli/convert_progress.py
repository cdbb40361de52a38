"""A conversion's progress: a bar in a terminal, and a line for each shard in a log."""

import logging
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..units import format_duration
from .display import note

UNTYPICAL_SHARDS = 2  # the embedding and the dense layer, which say little about the layers of experts
SHARDS_REMEMBERED = 5


class TimeLeft:
    """From the latest shards that this run made. Their median is not misled by an outage."""

    def __init__(self) -> None:
        self._durations: deque[float] = deque(maxlen=SHARDS_REMEMBERED)
        self._done: int | None = None
        self._since = 0.0

    def update(self, done: int, total: int, now: float) -> float | None:
        """In seconds, or None while it is unknown. `done` stands still while finished shards are gone through again."""
        if self._done == done - 1 and done > UNTYPICAL_SHARDS:
            self._durations.append(now - self._since)
        self._done, self._since = done, now
        return statistics.median(self._durations) * (total - done) if self._durations else None


@contextmanager
def conversion_progress() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = ("Converting", BarColumn(), TimeElapsedColumn(), "{task.description}")
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal)
    task = bar.add_task("", total=None)
    time_left = TimeLeft()
    shown = 0

    def progress(done: int, total: int) -> None:
        nonlocal shown
        status = f"{done}/{total} shards"
        if seconds := time_left.update(done, total, time.monotonic()):
            status += f", about {format_duration(seconds)} left"
        bar.update(task, completed=done, total=total, description=status)
        if not console.is_terminal and done != shown:
            note(status)
        shown = done
        if done == total:
            bar.stop()  # an upload shows bars of its own

    stderr = sys.stderr
    handlers = [handler for handler in logging.root.handlers if getattr(handler, "stream", None) is stderr]
    with bar:
        # The bar has replaced sys.stderr with a stream that prints above it.
        _redirect(handlers, sys.stderr)
        try:
            yield progress
        finally:
            _redirect(handlers, stderr)


def _redirect(handlers: list[logging.Handler], stream: object) -> None:
    for handler in handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(stream)
