"""OpenAI's chat completions and completions."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from ..chat.events import Done, Event, Reasoning, Result, Text, ToolCall
from ..config import Json
from ..engine.request import Logprob
from ..errors import require
from ..llm import LLM
from .access import MAX_CHOICES
from .fields import Fields, validated
from .protocol import Exchange, new_id, sse


class StreamOptions(Fields):
    include_usage: bool | None = None


class CommonFields(Fields):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()


class ChatFields(CommonFields):
    messages: list[Any] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0


class TextFields(CommonFields):
    prompt: Any
    logprobs: int | bool = False


class Choices(Exchange):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # whole, streamed

    def __init__(self, body: Json, llm: LLM, fields: CommonFields) -> None:
        super().__init__(body, llm)
        self.id, self.copies = new_id(self.prefix), fields.n
        self.include_usage = fields.stream_options.include_usage
        self.prefer(max_tokens=body.get("max_completion_tokens"))
        self._logprobs_sent: Counter[int] = Counter()

    @abstractmethod
    def delta(self, index: int, event: Event) -> Json | None: ...

    @abstractmethod
    def choice(self, result: Result) -> Json: ...

    @abstractmethod
    def spell_logprobs(self, logprobs: list[Logprob]) -> Json: ...

    def envelope(self, choices: list[Json], **more: Any) -> Json:
        kind = self.objects[self.stream]
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.llm.name,
            "choices": choices,
            **more,
        }

    def logprobs(self, index: int, result: Result) -> Json | None:
        """Those of the answer's tokens that have not been sent yet."""
        if self.options["logprobs"] is False:
            return None
        first, self._logprobs_sent[index] = self._logprobs_sent[index], len(result.logprobs)
        unsent = result.logprobs[max(first, result.stats.reasoning_tokens) :]
        return self.spell_logprobs([entry for entry in unsent if entry.token not in self.llm.tokenizer.stop_tokens])

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        if self.stream and (delta := self.delta(index, event)) is not None:
            reason = result.finish_reason if isinstance(event, Done) else None
            yield self.envelope(
                [{"index": index, **delta, "logprobs": self.logprobs(index, result), "finish_reason": reason}]
            )

    def whole(self, results: list[Result]) -> Json:
        choices = [
            {
                "index": i,
                **self.choice(result),
                "logprobs": self.logprobs(i, result),
                "finish_reason": result.finish_reason,
            }
            for i, result in enumerate(results)
        ]
        return self.envelope(choices, usage=self.usage(results))

    def closing(self, results: list[Result]) -> str:
        return (sse(self.envelope([], usage=self.usage(results))) if self.include_usage else "") + "data: [DONE]\n\n"

    def usage(self, results: list[Result]) -> Json:
        firsts = [result.stats for result in results[:: self.copies]]
        prompt, completion = sum(stats.prompt_tokens for stats in firsts), sum(len(result.tokens) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(result.stats.reasoning_tokens for result in results)},
        }


def _tool_call(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _reasoning(text: str) -> Json:
    """Clients are split between the two names."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


class ChatCompletion(Choices):
    prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(ChatFields, body)
        super().__init__(body, llm, fields)
        require("functions" not in body, "functions is not supported; use tools")
        require(isinstance(fields.messages[0], dict), "messages[0] must be an object with a role and content")
        self.prompts = [fields.messages]
        self.options["logprobs"] = fields.top_logprobs if fields.logprobs or fields.top_logprobs else False
        self._calls: Counter[int] = Counter()

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        for index in range(self.copies):
            yield self.envelope(
                [{"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}]
            )

    def delta(self, index: int, event: Event) -> Json | None:
        if isinstance(event, Reasoning):
            return {"delta": _reasoning(event.text)}
        if isinstance(event, Text):
            return {"delta": {"content": event.text}}
        if isinstance(event, ToolCall):
            self._calls[index] += 1
            return {"delta": {"tool_calls": [{"index": self._calls[index] - 1, **_tool_call(event)}]}}
        return {"delta": {}} if isinstance(event, Done) else None

    def choice(self, result: Result) -> Json:
        message = {"role": "assistant", "content": result.text, "refusal": None, **_reasoning(result.reasoning)}
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": [_tool_call(call) for call in result.tool_calls]}
        return {"message": message}

    def spell_logprobs(self, logprobs: list[Logprob]) -> Json:
        def spell(token: int, logprob: float) -> Json:
            tokenizer = self.llm.tokenizer
            return {"token": tokenizer.decode([token]), "logprob": logprob, "bytes": list(tokenizer.bytes_of(token))}

        return {
            "content": [spell(*entry[:2]) | {"top_logprobs": [spell(*top) for top in entry.top]} for entry in logprobs]
        }


class Completion(Choices):
    prefix, objects = "cmpl-", ("text_completion", "text_completion")
    chat = False

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(TextFields, body)
        super().__init__(body, llm, fields)
        for name in ("echo", "suffix"):
            require(not body.get(name), f"{name} is not supported")
        require(body.get("best_of", fields.n) == fields.n, "best_of is not supported")
        several = isinstance(fields.prompt, list) and fields.prompt and isinstance(fields.prompt[0], str | list)
        self.prompts = fields.prompt if several else [fields.prompt]
        require(len(self.prompts) * fields.n <= MAX_CHOICES, f"prompts times n must be at most {MAX_CHOICES}")
        self.prompts = [llm.prompter.token_ids(prompt) for prompt in self.prompts]
        self.options["logprobs"] = fields.logprobs

    def delta(self, index: int, event: Event) -> Json | None:
        return {"text": event.text} if isinstance(event, Text) else {"text": ""} if isinstance(event, Done) else None

    def choice(self, result: Result) -> Json:
        return {"text": result.text}

    def spell_logprobs(self, logprobs: list[Logprob]) -> Json:
        decode = self.llm.tokenizer.decode
        return {
            "tokens": [decode([entry.token]) for entry in logprobs],
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [{decode([token]): value for token, value in entry.top} for entry in logprobs],
        }
