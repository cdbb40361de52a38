"""Keeps the server's model in memory while it is used: unloads it when idle or asked, and loads it again on demand."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from enum import StrEnum

from ..errors import ExaoneError
from ..llm import LLM
from ..support.folders import files_digest
from ..support.units import format_duration
from .access import SHUTTING_DOWN, Refusal
from .monitoring import Health, logging_load

log = logging.getLogger(__name__)


class State(StrEnum):
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADING = "unloading"
    UNLOADED = "unloaded"


def _pending() -> Future[None]:
    """Many requests wait for one future, so a request that gives up must not be able to cancel it."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


class Keeper:
    """`load` and `run` belong on the main thread, where Ctrl-C can end a download or a load. Any thread calls the rest.

    Only the engine is unloaded. The tokenizer stays, so that requests are checked and counted with no load.
    """

    def __init__(self, llm: LLM, idle_seconds: float | None = None) -> None:
        self.llm, self.idle_seconds = llm, idle_seconds
        self._own_idle_seconds = idle_seconds  # a request may ask for another time
        self.state = State.LOADING
        self.opened = _pending()  # done once the tokenizer has been read
        self.context_length: int | None = None  # of the last load
        self._loaded = _pending()  # the load that is in memory or under way, or else the next load
        self._unloaded: Future[None] | None = None  # while an unload has been asked for
        self._users = 0
        self._last_used = 0.0
        self._changed = threading.Condition()  # guards the state, the futures and the users
        self._files: str | None = None  # their digest when they were last read
        self._health: Health | None = None  # while loaded
        self._failure: str | None = None  # of the last load
        if llm.is_running:
            self.opened.set_result(None)
            self._mark_loaded()

    # For requests.

    @contextmanager
    def in_use(self, keep_seconds: float | None = None) -> Iterator[Future[None]]:
        """Gives the load to wait for. Once that has succeeded, the model stays loaded until this block ends.

        `keep_seconds` replaces the idle time until the model is next unloaded.
        """
        with self._changed:
            if keep_seconds is not None and (self.state is not State.LOADED or self._can_unload):
                self.idle_seconds = None if math.isinf(keep_seconds) else keep_seconds
            self._users += 1
            if self.state is State.UNLOADED:
                self.state = State.LOADING
            loaded = self._loaded
            self._changed.notify()
        try:
            yield loaded
        finally:
            with self._changed:
                self._users -= 1
                self._last_used = time.monotonic()
                self._changed.notify()

    def ask_to_unload(self) -> Future[None]:
        """The model is unloaded as soon as no request uses it."""
        with self._changed:
            if self.state is State.LOADED and not self._can_unload:
                raise Refusal(409, "a model that runs on several Macs cannot be unloaded; stop the server instead")
            unloaded = self._unloaded = self._unloaded or _pending()
            if self.state is State.UNLOADED:
                self._answer_unload()
            elif self._users:
                log.info("%s will be unloaded once no reply is running.", self.llm.name)
            self._changed.notify()
            return unloaded

    def problem(self) -> str | None:
        """Why a request would fail now. May wait for a disk."""
        health = self._health
        return health.problem() if health else self._failure

    def files(self) -> str | None:
        """The digest of the files that would answer a request now."""
        return self._files if self.state is State.LOADED else self._files_on_disk()

    def seconds_left(self) -> float:
        """Until the model is unloaded for being idle, if no other request comes."""
        with self._changed:
            if self.idle_seconds is None:
                return math.inf
            return self.idle_seconds - (0 if self._users else time.monotonic() - self._last_used)

    def running_sequences(self) -> int:
        with self._changed:
            return self.llm.running_sequences if self.state is State.LOADED else 0

    # On the main thread.

    def load(self) -> None:
        """A failure goes to the requests that wait, and is raised."""
        try:
            self._open()
            with logging_load(self.llm):
                self.llm.start()
        except Exception as error:
            self._files = None
            self._failure = f"the model could not be loaded: {error}"
            self._mark_failed(Refusal(503, self._failure))
            raise
        self._mark_loaded()

    def run(self) -> None:
        """Call this after the first load. Only a signal ends it."""
        while True:
            self._wait_until_unwanted()
            self._unload()
            while self.state is not State.LOADED:
                with self._changed:
                    self._changed.wait_for(lambda: self.state is State.LOADING)
                self._load_again()

    def stop(self) -> None:
        """Fails every request that waits for a load or an unload."""
        with self._changed:
            for future in (self.opened, self._loaded, self._unloaded):
                if future and not future.done():
                    future.set_exception(Refusal(503, SHUTTING_DOWN))

    def _open(self) -> None:
        """Files are read again only if they have changed, so a Hub model keeps its commit and needs no network."""
        files = self._files_on_disk()
        if files != self._files:
            self.llm.open()
            self._files = files
        if not self.opened.done():
            self.opened.set_result(None)

    def _files_on_disk(self) -> str:
        settings = self.llm.settings
        return files_digest(self.llm.source, settings.adapter_path, settings.drafter)

    def _load_again(self) -> None:
        log.info("Loading %s again.", self.llm.name)
        started = time.monotonic()
        try:
            self.load()
        except Exception as error:
            is_a_fault_in_the_code = not isinstance(error, ExaoneError | OSError)
            log.error("%s. The next request will try again.", self._failure, exc_info=is_a_fault_in_the_code)
        else:
            took = format_duration(time.monotonic() - started)
            log.info("Loaded in %s. The context holds %d tokens.", took, self.context_length)

    def _mark_loaded(self) -> None:
        with self._changed:
            self._health, self._failure = Health(self.llm), None
            self.context_length = self.llm.context_length
            self._last_used = time.monotonic()
            self.state = State.LOADED
            self._loaded.set_result(None)
            if not self._can_unload:
                self.idle_seconds = None
                self._answer_unload()  # one that came during the load; the status will say "loaded"

    def _mark_failed(self, refusal: Refusal) -> None:
        with self._changed:
            if not self.opened.done():
                self.opened.set_exception(refusal)
            self._loaded.set_exception(refusal)
            self._loaded = _pending()
            self.state = State.UNLOADED
            self._answer_unload()

    @property
    def _can_unload(self) -> bool:
        """The other ranks exit when the model is closed."""
        return self.llm.worker.ranks is None

    def _wait_until_unwanted(self) -> None:
        with self._changed:
            while (seconds := self._seconds_until_unwanted()) > 0:
                self._changed.wait(seconds)
            # A request that comes from now on waits for the next load.
            self.state, self._loaded, self._health = State.UNLOADING, _pending(), None
            self.idle_seconds = self._own_idle_seconds

    def _seconds_until_unwanted(self) -> float:
        if self._users:
            return threading.TIMEOUT_MAX
        if self._unloaded:
            return 0
        return min(self.seconds_left(), threading.TIMEOUT_MAX)

    def _unload(self) -> None:
        self.llm.close()
        log.info("Unloaded %s, %s.", self.llm.name, "as asked" if self._unloaded else "which was idle")
        with self._changed:
            self.state = State.LOADING if self._users else State.UNLOADED
            self._answer_unload()

    def _answer_unload(self) -> None:
        if self._unloaded:
            self._unloaded.set_result(None)
        self._unloaded = None
