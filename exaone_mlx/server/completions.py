"""OpenAI's chat completions."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from ..chat.events import Done, Event, Reasoning, Result, Text, ToolCall
from ..config import Json
from ..engine.request import Logprob
from ..errors import require
from ..llm import LLM
from .choices import Choices, CommonFields
from .validation import validated


class ChatFields(CommonFields):
    messages: list[Any] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0


def _tool_call(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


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
        self._calls: Counter[int] = Counter()

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        for index in range(self.copies):
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def delta(self, index: int, event: Event) -> Json | None:
        if isinstance(event, Reasoning):
            return {"delta": _reasoning(event.text)}
        if isinstance(event, Text):
            return {"delta": {"content": event.text}}
        if isinstance(event, ToolCall):
            call = {"index": self._calls[index], **_tool_call(event)}
            self._calls[index] += 1
            return {"delta": {"tool_calls": [call]}}
        return {"delta": {}} if isinstance(event, Done) else None

    def choice(self, index: int, result: Result) -> Json:
        message = {"role": "assistant", "content": result.text, "refusal": None, **_reasoning(result.reasoning)}
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": [_tool_call(call) for call in result.tool_calls]}
        return {"message": message, "logprobs": self.logprobs(index, result)}

    def spell_logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        def spell(token: int, logprob: float) -> Json:
            tokenizer = self.llm.tokenizer
            return {"token": tokenizer.decode([token]), "logprob": logprob, "bytes": list(tokenizer.bytes_of(token))}

        content = []
        for entry in self.without_stop_tokens(logprobs):
            content.append(spell(entry.token, entry.logprob) | {"top_logprobs": [spell(*top) for top in entry.top]})
        return {"content": content}
