"""Ollama's chat and generate. A stream is one JSON object a line, and errors are a plain string."""

import json
import math
import re
import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, ClassVar, cast

from ..chat.events import Done, Event, Progress, Reasoning, Result, Text, ToolCall
from ..chat.prompter import Prepared, Prompt
from ..config import Json
from ..errors import ExaoneError, InputError, require
from ..llm import LLM
from .access import parse_json
from .fields import NO_LIMIT, OFF, Neutral, refuse_fields, refuse_system_field
from .protocol import Exchange, Fields, logprob_entries, loop_field, openai_message, validated

MESSAGE_KEYS = {"role", "content", "thinking", "images", "tool_calls", "tool_name", "tool_call_id"}
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
DURATION_PART = re.compile(rf"(\d{{1,18}}(?:\.\d{{1,18}})?)({'|'.join(UNIT_SECONDS)})")
MAX_KEEP_SECONDS = 10**9


def tagged_name(llm: LLM) -> str:
    """Ollama's names always have a tag."""
    return llm.name if ":" in llm.name else f"{llm.name}:latest"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _keep_seconds(given: float | str) -> float:
    """From a number of seconds, or a duration as Go writes it. A negative one is for ever."""
    if isinstance(given, str):
        unsigned = given.removeprefix("-")
        is_a_duration = unsigned == "0" or re.fullmatch(f"(?:{DURATION_PART.pattern}){{1,7}}", unsigned)
        require(is_a_duration, 'keep_alive must be a number of seconds, or a duration such as "10m" or "1h30m"')
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in DURATION_PART.findall(unsigned))
        given = seconds if unsigned == given else -seconds
    return given if 0 <= given <= MAX_KEEP_SECONDS else math.inf


class CommonFields(Fields):
    stream: bool = True
    format: str | dict[str, Any] = ""
    options: dict[str, Any] = {}
    keep_alive: Any = None


def _in_shared_spelling(body: Json, fields: CommonFields) -> Json:
    """The request as `common_options` reads it: with its `options` at the top, and its `format` as a schema."""
    flat = body | {name: value for name, value in fields.options.items() if value is not None}
    flat |= {"stream": fields.stream, "format": None, "options": None}
    if (limit := flat.get("num_predict")) is not None:
        require(type(limit) is int and limit, "num_predict must be a number of tokens, or -1 for no limit")
        flat["max_tokens"] = NO_LIMIT if limit < 0 else limit
    if fields.format:
        require(fields.format == "json" or isinstance(fields.format, dict), 'format must be "json" or a JSON schema')
        flat["json_schema"] = {"type": "object"} if fields.format == "json" else fields.format
    return flat


class OllamaExchange(Exchange):
    """A request that has no `prompts` only loads the model, or unloads it."""

    media_type = "application/x-ndjson"
    unsupported: ClassVar[Neutral] = {"n": (1,), "template": OFF, "_debug_render_only": OFF}

    def __init__(self, body: Json, llm: LLM, fields: CommonFields) -> None:
        super().__init__(_in_shared_spelling(body, fields), llm)
        if fields.keep_alive is not None:
            require(type(fields.keep_alive) in (int, float, str), "keep_alive must be a number or a string")
            self.keep_seconds = _keep_seconds(fields.keep_alive)
        self._started = time.monotonic()
        self._logprobs_sent = self._calls_sent = 0

    @abstractmethod
    def content(self, text: str, more: Json) -> Json:
        """Where this route puts the answer. `more` has any reasoning and tool calls."""

    def line(self, text: str = "", reasoning: str = "", calls: list[ToolCall] | None = None) -> Json:
        more: Json = {"thinking": reasoning} if reasoning else {}
        if calls:
            more["tool_calls"] = [self._call(call) for call in calls]
        envelope = {"model": tagged_name(self.llm), "created_at": timestamp(time.time())}
        return envelope | self.content(text, more) | {"done": False}

    def _call(self, call: ToolCall) -> Json:
        function = {"index": self._calls_sent, "name": call.name, "arguments": call.arguments}
        self._calls_sent += 1
        return {"id": call.id, "function": function}

    def _new_logprobs(self, result: Result) -> Json:
        new, self._logprobs_sent = result.logprobs[self._logprobs_sent :], len(result.logprobs)
        return {"logprobs": logprob_entries(new, self.llm.tokenizer)} if new else {}

    def ending(self, result: Result) -> Json:
        stats, seconds = result.stats, time.monotonic() - self._started
        durations = {
            "total_duration": seconds,
            "load_duration": max(0, seconds - stats.total_time),
            "prompt_eval_duration": stats.time_to_first_token,
            "eval_duration": stats.total_time - stats.time_to_first_token,
        }
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            **loop_field(result),
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_cached_count": stats.cached_tokens,
            "eval_count": len(result.tokens),
            **{name: max(1, round(seconds * 1e9)) for name, seconds in durations.items()},  # clients divide by these
        }

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        if not self.stream:
            return
        if isinstance(event, Reasoning):
            yield self.line(reasoning=event.text) | self._new_logprobs(result)
        elif isinstance(event, Text):
            yield self.line(event.text) | self._new_logprobs(result)
        elif isinstance(event, ToolCall):
            yield self.line(calls=[event]) | self._new_logprobs(result)
        elif isinstance(event, Done):
            yield self.line() | self._new_logprobs(result) | self.ending(result)

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        reply = self.line(result.text, result.reasoning, result.tool_calls)
        return reply | self._new_logprobs(result) | self.ending(result)

    def frame(self, data: Json) -> str:
        return json.dumps(data) + "\n"

    def keep_alive(self, prefill: Progress | None) -> str:
        return self.frame(self.line())  # clients parse every line, so a blank one would not do

    @staticmethod
    def error(error: BaseException) -> Json:
        return {"error": openai_message(error)}


class ChatFields(CommonFields):
    messages: list[Any] = []


class OllamaChat(OllamaExchange):
    unsupported: ClassVar[Neutral] = OllamaExchange.unsupported | dict.fromkeys(("prompt", "raw", "images"), OFF)

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(ChatFields, body)
        super().__init__(body, llm, fields)
        refuse_system_field(body)
        if messages := [_message(given, f"messages[{i}]") for i, given in enumerate(fields.messages)]:
            _match_results_to_calls(messages)
            self.prompts = [messages]
            if messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls"):
                self.options["continue_final_message"] = self.options["continue_final_message"] is not False

    def content(self, text: str, more: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **more}}


def _message(given: Any, where: str) -> Json:
    require(isinstance(given, dict) and isinstance(given.get("role"), str), f"{where} must be an object with a role")
    empty = {"content": ""} if given.keys() <= MESSAGE_KEYS else {}  # Ollama's client leaves an empty content out
    return empty | given | {"role": given["role"].lower()}


def _match_results_to_calls(messages: list[Json]) -> None:
    """A result names its tool, and seldom its call. Ids let `normalize_messages` put results in the calls' order."""
    unanswered: dict[str, list[str]] = {}  # the ids of the last calls, by tool, with the earliest at the end
    for message in messages:
        calls = message.get("tool_calls")
        if message["role"] == "assistant" and isinstance(calls, list):
            unanswered = {}
            for number, call in reversed(list(enumerate(calls))):
                if isinstance(call, dict) and isinstance(call.get("function"), dict):
                    call["id"] = call.get("id") or f"call_{number}"
                    unanswered.setdefault(str(call["function"].get("name")), []).append(call["id"])
        elif message["role"] == "tool" and (ids := unanswered.get(str(message.get("tool_name")))):
            message["tool_call_id"] = message.get("tool_call_id") or ids.pop()


class GenerateFields(CommonFields):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    images: list[Any] = []
    context: list[Any] = []


class OllamaGenerate(OllamaExchange):
    """A client gets a `context` of tokens, and sends it back to go on.

    Ours are the tokens of the messages as JSON lines, so that each turn goes through the chat template as in a chat.
    """

    unsupported: ClassVar[Neutral] = OllamaExchange.unsupported | dict.fromkeys(("messages", "width", "height"), OFF)

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(GenerateFields, body)
        self.chat = not fields.raw
        if fields.raw:
            refuse_fields(body, dict.fromkeys(("system", "context", "images", "think"), OFF), " with raw")
            body = {name: value for name, value in body.items() if name != "think"}
        super().__init__(body, llm, fields)
        self._context: list[int] | None = None
        if fields.prompt:
            self.prompts = [fields.prompt if fields.raw else self._conversation(fields)]

    def _conversation(self, fields: GenerateFields) -> list[Json]:
        messages = self._messages_in(fields.context)
        if fields.system:
            turns = [message for message in messages if message.get("role") != "system"]
            messages = [{"role": "system", "content": fields.system}, *turns]
        return [*messages, {"role": "user", "content": fields.prompt, "images": bool(fields.images)}]

    def _messages_in(self, context: list[Any]) -> list[Json]:
        try:
            lines = self.llm.tokenizer.decode(self.llm.prompter.tokens_to_score(context)).split("\n")
            messages = parse_json(f"[{','.join(filter(None, lines))}]".encode(), "context")
            require(all(isinstance(message, dict) for message in messages), "not messages")
        except ExaoneError:
            raise InputError("context must be as this server's last reply gave it; or use /api/chat") from None
        return list(messages)

    def _tokens_of(self, messages: list[Json]) -> list[int]:
        return self.llm.tokenizer.encode_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in messages))

    def prepare(self, prompt: Prompt, options: Json) -> Prepared:
        prepared = super().prepare(prompt, options)
        if self.chat:  # here, where the prompt is known to fit, and off the event loop
            self._context = self._tokens_of(cast(list[Json], prompt))
        return prepared

    def content(self, text: str, more: Json) -> Json:
        return {"response": text, **more}

    def ending(self, result: Result) -> Json:
        if self._context is None:
            return super().ending(result)
        reply = self._tokens_of([{"role": "assistant", "content": result.text}])
        return super().ending(result) | {"context": self._context + reply}
