"""OpenAI's chat completions and completions."""

import json
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, cast

from pydantic import Field

from ..chat.events import Done, Event, Progress, Reasoning, Result, Text, ToolCall
from ..chat.options import checked
from ..chat.prompter import Prepared, Prompt
from ..config import Json
from ..engine.request import MAX_TOP_LOGPROBS, Logprob
from ..errors import require
from ..llm import LLM
from .access import MAX_CHOICES
from .fields import Fields, validated
from .protocol import Exchange, new_id, sse
from .text_logprobs import TextOffsets, columns

MAX_ECHOED_CHOICES = 128  # a benchmark sends many at once, and none of them runs for long
MAX_ECHOED_LOGPROBS = 2**21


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
    echo: bool = False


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
    def choice(self, index: int, result: Result) -> Json: ...

    @abstractmethod
    def spell_logprobs(self, index: int, logprobs: list[Logprob]) -> Json: ...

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
        return self.spell_logprobs(index, unsent)

    def without_stop_tokens(self, logprobs: list[Logprob]) -> list[Logprob]:
        return [entry for entry in logprobs if entry.token not in self.llm.tokenizer.stop_tokens]

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        if self.stream and (delta := self.delta(index, event)) is not None:
            reason = result.finish_reason if isinstance(event, Done) else None
            yield self.envelope(
                [{"index": index, **delta, "logprobs": self.logprobs(index, result), "finish_reason": reason}]
            )

    def whole(self, results: list[Result]) -> Json:
        choices = [
            {"index": i, **self.choice(i, result), "finish_reason": result.finish_reason}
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


class Completion(Choices):
    prefix, objects = "cmpl-", ("text_completion", "text_completion")
    chat = False

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(TextFields, body)
        super().__init__(body, llm, fields)
        require(not body.get("suffix"), "suffix is not supported")
        require(body.get("best_of", fields.n) == fields.n, "best_of is not supported")
        self.options["logprobs"] = fields.logprobs
        self.echo = fields.echo
        self.has_reply = not (self.echo and self.options["max_tokens"] == 0)

        several = isinstance(fields.prompt, list) and fields.prompt and isinstance(fields.prompt[0], str | list)
        self._given = fields.prompt if several else [fields.prompt]
        most = MAX_ECHOED_CHOICES if self.echo else MAX_CHOICES
        require(len(self._given) * fields.n <= most, f"prompts times n must be at most {most}")
        self._tokens = self._tokenize(fields)
        self.prompts = list(self._tokens)
        self._offsets: defaultdict[int, TextOffsets] = defaultdict(lambda: TextOffsets(llm.tokenizer))
        self._echoed: set[int] = set()

    def _tokenize(self, fields: TextFields) -> list[list[int]]:
        prompts, tokens = [], 0
        for given in self._given:
            prompts.append(self.llm.prompter.token_ids(given, self.has_reply))
            tokens += len(prompts[-1])
            if self.echo and fields.logprobs is not False:
                alternatives = min(fields.logprobs, MAX_TOP_LOGPROBS)
                message = f"echo gives at most {MAX_ECHOED_LOGPROBS} log-probabilities, alternatives included"
                require(tokens * fields.n * (1 + alternatives) <= MAX_ECHOED_LOGPROBS, message)
        return prompts

    def prepare(self, prompt: Prompt, options: Json) -> Prepared:
        if not self.has_reply:
            checked(options | {"max_tokens": None})
            return self.llm.prompter.prepare_scoring(cast(list[int], prompt), options["logprobs"])
        prepared = super().prepare(prompt, options)
        scores_prompt = self.echo and options["logprobs"] is not False
        return replace(prepared, request=replace(prepared.request, scores_prompt=scores_prompt))

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        """An echo is a chunk of its own, once the whole prompt has been scored."""
        if self.stream and self.echo and index not in self._echoed and not isinstance(event, Progress):
            self._echoed.add(index)
            echo = {"text": self._prompt_text(index), "logprobs": self._prompt_logprobs(index, result)}
            yield self.envelope([{"index": index, **echo, "finish_reason": None}])
        yield from super().chunks(index, event, result)

    def delta(self, index: int, event: Event) -> Json | None:
        if isinstance(event, Text):
            return {"text": event.text}
        return {"text": ""} if isinstance(event, Done) else None

    def choice(self, index: int, result: Result) -> Json:
        if not self.echo:
            return {"text": result.text, "logprobs": self.logprobs(index, result)}
        logprobs = self._prompt_logprobs(index, result)
        of_reply = self.logprobs(index, result)
        if logprobs and of_reply:
            logprobs = {name: logprobs[name] + of_reply[name] for name in logprobs}
        return {"text": self._prompt_text(index) + result.text, "logprobs": logprobs}

    def spell_logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        # Clients find the end of an echo by counting back the tokens that were generated, so there all of them count.
        shown = logprobs if self.echo else self.without_stop_tokens(logprobs)
        return columns(shown, self.llm.tokenizer, self._offsets[index])

    def _prompt_text(self, index: int) -> str:
        given = self._given[index // self.copies]
        return given if isinstance(given, str) else self.llm.tokenizer.decode(given)

    def _prompt_logprobs(self, index: int, result: Result) -> Json | None:
        if self.options["logprobs"] is False:
            return None
        first = Logprob(self._tokens[index // self.copies][0], 0.0, [])
        spelled = self.spell_logprobs(index, [first, *result.prompt_logprobs])
        spelled["token_logprobs"][0] = spelled["top_logprobs"][0] = None  # nothing predicts the first token
        self._offsets[index].restart_at(len(self._prompt_text(index)))
        return spelled
