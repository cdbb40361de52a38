"""Passes Ctrl-C on to another thread. Python raises it only in the main one."""

import ctypes
import threading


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
