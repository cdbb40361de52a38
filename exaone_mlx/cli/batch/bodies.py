"""A job's lines as the bodies of `serve`: read and answered by the server's own code, with no HTTP."""

import json
from collections.abc import Callable

from ...chat.events import Result
from ...chat.options import OPTIONS, require_known
from ...chat.prompter import Prepared, Prompt
from ...config import Json
from ...errors import require
from ...llm import LLM
from ...server.access import Refusal, parse_body, status_of
from ...server.app import PROTOCOLS
from ...server.protocol import Exchange, new_id
from ...server.service import Service
from .requests import Request

PLAIN_ROUTES = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}
# Fields of OpenAI that change no reply, and that the server therefore never looks at.
WITHOUT_EFFECT = ("user", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")


class Bodies:
    def __init__(self, llm: LLM, defaults: Json, with_system_prompt: Callable[[Prompt], Prompt]) -> None:
        self.service, self.with_system_prompt = Service(llm, defaults), with_system_prompt

    def prepare(self, url: str, body: Json) -> tuple[Exchange, list[Prepared]]:
        if url not in PROTOCOLS:
            raise Refusal(404, f'the "url" must be one of {", ".join(PROTOCOLS)}')
        exchange = self.service.exchange(PROTOCOLS[url], parse_body(json.dumps(body | {"stream": False}).encode()))
        exchange.prompts = [self.with_system_prompt(prompt) for prompt in exchange.prompts]
        return exchange, self.service.prepare(exchange)

    def prepare_plain(self, name: str, prompt: Prompt, options: Json) -> Prepared:
        """For a line that has "messages" or "prompt" as its `name`. Unlike the server, this refuses unknown fields."""
        url, body = PLAIN_ROUTES[name], {name: prompt} | options
        for field in sorted(options.keys() - {*OPTIONS, *WITHOUT_EFFECT}):
            if not self._is_read(name, field):
                require_known("option", field, OPTIONS)
        if name == "messages" and type(options.get("logprobs")) is int:  # as in Python, a number of alternatives
            body = {"top_logprobs": options["logprobs"]} | body | {"logprobs": True}
        _, choices = self.prepare(url, body)
        advice = """a line in OpenAI's format, with a "url" and a "body", whose result can hold"""
        require(len(choices) == 1, f"n above 1, or several prompts, needs {advice} several replies")
        require(not body.get("echo"), f"echo needs {advice} the prompt")
        return choices[0]

    def _is_read(self, name: str, field: str) -> bool:
        """Whether the server knows `field`. It keeps no list of its fields, but it reacts to nonsense in one."""
        protocol = PROTOCOLS[PLAIN_ROUTES[name]]
        body: Json = {name: [{"role": "user", "content": "Hello"}] if protocol.chat else "Hello"}
        usual = self.service.exchange(protocol, body).options
        try:
            return self.service.exchange(protocol, body | {field: object()}).options != usual
        except Exception:
            return True

    def success(self, request: Request, exchange: Exchange, results: list[Result]) -> Json:
        return _openai_result(request, 200, exchange.whole(results), error=None)

    def failure(self, request: Request, error: Exception, message: str) -> Json:
        """Readers of OpenAI's format look at either the status or `error`, so both tell of a failure."""
        body = PROTOCOLS.get(str(request.fields.get("url")), Exchange).error(error)
        code = body["error"].get("code") or body["error"]["type"]
        return _openai_result(request, status_of(error), body, {"code": code, "message": message})


def _openai_result(request: Request, status: int, body: Json, error: Json | None) -> Json:
    return {
        "id": request.fields.get("id", new_id("batch_req_")),
        "custom_id": request.fields.get("custom_id"),
        "response": {"status_code": status, "request_id": new_id("req_"), "body": body},
        "error": error,
    }
