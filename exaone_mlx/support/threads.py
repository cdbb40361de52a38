"""Our own threads: a pool of them, their MLX streams, and passing Ctrl-C on to one."""

import ctypes
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import mlx.core as mx

Tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]  # None ends the thread that takes it
Around = Callable[[], AbstractContextManager[None]]

# Every CPU stream has a thread that MLX never ends. So a closed model's streams go to the next model.
_unused_streams: queue.SimpleQueue[mx.Stream] = queue.SimpleQueue()


class DaemonPool(Executor):
    """Daemon threads that start tasks in order, until the pool is closed or is no longer referred to.

    Python shuts a ThreadPoolExecutor down when the main thread ends. But other threads may still be generating then,
    and a model that is closed at exit still has its prompt cache to write.
    """

    def __init__(self, count: int, name: str, around: Around = nullcontext) -> None:
        """Each thread spends its life inside `around()`."""
        self._tasks = Tasks()
        self._threads = [
            threading.Thread(target=_work, args=(self._tasks, around), name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            weakref.finalize(self, self._tasks.put, None).atexit = False
            thread.start()

    def submit(self, task: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((future, partial(task, *arguments, **keywords)))
        return future

    def close(self) -> None:
        """Waits for every task that has been submitted."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()


def _work(tasks: Tasks, around: Around) -> None:
    with around():
        while item := tasks.get():
            future, task = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except Exception as error:
                    future.set_exception(error)
            del item, future, task  # an idle thread must not keep a task's arrays alive


@contextmanager
def own_mlx_streams() -> Iterator[None]:
    """Lends the calling thread a default CPU stream. The thread's GPU stream is its own, and costs no thread."""
    try:
        cpu = _unused_streams.get_nowait()
    except queue.Empty:
        cpu = mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(cpu)
    try:
        yield
    finally:
        mx.synchronize()
        mx.synchronize(cpu)
        mx.clear_streams()
        _unused_streams.put(cpu)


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
