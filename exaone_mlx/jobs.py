"""Submitted requests, and the way of their updates from the engine's thread to a caller's thread or event loop."""

import asyncio
import copy
import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .chat.events import Event, Result
from .chat.prompter import Prepared
from .chat.reply import Reply
from .engine.request import Update
from .engine.scoring import share_prefixes
from .startup import LoadedModel
from .worker import NextTurn


class Job:
    """A submitted request. The engine's thread only hands over updates; whoever takes them does the parsing."""

    def __init__(
        self, llm: LoadedModel, prepared: Prepared, deliver: Callable[["Job", Update | Exception], None]
    ) -> None:
        self._llm, self._next_turn, self._prompt = llm, prepared.next_turn, prepared.request.prompt
        self.reply = Reply(prepared.parser(), len(prepared.request.prompt))
        self.reply.result.read_answer = prepared.read_answer
        self._traffic_before = copy.copy(llm.expert_traffic)
        self.id = llm.worker.submit(prepared.request, partial(deliver, self))

    def events(self, update: Update | Exception) -> list[Event]:
        if self.reply.done:
            return []
        if isinstance(update, Exception):
            raise update
        events = self.reply.feed(update)
        if self.reply.done:
            if self._llm.expert_traffic and self._traffic_before:
                traffic, stats = self._llm.expert_traffic.since(self._traffic_before), self.reply.result.stats
                stats.expert_hit_rate, stats.expert_bytes_read = traffic.hit_rate, traffic.bytes_read
            if not update.finish_reason:
                self._llm.worker.cancel(self.id)
            # With streamed experts, each small chunk of it would read about as much as the next prompt does in all.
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
        self._cancelled = False

    def submit(self, requests: Sequence[Prepared]) -> None:
        arranged = share_prefixes([prepared.request for prepared in requests])
        with self._llm.worker.together():
            for choice, (prepared, request) in enumerate(zip(requests, arranged, strict=True)):
                if fork := request.fork:
                    request = replace(request, fork=fork._replace(leader=self.jobs[fork.leader].id))
                prepared = replace(prepared, request=request)
                self.jobs.append(Job(self._llm, prepared, partial(_deliver, self.inbox, choice)))
            if self._cancelled:  # by another thread, while the requests were being prepared
                self.cancel()

    def cancel(self) -> None:
        self._cancelled = True
        for job in self.jobs:
            job.cancel()

    @property
    def results(self) -> list[Result]:
        """As far as their updates have been taken."""
        return [job.reply.result for job in self.jobs]


def _deliver(inbox: Inbox, choice: int, job: Job, update: Update | Exception) -> None:
    inbox.put(Delivery(choice, job, update))
