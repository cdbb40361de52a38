"""What the protocols have in common: an `Exchange` reads one request, and spells the events of its reply."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ..chat.events import Done, Event, Progress, Result, ToolCall
from ..chat.messages import normalize_messages
from ..chat.options import with_defaults
from ..chat.parser import Piece
from ..chat.prompter import Prepared, Prompt
from ..chat.tokenizer import Tokenizer
from ..config import Json
from ..engine.request import Logprob
from ..errors import ContextError, InputError, require
from ..llm import LLM
from .access import status_of
from .fields import OFF, Neutral, common_options, refuse_fields, without_sentinels

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# What the model is told of a tool call that has not succeeded, by the status of its result.
STATUS_LINES = {
    "failed": "[the tool call failed]",
    "incomplete": "[the tool call did not finish]",
    "in_progress": "[the tool call is still running]",
    "running": "[the tool call is still running]",
}

F = TypeVar("F", bound="Fields")


class Fields(BaseModel):
    """Clients send much that does not concern this server, so unknown fields pass."""

    model_config = ConfigDict(extra="ignore", strict=True)


def validated(model: type[F], data: Any, where: str = "") -> F:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(filter(None, [where, *map(str, first["loc"])]))
        raise InputError(f"{place}: {first['msg']}") from None


def each_validated(model: type[F], items: list[Any], where: str) -> list[F]:
    """One at a time: pydantic stops every other thread while it checks a list, and lists all of its errors."""
    return [validated(model, item, f"{where}[{i}]") for i, item in enumerate(items)]


def openai_message(error: BaseException) -> str:
    """Some clients know an overflow only by OpenAI's words for it."""
    if isinstance(error, ContextError):
        return (
            f"This model's maximum context length is {error.context_length} tokens. However, your messages resulted "
            f"in {error.prompt_tokens} tokens, which exceeds the context window ({error})."
        )
    return str(error)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def tool_result(call_id: str | None, content: Any, status: str | None) -> Json:
    """A tool's message. The template has no place for a status, so the status becomes the first line."""
    (message,) = normalize_messages([{"role": "tool", "tool_call_id": call_id, "content": content}])
    if status in STATUS_LINES:
        message["content"] = f"{STATUS_LINES[status]}\n{message['content']}"
    return message


def sse(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def progress_field(prefill: Progress | None) -> Json:
    if not prefill:
        return {}
    return {"prompt_progress": {"processed": prefill.read, "total": prefill.total, "cache": prefill.cached}}


def logprob_entries(logprobs: list[Logprob], tokenizer: Tokenizer) -> list[Json]:
    """As OpenAI's chat and Ollama list them."""

    def spell(token: int, logprob: float) -> Json:
        return {"token": tokenizer.decode([token]), "logprob": logprob, "bytes": list(tokenizer.bytes_of(token))}

    entries = []
    for entry in logprobs:
        entries.append(spell(entry.token, entry.logprob) | {"top_logprobs": [spell(*top) for top in entry.top]})
    return entries


def loop_field(result: Result) -> Json:
    """No protocol has a field for this, so an ordinary reply goes without it."""
    return {"loop_ended": True} if result.loop_ended else {}


class Exchange(ABC):
    """One request in one protocol: what to generate, and how to spell what comes back."""

    chat = True  # whether its prompts are conversations
    unsupported: ClassVar[Neutral] = {}  # besides the fields that no protocol supports
    media_type = "text/event-stream; charset=utf-8"  # of a stream
    keep_seconds: float | None = None  # how long the client wants the model to stay loaded when idle
    id = ""  # by which the client can name its reply, if the protocol has one

    def __init__(self, body: Json, llm: LLM) -> None:
        require(isinstance(body.get("stream", False), bool), "stream must be true or false")
        self.llm = llm
        self.created = int(time.time())
        self.stream = body.get("stream", False)
        self.prompts: list[Prompt] = []
        self.copies = 1  # of each prompt
        refuse_fields(body, self.unsupported, " on this route")
        self.options = common_options(body, self.chat, llm.settings.adapter_path)

    def prefer(self, **options: Any) -> None:
        """Options as this protocol spells them win over fields of the options' own names."""
        self.options |= without_sentinels(options)

    def prepare_choices(self, defaults: Json) -> list[Prepared]:
        """One for each choice of each prompt. `defaults` are the server's options."""
        choices = []
        for prompt in self.prompts:
            first = self.prepare(prompt, with_defaults(self.options, defaults))
            for index in range(self.copies):
                request = replace(first.request, seed=first.request.seed + index)
                choices.append(replace(first, request=request))
        return choices

    def prepare(self, prompt: Prompt, options: Json) -> Prepared:
        """`options` are this request's, over the server's defaults."""
        return self.llm.prepare(prompt, **options)

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        return iter(())

    def frame(self, data: Json) -> str:
        """One chunk as it is sent."""
        return sse(data)

    def keep_alive(self, prefill: Progress | None) -> str:
        """An event for a silent stream, which this protocol's clients count as activity."""
        return ": keep-alive\n\n"

    @abstractmethod
    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        """`result` is the reply so far."""

    @abstractmethod
    def whole(self, results: list[Result]) -> Json:
        """The body of a response that is not streamed. `chunks` has seen every event."""

    def closing(self, results: list[Result]) -> str:
        return ""

    def abandon(self) -> None:  # noqa: B027
        """Called when the client has left, or the reply has failed."""

    @staticmethod
    def error(error: BaseException) -> Json:
        status = status_of(error)
        kind = "server_error" if status >= 500 else ERROR_TYPES.get(status, "invalid_request_error")
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return {"error": {"message": openai_message(error), "type": kind, "param": None, "code": code}}

    def stream_error(self, error: BaseException) -> Json:
        return self.error(error)

    def overflow_events(self, error: ContextError) -> list[Json]:
        """For a protocol that reports an overflow inside a stream, and not by its status."""
        return []


class BlockExchange(Exchange):
    """For protocols whose reply is a list of blocks that are opened, filled and closed in turn."""

    unsupported: ClassVar[Neutral] = {"n": (1,), "logprobs": OFF, "top_logprobs": OFF}

    def __init__(self, body: Json, llm: LLM) -> None:
        super().__init__(body, llm)
        self.prefill_only = False  # whether the request only puts its prompt in the prefix cache
        self.blocks: list[Json] = []
        self._open: Piece | None = None  # the event that began the last block, until that is complete
        self._text: list[str] = []  # of that block

    def prepare(self, prompt: Prompt, options: Json) -> Prepared:
        prepared = super().prepare(prompt, options)
        return self.llm.prompter.prepare_scoring(prepared.request.prompt, False) if self.prefill_only else prepared

    @abstractmethod
    def begin(self, event: Piece) -> Iterator[Json]:
        """Append the event's block."""

    @abstractmethod
    def delta(self, event: Piece) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, first: Piece, text: str) -> Iterator[Json]:
        """Complete the last block."""

    @abstractmethod
    def finish(self, result: Result) -> Iterator[Json]: ...

    def abandon(self) -> None:
        """The client keeps the block that was cut short, and may name it in its next request."""
        if self._open:
            list(self.end(self._open, "".join(self._text)))

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        if isinstance(event, Progress):
            return
        continues_block = type(event) is type(self._open) and not isinstance(event, ToolCall)
        if self._open and not continues_block:
            yield from self.end(self._open, "".join(self._text))
            self._open, self._text = None, []
        if isinstance(event, Done):
            yield from self.finish(result)
            return
        if not self._open:
            self._open = event
            yield from self.begin(event)
        if not isinstance(event, ToolCall):
            self._text.append(event.text)
        yield from self.delta(event)
