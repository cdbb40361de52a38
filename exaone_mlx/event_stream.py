"""What `LLM.stream` returns."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from .chat.events import Done, Event, Result
from .chat.prompter import Prepared
from .jobs import Delivery, JobGroup
from .startup import LoadedModel


class _Closed(Exception):
    """Wakes whoever waits for an event."""


class Stream:
    """The events of one or more replies, for `for` or `async for`. Closing or dropping it cancels them.

    Not a generator, which Ctrl-C would end for good, and which another thread cannot close.
    """

    def __init__(self, llm: LoadedModel, requests: Sequence[Prepared]) -> None:
        self._group = JobGroup(llm)
        self._cancel = weakref.finalize(self, self._group.cancel)  # first, in case Ctrl-C cuts the submitting short
        self._group.submit(requests)
        self.jobs = self._group.jobs
        self._events: deque[Event] = deque()
        self._unfinished = len(requests)
        self._closed = False

    @classmethod
    def beside_loop(cls, llm: LoadedModel, prepare: Callable[[], Prepared], loop: asyncio.AbstractEventLoop) -> Self:
        """One reply, prepared on another thread: tokenizing and compiling a grammar can take seconds."""
        stream = cls(llm, [])
        stream._unfinished = 1
        loop.run_in_executor(None, _prepare_and_submit, stream._group, prepare)
        return stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while self._must_wait:
            with self._closing_on_error():
                self._take(self._group.inbox.get())
        if self._closed or not self._events:
            raise StopIteration
        return self._events.popleft()

    async def __aiter__(self) -> AsyncIterator[Event]:
        """A generator, so that the reply also stops when a task is cancelled inside the body of its loop."""
        try:
            while True:
                while self._must_wait:
                    with self._closing_on_error():
                        self._take(await self._group.inbox.aget())
                if self._closed or not self._events:
                    return
                yield self._events.popleft()
        finally:
            self.close()

    def cancel(self) -> None:
        """End the replies early, each with a `Done`."""
        self._cancel()

    def close(self) -> None:
        self._closed = True
        self.cancel()
        self._group.inbox.put(_Closed())

    def results(self) -> list[Result]:
        try:
            for _ in self:
                pass
        finally:
            self.close()
        return self._group.results

    async def aresults(self) -> list[Result]:
        async for _ in self:
            pass
        return self._group.results

    @property
    def _must_wait(self) -> bool:
        return self._unfinished > 0 and not self._events and not self._closed

    def _take(self, delivery: Delivery) -> None:
        for event in delivery.job.events(delivery.update):
            self._events.append(event)
            if isinstance(event, Done):
                self._unfinished -= 1

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except _Closed:
            pass
        except Exception:
            self.close()
            raise


def _prepare_and_submit(group: JobGroup, prepare: Callable[[], Prepared]) -> None:
    """It must not refer to the stream, which would then not be cancelled when its user drops it."""
    try:
        group.submit([prepare()])
    except Exception as error:
        group.inbox.put(error)
