"""The routes, and the server that runs them."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from types import FrameType

import mlx.core as mx
import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..config import Json
from ..errors import CheckpointError, ContextError
from ..llm import LLM
from ..streaming.experts import reader_of
from . import anthropic, page_files
from .access import Access, Refusal, status_of
from .completions import ChatCompletion
from .monitoring import CLIENT_LEFT, COUNTED, Activity
from .protocol import Exchange, sse
from .responses import Response as ResponsesExchange
from .service import LiveResponse, Service, json_response
from .text_completions import Completion

log = logging.getLogger(__name__)
PROTOCOLS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": anthropic.Message,
}


def model_card(llm: LLM) -> Json:
    """OpenAI's and Anthropic's clients ask at the same path, so this has the fields of both."""
    return {
        "id": llm.name,
        "object": "model",
        "created": 0,
        "owned_by": "local",
        "context_length": llm.context_length,
        "max_model_len": llm.context_length,  # vLLM's name for it
        "type": "model",
        "display_name": llm.name,
        "created_at": "1970-01-01T00:00:00Z",  # what Anthropic's API gives for an unknown date
        "lifecycle": "active",
        "max_input_tokens": llm.context_length,
        "max_tokens": llm.context_length,
    }


class Gate:
    """Checks access, logs the request, and answers every failure in the format of the protocol that was called."""

    def __init__(self, app: ASGIApp, access: Access, service: Service) -> None:
        self.app, self.access, self.service = app, access, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        activity = scope["activity"] = Activity(scope["method"], scope["path"])

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                activity.status = message["status"]
                self.service.metrics.requests.labels(message["status"]).inc()
            await send(message)

        try:
            self.access.check(scope["method"], scope["path"], Headers(scope=scope))
            await self.app(scope, receive, counted)
        except ClientDisconnect:
            await Response(status_code=CLIENT_LEFT)(scope, receive, counted)
        except Exception as error:
            activity.fail(error)
            protocol = anthropic.Message if scope["path"].startswith("/v1/messages") else Exchange
            await json_response(protocol.error(error), status_of(error))(scope, receive, counted)
        finally:
            activity.finish()


class Cors:
    """For the allowed origins. Any other goes on to the gate, so that even its preflight is refused in the log."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access
        self.allowing = CORSMiddleware(app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = self.access.allows(Headers(scope=scope).get("origin", ""))
        await (self.allowing if is_allowed else self.app)(scope, receive, send)


def _reply(service: Service, protocol: type[Exchange], activity: Activity, body: Json) -> Response:
    exchange = service.exchange(protocol, body)
    try:
        return LiveResponse(service, exchange, service.prepare(exchange), activity)
    except ContextError as error:
        if events := exchange.overflow_events(error):
            activity.fail(error)
            return Response("".join(map(sse, events)), media_type="text/event-stream")
        raise


def _count(service: Service, protocol: type[Exchange], labels: Json, body: Json) -> Response:
    exchange = service.exchange(protocol, body)
    (prompt,) = exchange.prompts
    count = service.llm.prompter.count_tokens(prompt, service.options_of(exchange))
    return json_response(labels | {"input_tokens": count})


def create_app(service: Service, access: Access) -> FastAPI:
    app, llm = FastAPI(openapi_url=None), service.llm
    find_problem = Health(llm).problem
    page_paths = page_files.add_routes(app, service)
    app.add_middleware(Gate, access=replace(access, page_paths=page_paths), service=service)
    app.add_middleware(Cors, access=access)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        raise Refusal(error.status_code, error.detail)

    def endpoint(protocol: type[Exchange]) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            return await service.process(request, partial(_reply, service, protocol, request.scope["activity"]))

        return generate

    for path, protocol in PROTOCOLS.items():
        app.post(path)(endpoint(protocol))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await service.process(request, partial(_count, service, anthropic.Message, {}))

    @app.post("/v1/responses/input_tokens")
    async def input_tokens(request: Request) -> Response:
        labels = {"object": "response.input_tokens"}
        return await service.process(request, partial(_count, service, ResponsesExchange, labels))

    @app.get("/v1/models")
    async def models() -> Response:
        paging = {"has_more": False, "first_id": llm.name, "last_id": llm.name}
        return json_response({"object": "list", "data": [model_card(llm)], **paging})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(model_card(llm))

    @app.get("/health")
    async def health() -> Response:
        alive = await asyncio.to_thread(find_problem) is None  # not on the threads that requests wait for
        return json_response({"status": "ok" if alive else "unavailable"}, 200 if alive else 503)

    @app.get("/status")
    async def status() -> Response:
        return json_response(server_status(service, access, await asyncio.to_thread(find_problem)))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def serve(llm: LLM, defaults: Json, access: Access, listener: socket.socket, log_level: str) -> None:
    service = Service(llm, defaults)

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if not self.should_exit:  # a second Ctrl-C would abandon the replies, each with a traceback
                super().handle_exit(sig, frame)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.stop()  # or it would wait for every reply to end
            await super().shutdown(sockets)

    app = create_app(service, access)
    config = uvicorn.Config(
        app,
        log_level=log_level,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    Server(config).run([listener])


class Health:
    """Whether a request could be answered now."""

    def __init__(self, llm: LLM) -> None:
        self._engine_thread = llm.worker.thread
        self._reader = reader_of(llm.worker.engine.model)
        self._logged: str | None = None

    def problem(self) -> str | None:
        """May wait for a disk. The problem is logged when it begins, since /health needs no key and names no file."""
        problem = None if self._engine_thread.is_alive() else "the engine has stopped"
        try:
            if self._reader:
                self._reader.check_files()
        except CheckpointError as error:
            problem = str(error)
        if problem and problem != self._logged:
            log.error("%s", problem)
        self._logged = problem
        return problem


def server_status(service: Service, access: Access, problem: str | None) -> Json:
    llm = service.llm
    prefills = [prefill for response in service.live if (prefill := response.activity.prefill)]
    return {
        "model": llm.name,
        "is_demo": llm.is_demo,
        "context_length": llm.context_length,
        "thinking": _thinks_by_default(service.defaults),
        "needs_key": bool(access.api_key),
        "alive": problem is None,
        "problem": problem,
        "active_replies": service.active_replies,
        "prefill": {"processed": sum(p.read for p in prefills), "total": sum(p.total for p in prefills)},
        "memory_bytes": mx.get_active_memory(),
        "tokens": _token_totals(service),
    }


def _thinks_by_default(defaults: Json) -> bool:
    if defaults.get("thinking_budget") == 0:
        return False
    if defaults.get("thinking") is not None:
        return defaults["thinking"]
    template_args = defaults.get("template_args") or {}
    return bool(template_args.get("enable_thinking", True))


def _token_totals(service: Service) -> dict[str, int]:
    """Since the server started. The metrics count a reply when it ends, so those that are running are added."""
    running = [result.stats for response in service.live for result in response.activity.results]
    totals = {}
    for name in COUNTED:
        kind = name.removesuffix("_tokens")
        ended = service.metrics.registry.get_sample_value("exaone_tokens_total", {"kind": kind}) or 0
        totals[kind] = int(ended) + sum(getattr(stats, name) for stats in running)
    return totals
