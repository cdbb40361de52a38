"""OpenAI's chat completions, and the list of choices that they share with text completions."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from ..chat.events import Done, Event, Reasoning, Result, Text, ToolCall
from ..chat.messages import is_custom, normalize_tools
from ..config import Json
from ..engine.request import Logprob
from ..errors import require
from ..llm import LLM
from .access import MAX_CHOICES
from .client_tools import custom_input
from .protocol import Exchange, Fields, new_id, sse, validated


class StreamOptions(Fields):
    include_usage: bool | None = None


class CommonFields(Fields):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()


class Choices(Exchange):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Json, llm: LLM, fields: CommonFields) -> None:
        super().__init__(body, llm)
        self.id, self.copies = new_id(self.id_prefix), fields.n
        self.include_usage = fields.stream_options.include_usage
        self._logprobs_sent: Counter[int] = Counter()

    @abstractmethod
    def delta(self, index: int, event: Event) -> Json | None: ...

    @abstractmethod
    def choice(self, index: int, result: Result) -> Json: ...

    @abstractmethod
    def spell_logprobs(self, index: int, logprobs: list[Logprob]) -> Json: ...

    def envelope(self, choices: list[Json], **more: Any) -> Json:
        return {
            "id": self.id,
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": self.created,
            "model": self.llm.name,
            "choices": choices,
            **more,
        }

    def chunk(self, index: int, content: Json, finish_reason: str | None = None) -> Json:
        return self.envelope([{"index": index, **content, "finish_reason": finish_reason}])

    @property
    def wants_logprobs(self) -> bool:
        return self.options["logprobs"] is not False  # 0 asks for them with no alternatives

    def logprobs(self, index: int, result: Result) -> Json | None:
        """Those of the answer's tokens that have not been sent yet."""
        if not self.wants_logprobs:
            return None
        first = max(self._logprobs_sent[index], result.stats.reasoning_tokens)
        self._logprobs_sent[index] = len(result.logprobs)
        return self.spell_logprobs(index, result.logprobs[first:])

    def without_stop_tokens(self, logprobs: list[Logprob]) -> list[Logprob]:
        return [entry for entry in logprobs if entry.token not in self.llm.tokenizer.stop_tokens]

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        if self.stream and (delta := self.delta(index, event)) is not None:
            reason = result.finish_reason if isinstance(event, Done) else None
            yield self.chunk(index, delta | {"logprobs": self.logprobs(index, result)}, reason)

    def whole(self, results: list[Result]) -> Json:
        choices = [
            {"index": i, **self.choice(i, result), "finish_reason": result.finish_reason}
            for i, result in enumerate(results)
        ]
        return self.envelope(choices, usage=self.usage(results))

    def closing(self, results: list[Result]) -> str:
        usage = sse(self.envelope([], usage=self.usage(results))) if self.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def usage(self, results: list[Result]) -> Json:
        firsts = [result.stats for result in results[:: self.copies]]  # a prompt counts once, however large n is
        prompt = sum(stats.prompt_tokens for stats in firsts)
        completion = sum(len(result.tokens) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(result.stats.reasoning_tokens for result in results)},
        }


class ChatFields(CommonFields):
    messages: list[Any] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Any] = []


def _reasoning(text: str) -> Json:
    """Clients are split between the two names."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


class ChatCompletion(Choices):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(ChatFields, body)
        super().__init__(body, llm, fields)
        require(isinstance(fields.messages[0], dict), "messages[0] must be an object with a role and content")
        self.prompts = [fields.messages]
        self.options["logprobs"] = fields.top_logprobs if fields.logprobs or fields.top_logprobs else False
        tools = zip(fields.tools, normalize_tools(fields.tools), strict=True)
        self._custom_tools = {shown["function"]["name"] for given, shown in tools if is_custom(given)}
        self._calls: Counter[int] = Counter()

    def _tool_call(self, call: ToolCall) -> Json:
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        for index in range(self.copies):
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def delta(self, index: int, event: Event) -> Json | None:
        if isinstance(event, Reasoning):
            return {"delta": _reasoning(event.text)}
        if isinstance(event, Text):
            return {"delta": {"content": event.text}}
        if isinstance(event, ToolCall):
            call = {"index": self._calls[index], **self._tool_call(event)}
            self._calls[index] += 1
            return {"delta": {"tool_calls": [call]}}
        return {"delta": {}} if isinstance(event, Done) else None

    def choice(self, index: int, result: Result) -> Json:
        message = {"role": "assistant", "content": result.text, "refusal": None, **_reasoning(result.reasoning)}
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": [*map(self._tool_call, result.tool_calls)]}
        return {"message": message, "logprobs": self.logprobs(index, result)}

    def spell_logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        def spell(token: int, logprob: float) -> Json:
            tokenizer = self.llm.tokenizer
            return {"token": tokenizer.decode([token]), "logprob": logprob, "bytes": list(tokenizer.bytes_of(token))}

        content = []
        for entry in self.without_stop_tokens(logprobs):
            content.append(spell(entry.token, entry.logprob) | {"top_logprobs": [spell(*top) for top in entry.top]})
        return {"content": content}
