"""The routes that generate nothing: tokens and clients' settings. Also what to say of a route that is not here."""

from typing import Any

from fastapi import FastAPI, Request, Response

from ..config import Json
from ..errors import require
from .access import Refusal
from .agents import Target, settings_to_copy
from .completions import ChatExchange
from .fields import OFF, refuse_fields
from .protocol import Fields, validated
from .service import Service, json_response

MAX_TOKENIZED_CHARACTERS = 2**21  # tokenizing takes some hundred bytes a character

# Words in the path of another server's route, and what to do without that route.
ADVICE = {
    ("embed", "embedding", "embeddings", "rerank", "reranking"): (
        "K-EXAONE only writes text. Give the client an embedding or reranking model on another server, such as Ollama"
    ),
    ("audio", "images", "videos", "realtime", "moderations"): "K-EXAONE only reads and writes text",
    ("pull", "push", "create", "copy", "delete", "blobs"): (
        "the server has one model, which answers to any name. `exaone-mlx setup` or `convert` gets another"
    ),
    ("batches", "files"): "use `exaone-mlx batch`, which reads OpenAI's batch files",
    ("completion", "infill"): "use /v1/completions for plain text",
}
ROUTES = "the routes that generate are /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages and /api/chat"


def advice_for(path: str) -> str:
    parts = set(path.split("/"))
    return "no such route: " + next((advice for words, advice in ADVICE.items() if parts.intersection(words)), ROUTES)


class TokenizeFields(Fields):
    content: str | None = None  # llama.cpp's name
    prompt: str | None = None  # vLLM's name
    parse_special: bool = True


class DetokenizeFields(Fields):
    tokens: list[Any]


def _tokenize(service: Service, body: Json) -> Response:
    llm, fields = service.llm, validated(TokenizeFields, body)
    refuse_fields(body, {"with_pieces": OFF, "return_token_strs": OFF})
    require(len(body.keys() & {"content", "prompt", "messages"}) == 1, "give one of content, prompt and messages")
    if "messages" in body:
        tokens = ChatExchange(body, llm).prepare_choices(service.defaults)[0].request.prompt
    else:
        text = fields.content or fields.prompt or ""
        require(len(text) <= MAX_TOKENIZED_CHARACTERS, f"the text has more than {MAX_TOKENIZED_CHARACTERS} characters")
        tokens = llm.tokenizer.encode(text) if fields.parse_special else llm.tokenizer.encode_text(text)
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": service.keeper.context_length})


def _detokenize(service: Service, body: Json) -> Response:
    tokens = service.llm.prompter.tokens_to_score(validated(DetokenizeFields, body).tokens)
    text = service.llm.tokenizer.decode(tokens)
    return json_response({"content": text, "prompt": text})


def add_routes(app: FastAPI, service: Service, needs_key: bool) -> None:
    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await service.process(request, lambda body: _tokenize(service, body))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await service.process(request, lambda body: _detokenize(service, body))

    @app.get("/agents")
    async def agents(request: Request) -> Response:
        """For the page, which knows the address at which its user reaches the server."""
        url, context = request.query_params.get("url"), service.keeper.context_length
        require(url, "the query must give the server's url")
        if context is None:
            raise Refusal(503, "the model is still loading")
        target = Target(str(url), service.llm.name, context, needs_key)
        return json_response({"agents": settings_to_copy(target)})
