"""Does the folder's reading and writing on a thread of its own, in the order asked, so that no reply waits for it."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ...memory_plan import MemoryPlan
from ...model.cache import Arrays, Cache
from ...streams import Streams
from .tree import DiskTree

log = logging.getLogger(__name__)


class Write(NamedTuple):
    done: Future[None]
    nbytes: int


class DiskTier:
    def __init__(self, tree: DiskTree, plan: MemoryPlan) -> None:
        self._tree, self._plan = tree, plan
        self._writes: deque[Write] = deque()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        # Not an executor: Python shuts those down before it closes a model at exit, and the last writes would be lost.
        self._thread = threading.Thread(target=self._run, name="exaone-mlx-disk", daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return any(not write.done.done() for write in self._writes)

    def find(self, tokens: list[int]) -> Future[int]:
        """The position from which the folder could resume `tokens`."""
        return self._submit(lambda: self._tree.longest(tokens).end)

    def restore(self, tokens: list[int], cache: Cache) -> Future[None]:
        """Until this is done, the cache belongs to the disk's thread."""
        return self._submit(self._tree.restore, tokens, cache)

    def save(self, tokens: list[int], cache: Cache, start: int, windows: list[Arrays]) -> None:
        """Keep the state at the last token, given that the folder has the entries before `start`."""
        end, layout = len(tokens) - 1, self._plan.layout
        if layout.bytes_for(end) > self._tree.capacity:
            return
        longest_piece = 2 * self._plan.snapshot_spacing
        while end - start > longest_piece:
            self._write(tokens[: start + longest_piece + 1], cache, start, None)
            start += longest_piece
        self._write(tokens, cache, start, [array for layer in windows for array in layer])

    def close(self) -> None:
        """Finishes what has been asked."""
        self._tasks.put(None)
        self._thread.join()

    def _submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        done: Future[Any] = Future()
        self._tasks.put((partial(task, *arguments), done))
        return done

    def _run(self) -> None:
        streams = Streams()
        streams.take()
        while self._do_next_task():
            pass
        streams.give_back()

    def _do_next_task(self) -> bool:
        """A method of its own, so that a task's arrays are freed before the next is waited for."""
        item = self._tasks.get()
        if item is None:
            return False
        task, done = item
        try:
            done.set_result(task())
        except Exception as error:
            done.set_exception(error)
        return True

    def _write(self, tokens: list[int], cache: Cache, start: int, windows: Arrays | None) -> None:
        end = len(tokens) - 1
        nbytes = self._plan.layout.bytes_for(end - start)
        # What waits to be written takes memory, so a disk that falls too far behind does hold up the engine.
        while self._writes and nbytes + sum(write.nbytes for write in self._writes) > self._plan.disk_backlog:
            wait([self._writes.popleft().done])
        # Copies: while a view of a buffer is held, MLX cannot write to that buffer in place.
        entries = [mx.contiguous(array) for layer in cache.global_layers for array in layer.between(start, end)]
        mx.eval(entries, windows)
        done = self._submit(self._tree.save, tokens, start, entries, windows)
        done.add_done_callback(_report_failure)
        self._writes.append(Write(done, nbytes))


def _report_failure(done: Future[None]) -> None:
    if error := done.exception():
        log.warning("Cannot write to the prompt cache: %s", error)
