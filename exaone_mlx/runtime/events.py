"""Submitted requests, and how their updates get from the engine's thread to a caller's thread or event loop."""

import asyncio
import copy
import queue
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from ..chat.events import Done, Event, Result
from ..chat.parser import Reply
from ..chat.prompter import Prepared
from ..engine.request import Update
from ..engine.scoring import share_prefixes
from .loaded import LoadedModel
from .worker import NextTurn


class Job:
    """A submitted request. The engine's thread only hands over updates; whoever takes them does the parsing."""

    def __init__(
        self, llm: LoadedModel, prepared: Prepared, deliver: Callable[["Job", Update | Exception], None]
    ) -> None:
        self._llm, self._next_turn, self._prompt = llm, prepared.next_turn, prepared.request.prompt
        self.reply = Reply(prepared.parser(), len(prepared.request.prompt))
        self.reply.result.read_answer = prepared.read_answer
        self._traffic_at_start = self._traffic_at_last_update = copy.copy(llm.expert_traffic)

        def listen(update: Update | Exception) -> None:
            # Copied on the engine's thread, since the caller may take this update after other replies have run.
            self._traffic_at_last_update = copy.copy(llm.expert_traffic)
            deliver(self, update)

        self.id = llm.worker.submit(prepared.request, listen)

    def events(self, update: Update | Exception) -> list[Event]:
        if self.reply.done:
            return []
        if isinstance(update, Exception):
            raise update
        events = self.reply.feed(update)
        if self.reply.done:
            if self._traffic_at_start and self._traffic_at_last_update:
                traffic, stats = self._traffic_at_last_update.since(self._traffic_at_start), self.reply.result.stats
                stats.expert_hit_rate, stats.expert_bytes_read = traffic.hit_rate, traffic.bytes_read
            if not update.finish_reason:
                self._llm.worker.cancel(self.id)
            # With streamed experts, each small chunk of a prefetch reads about as many experts as a whole prompt.
            if self._next_turn and self._llm.settings.read_ahead and not self._llm.expert_traffic:
                self._llm.worker.prefetch(NextTurn(self._prompt, partial(self._next_turn, self.reply.result)))
        return events

    def cancel(self) -> None:
        if not self.reply.done:
            self._llm.worker.cancel(self.id)


class Delivery(NamedTuple):
    choice: int  # the job's place in its group
    job: Job
    update: Update | Exception


class Inbox:
    """A queue that any thread fills, and that one thread or one task waits on. An exception in it is raised."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[Delivery | Exception] = queue.SimpleQueue()
        self._wake: Callable[[], object] | None = None  # while a task waits

    def put(self, item: Delivery | Exception) -> None:
        self._items.put(item)
        if wake := self._wake:
            with suppress(RuntimeError):  # the task's loop has closed
                wake()

    def get(self) -> Delivery:
        item = self._items.get()
        if isinstance(item, Exception):
            raise item
        return item

    async def aget(self) -> Delivery:
        await asyncio.sleep(0)  # with a backlog, other tasks would otherwise never get a turn
        arrived = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        try:
            while self._items.empty():
                await arrived.wait()
                arrived.clear()
        finally:
            self._wake = None
        return self.get()


class JobGroup:
    """Requests that the engine treats as one client's, and whose updates come to one inbox."""

    def __init__(self, llm: LoadedModel) -> None:
        self._llm = llm
        self.jobs: list[Job] = []
        self.inbox = Inbox()
        self._cancelled = self._must_answer = False

    def submit(self, requests: Sequence[Prepared]) -> None:
        arranged = share_prefixes([prepared.request for prepared in requests])
        with self._llm.worker.together():
            for choice, (prepared, request) in enumerate(zip(requests, arranged, strict=True)):
                if fork := request.fork:
                    request = replace(request, fork=fork._replace(leader=self.jobs[fork.leader].id))
                prepared = replace(prepared, request=request)
                self.jobs.append(Job(self._llm, prepared, partial(_deliver, self.inbox, choice)))
            # Another thread may have asked for either while the requests were being prepared.
            if self._must_answer:
                self.answer_now()
            if self._cancelled:
                self.cancel()

    def answer_now(self) -> None:
        self._must_answer = True
        for job in self.jobs:
            self._llm.worker.answer_now(job.id)

    def cancel(self) -> None:
        self._cancelled = True
        for job in self.jobs:
            job.cancel()

    @property
    def results(self) -> list[Result]:
        """Each job's result, as far as its updates have been taken."""
        return [job.reply.result for job in self.jobs]


def _deliver(inbox: Inbox, choice: int, job: Job, update: Update | Exception) -> None:
    inbox.put(Delivery(choice, job, update))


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

    def answer_now(self) -> None:
        """Close the reasoning for the model, so that it answers. Does nothing to a reply that is past its reasoning."""
        self._group.answer_now()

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
    """Not a method: a reference to the `Stream` would keep its reply going after the caller had dropped it."""
    try:
        group.submit([prepare()])
    except Exception as error:
        group.inbox.put(error)
