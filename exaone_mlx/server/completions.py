"""OpenAI's chat completions, and its text completions, which can also echo a prompt with its log-probabilities."""

import codecs
import json
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, cast

from pydantic import Field

from ..chat.events import Done, Event, Progress, Reasoning, Result, Text, ToolCall
from ..chat.messages import is_custom, normalize_tools
from ..chat.options import checked
from ..chat.prompter import Prepared, Prompt
from ..chat.tokenizer import Tokenizer
from ..config import Json
from ..engine.request import MAX_TOP_LOGPROBS, Logprob
from ..errors import require
from ..llm import LLM
from .access import MAX_CHOICES
from .client_tools import custom_input
from .fields import refuse_system_field
from .protocol import Exchange, Fields, logprob_entries, loop_field, new_id, sse, validated

MAX_ECHOED_CHOICES = 128  # a benchmark sends many at once, and none of them runs for long
MAX_ECHOED_LOGPROBS = 2**21


class StreamOptions(Fields):
    include_usage: bool | None = None


class CommonFields(Fields):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()


class ChoicesExchange(Exchange):
    """For the protocols whose reply is a list of choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Json, llm: LLM, fields: CommonFields) -> None:
        super().__init__(body, llm)
        refuse_system_field(body)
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
        """The log-probabilities of the answer's tokens that have not been sent yet."""
        if not self.wants_logprobs:
            return None
        first = max(self._logprobs_sent[index], result.stats.reasoning_tokens)
        self._logprobs_sent[index] = len(result.logprobs)
        return self.spell_logprobs(index, result.logprobs[first:])

    def without_stop_tokens(self, logprobs: list[Logprob]) -> list[Logprob]:
        return [entry for entry in logprobs if entry.token not in self.llm.tokenizer.stop_tokens]

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        if self.stream and (delta := self.delta(index, event)) is not None:
            content = delta | {"logprobs": self.logprobs(index, result)}
            if isinstance(event, Done):
                yield self.chunk(index, content | loop_field(result), result.finish_reason)
            else:
                yield self.chunk(index, content)

    def whole(self, results: list[Result]) -> Json:
        choices = [
            {"index": i, **self.choice(i, result), **loop_field(result), "finish_reason": result.finish_reason}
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


class ControlFields(Fields):
    """llama.cpp's request to close a running reply's reasoning. The id may be that of any protocol's reply."""

    id: str = Field(min_length=1)
    action: Literal["reasoning_end"]


def _reasoning(text: str) -> Json:
    """Some clients read the reasoning under one name, and some under the other."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


class ChatExchange(ChoicesExchange):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(ChatFields, body)
        super().__init__(body, llm, fields)
        require(isinstance(fields.messages[0], dict), "messages[0] must be an object with a role and content")
        self.prompts = [fields.messages]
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
        return {"content": logprob_entries(self.without_stop_tokens(logprobs), self.llm.tokenizer)}


class TextFields(CommonFields):
    prompt: Any
    logprobs: int | bool = False
    echo: bool = False


class TextExchange(ChoicesExchange):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    chat = False

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(TextFields, body)
        super().__init__(body, llm, fields)
        self.options["logprobs"] = fields.logprobs
        self.echo = fields.echo
        self.has_reply = not (self.echo and self.options["max_tokens"] == 0)

        several = isinstance(fields.prompt, list) and fields.prompt and isinstance(fields.prompt[0], str | list)
        self._given = fields.prompt if several else [fields.prompt]
        most = MAX_ECHOED_CHOICES if self.echo else MAX_CHOICES
        require(len(self._given) * fields.n <= most, f"prompts times n must be at most {most}")
        self._fields = fields
        self._tokenize()
        self._offsets: defaultdict[int, TextOffsets] = defaultdict(lambda: TextOffsets(llm.tokenizer))
        self._echoed: set[int] = set()

    def _tokenize(self) -> None:
        fields, tokenizer = self._fields, self.llm.tokenizer
        prompts, tokens = [], 0
        for given in self._given:
            prompts.append(self.llm.prompter.token_ids(given, self.has_reply))
            tokens += len(prompts[-1])
            if self.echo and self.wants_logprobs:
                alternatives = 0 if fields.logprobs is True else min(fields.logprobs, MAX_TOP_LOGPROBS)
                message = f"echo gives at most {MAX_ECHOED_LOGPROBS} log-probabilities, alternatives included"
                require(tokens * fields.n * (1 + alternatives) <= MAX_ECHOED_LOGPROBS, message)
        self._tokens, self.prompts, self._tokenized_by = prompts, list(prompts), tokenizer
        # Tokens spell the normalized prompt, so only the tokenizer knows their places in the text that is echoed.
        scored_texts = [given for given in self._given if isinstance(given, str) and self.echo and self.wants_logprobs]
        self._prompt_offsets = {text: tokenizer.offsets(text) for text in scored_texts}

    def prepare_choices(self, defaults: Json) -> list[Prepared]:
        if self._tokenized_by is not self.llm.tokenizer:  # the load that this request waited for found other files
            self._tokenize()
        return super().prepare_choices(defaults)

    def prepare(self, prompt: Prompt, options: Json) -> Prepared:
        if not self.has_reply:
            checked(options | {"max_tokens": None})  # the options are unused, but a wrong one is still refused
            return self.llm.prompter.prepare_scoring(cast(list[int], prompt), options["logprobs"])
        prepared = super().prepare(prompt, options)
        scores_prompt = self.echo and self.wants_logprobs
        return replace(prepared, request=replace(prepared.request, scores_prompt=scores_prompt))

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        """An echo is a chunk of its own, once the whole prompt has been scored."""
        if self.stream and self.echo and index not in self._echoed and not isinstance(event, Progress):
            self._echoed.add(index)
            echo = {"text": self._prompt_text(index), "logprobs": self._prompt_logprobs(index, result)}
            yield self.chunk(index, echo)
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
        # Clients find the end of an echo by counting back the tokens that were generated, so an echo lists them all.
        shown = logprobs if self.echo else self.without_stop_tokens(logprobs)
        return _columns(shown, self.llm.tokenizer, self._offsets[index])

    def _prompt_text(self, index: int) -> str:
        given = self._given[index // self.copies]
        return given if isinstance(given, str) else self.llm.tokenizer.decode(given)

    def _prompt_logprobs(self, index: int, result: Result) -> Json | None:
        if not self.wants_logprobs:
            return None
        first = Logprob(self._tokens[index // self.copies][0], 0.0, [])
        spelled = self.spell_logprobs(index, [first, *result.prompt_logprobs])
        spelled["token_logprobs"][0] = spelled["top_logprobs"][0] = None  # nothing predicts the first token
        text = self._prompt_text(index)
        if isinstance(self._given[index // self.copies], str):
            spelled["text_offset"] = self._prompt_offsets[text]
        self._offsets[index].restart_at(len(text))
        return spelled


class TextOffsets:
    """Where each token begins in a choice's text. The tokens that make up one character all begin where it does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def advance(self, token: int) -> int:
        offset = self._characters
        self._characters += len(self._utf8.decode(self._tokenizer.bytes_of(token)))
        return offset

    def restart_at(self, offset: int) -> None:
        self._utf8.reset()
        self._characters = offset


def _columns(logprobs: list[Logprob], tokenizer: Tokenizer, offsets: TextOffsets) -> Json:
    return {
        "tokens": [tokenizer.decode([entry.token]) for entry in logprobs],
        "token_logprobs": [entry.logprob for entry in logprobs],
        "top_logprobs": [_alternatives(entry, tokenizer) for entry in logprobs],
        "text_offset": [offsets.advance(entry.token) for entry in logprobs],
    }


def _alternatives(entry: Logprob, tokenizer: Tokenizer) -> dict[str, float]:
    """The likeliest tokens, and the one that was taken. Parts of characters all read U+FFFD: the likeliest stays."""
    spelled: dict[str, float] = {}
    for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
        spelled.setdefault(tokenizer.decode([token]), logprob)
    return spelled
