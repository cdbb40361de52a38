"""The routes of Ollama's API. Those that describe the model do not load it."""

import asyncio
import time

import mlx.core as mx
from fastapi import FastAPI, Request, Response

from ..config import Json
from ..llm import LLM
from ..support.folders import files_digest
from .keeper import State
from .ollama import MAX_KEEP_SECONDS, OllamaChat, OllamaExchange, OllamaGenerate, tagged_name, timestamp
from .service import LiveResponse, Service, json_response

API_VERSION = "0.33.0"  # the release of Ollama whose API this follows. Clients choose their features by it.


def _listing(llm: LLM) -> Json:
    """May wait for a disk."""
    folder = llm.folder
    family = folder.raw_config["model_type"]
    bits = folder.raw_config.get("quantization", {}).get("bits")
    details = {"parent_model": "", "format": "safetensors", "family": family, "families": [family]}
    details |= {"parameter_size": "", "quantization_level": f"Q{bits}" if bits else ""}
    return {
        "name": tagged_name(llm),
        "model": tagged_name(llm),
        "modified_at": timestamp((folder.path / "config.json").stat().st_mtime),
        "size": sum(folder.sizes.values()),
        "digest": files_digest(folder.path, llm.settings.adapter_path),
        "details": details,
        "capabilities": ["completion", "tools", "thinking"],
    }


def add_routes(app: FastAPI, service: Service) -> None:
    llm, keeper = service.llm, service.keeper

    async def listing() -> Json:
        await asyncio.wrap_future(keeper.opened)
        return await asyncio.to_thread(_listing, llm)

    async def load_or_unload(exchange: OllamaExchange) -> Response:
        unloads = exchange.keep_seconds == 0
        await (service.unload() if unloads else service.load(exchange.keep_seconds))
        done = exchange.line() | {"done": True, "done_reason": "unload" if unloads else "load"}
        return Response(exchange.frame(done), media_type="application/json")

    async def reply(request: Request, protocol: type[OllamaChat | OllamaGenerate]) -> Response:
        def read(body: Json) -> Response | OllamaExchange:
            exchange = protocol(body, llm)
            return LiveResponse(service, exchange, request.scope["activity"]) if exchange.prompts else exchange

        outcome = await service.process(request, read)
        return outcome if isinstance(outcome, Response) else await load_or_unload(outcome)

    @app.post("/api/chat")
    async def chat(request: Request) -> Response:
        return await reply(request, OllamaChat)

    @app.post("/api/generate")
    async def generate(request: Request) -> Response:
        return await reply(request, OllamaGenerate)

    @app.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return json_response({"version": API_VERSION})

    @app.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        return json_response({"models": [await listing()]})

    @app.post("/api/show")
    async def show() -> Response:
        if keeper.context_length is None:  # only the first load, which is under way, can tell
            await service.load()
        model = await listing()
        family = model["details"]["family"]
        info = {"general.architecture": family, "general.basename": llm.name}
        info[f"{family}.context_length"] = keeper.context_length
        shown = {name: model[name] for name in ("modified_at", "details", "capabilities")}
        return json_response(shown | {"template": llm.prompter.template.source, "model_info": info})

    @app.get("/api/ps")
    async def running() -> Response:
        if keeper.state is not State.LOADED:
            return json_response({"models": []})
        memory = mx.get_active_memory()
        expires_at = timestamp(time.time() + min(keeper.seconds_left(), MAX_KEEP_SECONDS))
        loaded = {"size": memory, "size_vram": memory, "expires_at": expires_at, "context_length": llm.context_length}
        return json_response({"models": [await listing() | loaded]})
