"""Runs an exchange on the engine, and carries its events to the client."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import TypeVar

import mlx.core as mx
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..chat.events import Progress
from ..chat.prompter import Prompter
from ..config import Json
from ..llm import LLM
from ..runtime.events import Delivery, JobGroup
from .access import MAX_QUEUE, SHUTTING_DOWN, Refusal, check_body_size, parse_body
from .keeper import Keeper
from .monitoring import Activity, Metrics
from .protocol import Exchange

KEEP_ALIVE_SECONDS = 5
LARGE_BODY_BYTES = 2**20

T = TypeVar("T")


def json_response(content: Json, status: int = 200) -> Response:
    # ASCII, so that an error that quotes a lone surrogate can still be sent.
    return Response(json.dumps(content), status, media_type="application/json")


class Service:
    """The state that all requests share."""

    def __init__(self, llm: LLM, defaults: Json, idle_seconds: float | None = None) -> None:
        self.llm, self.defaults, self.metrics = llm, defaults, Metrics(llm)
        self.keeper = Keeper(llm, idle_seconds)
        self.live: set[LiveResponse] = set()
        self.stopping = False
        # Large bodies take turns, so that together they use up neither the memory nor the threads that small ones need.
        self._large_bodies = asyncio.Lock()
        self.metrics.active.set_function(lambda: self.active_replies)
        self.metrics.prefill.set_function(lambda: sum(prefill.total - prefill.read for prefill in self.prefills))
        self.metrics.sequences.set_function(self.keeper.running_sequences)
        self.metrics.memory.set_function(mx.get_active_memory)

    @property
    def active_replies(self) -> int:
        return sum(len(response.prepared) for response in self.live)

    @property
    def prefills(self) -> list[Progress]:
        return [prefill for response in self.live if (prefill := response.activity.prefill)]

    async def process(self, request: Request, respond: Callable[[Json], T]) -> T:
        """Read the body, then parse it and call `respond` on another thread, since both can take seconds."""
        self.check_queue(1)
        chunks, size = [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            check_body_size(size)
        await asyncio.wrap_future(self.keeper.opened)
        async with self._large_bodies if size > LARGE_BODY_BYTES else nullcontext():
            return await run_in_threadpool(lambda: respond(parse_body(b"".join(chunks))))

    async def load(self, keep_seconds: float | None = None) -> None:
        """Counts as use."""
        with self.keeper.in_use(keep_seconds) as loaded:
            await asyncio.wrap_future(loaded)

    async def unload(self) -> None:
        """Waits for a moment at which no reply is running."""
        await asyncio.wrap_future(self.keeper.ask_to_unload())

    def check_queue(self, more: int) -> None:
        if self.stopping:
            raise Refusal(503, SHUTTING_DOWN)
        if self.active_replies + more > MAX_QUEUE:
            raise Refusal(429, f"the queue is full: it holds {MAX_QUEUE} replies")

    def control(self, id: str, action: Callable[[JobGroup], None]) -> Response:
        """Acts on the reply that has this id, if it is running or waiting."""
        for response in self.live:
            if response.exchange.id == id:
                action(response.group)
                return json_response({"success": True})
        return json_response({"success": False, "message": "no running reply has this id"})

    def stop(self) -> None:
        self.stopping = True
        self.keeper.stop()
        for response in self.live:
            response.group.inbox.put(Refusal(503, SHUTTING_DOWN))


class LiveResponse(Response):
    """A response that generates while it is sent, and cancels when its client leaves. It loads the model if need be."""

    def __init__(self, service: Service, exchange: Exchange, activity: Activity) -> None:
        """Raises if the request is invalid, before anything is loaded or sent."""
        super().__init__()
        self.service, self.exchange, self.activity = service, exchange, activity
        self.group = JobGroup(service.llm)
        self._prepare()

    def _prepare(self) -> None:
        self._prepared_with = self._prompter_and_context
        self.prepared = self.exchange.prepare_choices(self.service.defaults)

    @property
    def _prompter_and_context(self) -> tuple[Prompter, int]:
        prompter = self.service.llm.prompter
        return prompter, prompter.context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.service.check_queue(len(self.prepared))
        with self.service.keeper.in_use(self.exchange.keep_seconds) as loaded:
            self.service.live.add(self)
            tasks = [asyncio.create_task(self._submit(loaded)), asyncio.create_task(self._watch(receive))]
            try:
                await (self._stream(send) if self.exchange.stream else self._send_whole(scope, receive, send))
            finally:
                for task in tasks:
                    task.cancel()
                self._finish()

    async def _submit(self, loaded: Future[None]) -> None:
        """A task of its own, so that a stream stays alive during a load, and a client can leave."""
        try:
            await asyncio.wrap_future(loaded)
            if self._prepared_with != self._prompter_and_context:  # the load found other files, or less memory
                await run_in_threadpool(self._prepare)
            self.group.submit(self.prepared)
            self.activity.results = self.group.results
        except Exception as error:
            self.group.inbox.put(error)

    def _finish(self) -> None:
        self.service.live.remove(self)
        self.group.cancel()
        if not self._done:
            self.exchange.abandon()
        for result in self.group.results:
            self.service.metrics.record(result.stats)

    @property
    def _done(self) -> bool:
        return bool(self.group.jobs) and all(job.reply.done for job in self.group.jobs)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while not self._done:
            self._take(await self.group.inbox.aget())
        response = await run_in_threadpool(lambda: json_response(self.exchange.whole(self.activity.results)))
        await response(scope, receive, send)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.group.inbox.put(ClientDisconnect())

    async def _stream(self, send: Send) -> None:
        exchange, clock = self.exchange, asyncio.get_running_loop().time

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        headers = [(b"content-type", exchange.media_type.encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await write("".join(map(exchange.frame, exchange.opening(len(self.prepared[0].request.prompt)))))
            last_write = clock()
            while not self._done:
                try:
                    async with asyncio.timeout_at(last_write + KEEP_ALIVE_SECONDS):
                        delivery = await self.group.inbox.aget()
                    text = "".join(map(exchange.frame, self._take(delivery)))
                except TimeoutError:
                    text = exchange.keep_alive(self.activity.prefill)
                if text:
                    await write(text)
                    last_write = clock()
            await write(exchange.closing(self.activity.results), more=False)
        except ClientDisconnect:
            pass
        except Exception as error:  # the status has been sent, so the error goes in the stream
            self.activity.fail(error)
            await write(exchange.frame(exchange.stream_error(error)), more=False)

    def _take(self, delivery: Delivery) -> list[Json]:
        """The chunks that an update adds to the stream."""
        job = delivery.job
        chunks: list[Json] = []
        for event in job.events(delivery.update):
            if isinstance(event, Progress):
                self.activity.note_progress(delivery.choice, event)
            chunks += self.exchange.chunks(delivery.choice, event, job.reply.result)
        return chunks
