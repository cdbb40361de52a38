"""The routes, and the server that runs them."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import mlx.core as mx
import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..chat.options import with_defaults
from ..config import Json
from ..errors import ContextError
from ..llm import LLM
from ..runtime.events import JobGroup
from . import ollama_routes, other_routes, page_files
from .access import Access, Refusal, parse_body, read_small_body, status_of
from .anthropic import MessagesExchange
from .completions import ChatExchange, ControlFields, TextExchange
from .keeper import State
from .monitoring import CLIENT_LEFT, COUNTED, Activity
from .ollama import OllamaExchange
from .own_protocol import CancelFields, EventsExchange
from .protocol import Exchange, sse, validated
from .responses import ResponsesExchange
from .responses_history import Store
from .service import LiveResponse, Service, json_response

PROTOCOLS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/chat/completions": ChatExchange,
    "/v1/completions": TextExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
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


def error_body(path: str, error: Exception) -> Json:
    if path.startswith("/events"):
        return EventsExchange.error(error)
    if path.startswith("/api/"):
        return OllamaExchange.error(error)
    protocol = MessagesExchange if path.startswith("/v1/messages") else Exchange
    return protocol.error(error)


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
            await json_response(error_body(scope["path"], error), status_of(error))(scope, receive, counted)
        finally:
            activity.finish()


class Cors:
    """Adds CORS headers for the allowed origins. Any other origin goes on to `Gate`, which refuses and logs it."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access
        self.allowing = CORSMiddleware(app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = self.access.allows(Headers(scope=scope).get("origin", ""))
        await (self.allowing if is_allowed else self.app)(scope, receive, send)


def _reply(service: Service, exchange: Exchange, activity: Activity) -> Response:
    try:
        return LiveResponse(service, exchange, activity)
    except ContextError as error:
        if events := exchange.overflow_events(error):
            activity.fail(error)
            return Response("".join(map(sse, events)), media_type="text/event-stream")
        raise


def _count(service: Service, exchange: Exchange, activity: Activity) -> Response:
    (prompt,) = exchange.prompts
    count = service.llm.prompter.count_tokens(prompt, with_defaults(exchange.options, service.defaults))
    labels = {"object": "response.input_tokens"} if isinstance(exchange, ResponsesExchange) else {}
    return json_response(labels | {"input_tokens": count})


def _check(service: Service, exchange: Exchange, activity: Activity) -> Response:
    (prepared,) = exchange.prepare_choices(service.defaults)
    context = service.llm.prompter.context
    return json_response({"prompt_tokens": len(prepared.request.prompt), "context_length": context})


async def _status(service: Service, access: Access) -> Json:
    llm, keeper = service.llm, service.keeper
    problem, files = await asyncio.to_thread(lambda: (keeper.problem(), keeper.files()))
    prefills = service.prefills
    return {
        "model": llm.name,
        "is_demo": llm.is_demo,
        "files": files,
        "state": keeper.state,
        "loading": {"processed": llm.progress.loaded, "total": llm.progress.total},
        "idle_unload_seconds": keeper.idle_seconds,
        "context_length": keeper.context_length,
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
    """Since the server started. The metrics count a reply only when it ends, so the running replies are added."""
    running = [result.stats for response in service.live for result in response.activity.results]
    totals = {}
    for name in COUNTED:
        kind = name.removesuffix("_tokens")
        ended = service.metrics.registry.get_sample_value("exaone_tokens_total", {"kind": kind}) or 0
        totals[kind] = int(ended) + sum(getattr(stats, name) for stats in running)
    return totals


def create_app(service: Service, access: Access) -> FastAPI:
    app, llm, keeper = FastAPI(openapi_url=None), service.llm, service.keeper
    page_paths = page_files.add_routes(app, service)
    ollama_routes.add_routes(app, service)
    other_routes.add_routes(app, service, needs_key=bool(access.api_key))
    app.add_middleware(Gate, access=replace(access, page_paths=page_paths), service=service)
    app.add_middleware(Cors, access=access)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = other_routes.advice_for(request.scope["path"]) if error.status_code == 404 else error.detail
        raise Refusal(error.status_code, message)

    def add_post(path: str, protocol: Callable[[Json, LLM], Exchange], respond: Callable[..., Response]) -> None:
        @app.post(path)
        async def endpoint(request: Request) -> Response:
            activity = request.scope["activity"]
            return await service.process(request, lambda body: respond(service, protocol(body, llm), activity))

    responses = partial(ResponsesExchange, store=Store())  # the requests to one server share a store
    for path, protocol in PROTOCOLS.items():
        add_post(path, responses if protocol is ResponsesExchange else protocol, _reply)
    add_post("/v1/responses/input_tokens", responses, _count)
    add_post("/v1/messages/count_tokens", MessagesExchange, _count)
    add_post("/events", EventsExchange, _reply)
    add_post("/events/check", EventsExchange, _check)

    @app.post("/v1/chat/completions/control")
    async def control(request: Request) -> Response:
        fields = validated(ControlFields, parse_body(await read_small_body(request.stream())))
        return service.control(fields.id, JobGroup.answer_now)

    @app.post("/events/cancel")
    async def cancel(request: Request) -> Response:
        fields = validated(CancelFields, parse_body(await read_small_body(request.stream())))
        return service.control(fields.id, JobGroup.cancel)

    async def card() -> Json:
        if keeper.context_length is None:  # only the first load can tell
            await service.load()
        return model_card(llm)

    @app.get("/v1/models")
    async def models() -> Response:
        paging = {"has_more": False, "first_id": llm.name, "last_id": llm.name}
        return json_response({"object": "list", "data": [await card()], **paging})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(await card())

    @app.get("/health")
    async def health() -> Response:
        if await asyncio.to_thread(keeper.problem):  # not on the threads that requests wait for
            return json_response({"status": "unavailable"}, 503)
        if keeper.state is State.LOADED:
            return json_response({"status": "ok"})
        # Scripts wait for a 200 after starting a server. Later, a monitor must not take an unloaded server for dead.
        return json_response({"status": keeper.state}, 200 if keeper.context_length else 503)

    @app.get("/status")
    async def status() -> Response:
        return json_response(await _status(service, access))

    @app.post("/load")
    async def load() -> Response:
        await service.load()
        return await status()

    @app.post("/unload")
    async def unload() -> Response:
        await service.unload()
        return await status()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


@contextmanager
def answering(service: Service, access: Access, listener: socket.socket, log_level: str) -> Iterator[None]:
    """Answers requests on another thread while this block runs. The main thread gets the signals, and loads."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.stop()  # or uvicorn would wait for every reply to end
            await super().shutdown(sockets)

    config = uvicorn.Config(
        create_app(service, access),
        log_level=log_level,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    server = Server(config)
    sockets = [listener.dup()]  # uvicorn closes these, and the caller must decide when the port is freed
    thread = threading.Thread(target=server.run, args=(sockets,), name="exaone-mlx-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
