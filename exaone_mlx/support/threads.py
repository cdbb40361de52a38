"""Our own threads: a pool of them, their MLX streams, and passing Ctrl-C on to one."""

import ctypes
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

T = TypeVar("T")

# Every CPU stream has a thread that MLX never ends. So a closed model's streams go to the next one.
_unused: "queue.SimpleQueue[mx.Stream]" = queue.SimpleQueue()


class Workers:
    """Runs tasks in the order given, `count` at a time, in threads that do not outlive the program."""

    def __init__(self, count: int) -> None:
        self._vacancies = count
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, task: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((future, partial(task, *arguments)))
            if self._vacancies:
                self._vacancies -= 1
                threading.Thread(target=self._work, daemon=True).start()
        return future

    def drop_waiting(self) -> None:
        with self._lock:
            self._waiting.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._vacancies += 1
                    return
                future, task = self._waiting.popleft()
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)


class Streams:
    def take(self) -> None:
        """Give the calling thread a default CPU stream. Its GPU stream is its own, and costs no thread."""
        try:
            self._cpu = _unused.get_nowait()
        except queue.Empty:
            self._cpu = mx.new_thread_unsafe_stream(mx.cpu)
        mx.set_default_stream(self._cpu)

    def give_back(self) -> None:
        """From the same thread, as the last thing that it does."""
        mx.synchronize()
        mx.synchronize(self._cpu)
        mx.clear_streams()
        _unused.put(self._cpu)


class Interruptible:
    """A `with` block in one thread, which another thread can end with a KeyboardInterrupt."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: int | None = None  # while it is inside the block
        self._interrupted = False

    def __enter__(self) -> None:
        with self._lock:
            if self._interrupted:
                raise KeyboardInterrupt
            self._thread = threading.get_ident()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._thread = None

    def interrupt(self) -> None:
        """As with Ctrl-C, a call into MLX finishes first. It has no effect once the block has ended."""
        with self._lock:
            self._interrupted = True
            if self._thread is not None:
                thread = ctypes.c_ulong(self._thread)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))
