"""Threads for downloads. ThreadPoolExecutor's would hold up Ctrl-C until a dead connection timed out."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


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
