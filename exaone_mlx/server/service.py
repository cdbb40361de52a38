"""Runs an exchange on the engine, and carries its events to the client."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace

import mlx.core as mx
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..chat.events import Result
from ..chat.options import with_defaults
from ..chat.prompter import Prepared
from ..config import Json
from ..engine.request import Update
from ..llm import LLM, Job
from .access import MAX_QUEUE, Refusal, check_body_size, parse_body
from .metrics import Metrics
from .protocol import Exchange, sse, status_of

log = logging.getLogger(__name__)
KEEP_ALIVE_SECONDS = 5
LARGE_BODY_BYTES = 2**20
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
Inbox = asyncio.Queue[tuple[Job | None, Update | Exception]]


def json_response(content: Json, status: int = 200) -> Response:
    # ASCII, so that an error that quotes a lone surrogate can still be sent.
    return Response(json.dumps(content), status, media_type="application/json")


class Service:
    def __init__(self, llm: LLM, defaults: Json) -> None:
        self.llm, self.defaults, self.metrics = llm, defaults, Metrics()
        self.inboxes: dict[Inbox, int] = {}  # with the number of replies that each waits for
        # Large bodies take turns, so that together they use up neither the memory nor the threads that small ones need.
        self._large_bodies = asyncio.Lock()
        self.metrics.active.set_function(lambda: sum(self.inboxes.values()))
        self.metrics.sequences.set_function(lambda: llm.running_sequences)
        self.metrics.memory.set_function(mx.get_active_memory)

    async def process(self, request: Request, respond: Callable[[Json], Response]) -> Response:
        """Read the body, then parse it and call `respond` on another thread, since both can take seconds."""
        self.check_queue(1)
        chunks, size = [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            check_body_size(size)
        async with self._large_bodies if size > LARGE_BODY_BYTES else nullcontext():
            return await run_in_threadpool(lambda: respond(parse_body(b"".join(chunks))))

    def options_of(self, exchange: Exchange) -> Json:
        return with_defaults(exchange.options, self.defaults)

    def prepare(self, exchange: Exchange) -> list[Prepared]:
        """One for each choice of each prompt."""
        choices = []
        for prompt in exchange.prompts:
            first = self.llm.prepare(prompt, **self.options_of(exchange))
            for i in range(exchange.copies):
                choices.append(replace(first, request=replace(first.request, seed=first.request.seed + i)))
        return choices

    def check_queue(self, more: int) -> None:
        if sum(self.inboxes.values()) + more > MAX_QUEUE:
            raise Refusal(429, f"the queue is full: it holds {MAX_QUEUE} replies")

    def stop(self) -> None:
        for inbox in self.inboxes:
            inbox.put_nowait((None, Refusal(503, "the server is shutting down")))


class LiveResponse(Response):
    """A response that generates while it is sent, and cancels when its client leaves."""

    def __init__(self, service: Service, exchange: Exchange, prepared: list[Prepared]) -> None:
        super().__init__()
        self.service, self.exchange, self.prepared = service, exchange, prepared
        self.inbox: Inbox = asyncio.Queue()
        self.jobs: dict[Job, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.service.check_queue(len(self.prepared))
        self.service.inboxes[self.inbox] = len(self.prepared)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            async with aclosing(self._chunks()) as chunks:
                if self.exchange.stream:
                    await self._stream(chunks, send)
                else:
                    async for _ in chunks:
                        pass
                    await json_response(self.exchange.whole(self._results()))(scope, receive, send)
        finally:
            watcher.cancel()
            del self.service.inboxes[self.inbox]
            for job in self.jobs:
                job.cancel()
                self.service.metrics.record(job.reply.result.stats)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.inbox.put_nowait((None, ClientDisconnect()))

    async def _stream(self, chunks: AsyncGenerator[list[Json] | None, None], send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        try:
            async for batch in chunks:
                if batch is None or batch:
                    await write(self.exchange.keep_alive if batch is None else "".join(map(sse, batch)))
            await write(self.exchange.closing(self._results()), more=False)
        except ClientDisconnect:
            pass
        except Exception as error:  # the status has been sent, so the error goes in the stream
            if status_of(error) == 500:
                log.exception("a reply failed")
            await write(sse(self.exchange.stream_error(error)), more=False)

    def _results(self) -> list[Result]:
        return [job.reply.result for job in sorted(self.jobs, key=self.jobs.__getitem__)]

    def _start(self, index: int) -> None:
        loop, inbox = asyncio.get_running_loop(), self.inbox

        def deliver(job: Job, update: Update | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, (job, update))

        self.jobs[Job(self.service.llm, self.prepared[index], deliver)] = index

    async def _chunks(self) -> AsyncGenerator[list[Json] | None, None]:
        """None means that nothing has been said for a while."""
        clock = asyncio.get_running_loop().time
        for index in range(0, len(self.prepared), self.exchange.copies):
            self._start(index)
        yield list(self.exchange.opening(len(self.prepared[0].request.prompt)))
        deadline = clock() + KEEP_ALIVE_SECONDS
        while not all(job.reply.done for job in self.jobs):
            try:
                async with asyncio.timeout_at(deadline):
                    job, update = await self.inbox.get()
            except TimeoutError:
                deadline = clock() + KEEP_ALIVE_SECONDS
                yield None
                continue
            if job is None or isinstance(update, Exception):
                raise update  # type: ignore[misc]
            index, result = self.jobs[job], job.reply.result
            if update.tokens and not result.tokens:
                self._start_other_choices(index)
            yield [chunk for event in job.events(update) for chunk in self.exchange.chunks(index, event, result)]

    def _start_other_choices(self, index: int) -> None:
        """They wait for the first token of a prompt's first choice, to find the prompt already read."""
        if index % self.exchange.copies == 0:
            for copy in range(1, self.exchange.copies):
                self._start(index + copy)
