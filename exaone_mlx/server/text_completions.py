"""OpenAI's text completions, which can also echo a prompt with its log-probabilities."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from ..chat.events import Done, Event, Progress, Result, Text
from ..chat.options import checked
from ..chat.prompter import Prepared, Prompt
from ..chat.tokenizer import Tokenizer
from ..config import Json
from ..engine.request import MAX_TOP_LOGPROBS, Logprob
from ..errors import require
from ..llm import LLM
from .access import MAX_CHOICES
from .completions import Choices, CommonFields
from .protocol import validated

MAX_ECHOED_CHOICES = 128  # a benchmark sends many at once, and none of them runs for long
MAX_ECHOED_LOGPROBS = 2**21


class TextFields(CommonFields):
    prompt: Any
    logprobs: int | bool = False
    echo: bool = False


class Completion(Choices):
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
        self._tokens = self._tokenize(fields)
        self.prompts = list(self._tokens)
        # Tokens spell the normalized prompt, so only the tokenizer knows their places in the text that is echoed.
        scored_texts = [given for given in self._given if isinstance(given, str) and self.echo and self.wants_logprobs]
        self._prompt_offsets = {text: llm.tokenizer.offsets(text) for text in scored_texts}
        self._offsets: defaultdict[int, TextOffsets] = defaultdict(lambda: TextOffsets(llm.tokenizer))
        self._echoed: set[int] = set()

    def _tokenize(self, fields: TextFields) -> list[list[int]]:
        prompts, tokens = [], 0
        for given in self._given:
            prompts.append(self.llm.prompter.token_ids(given, self.has_reply))
            tokens += len(prompts[-1])
            if self.echo and self.wants_logprobs:
                alternatives = 0 if fields.logprobs is True else min(fields.logprobs, MAX_TOP_LOGPROBS)
                message = f"echo gives at most {MAX_ECHOED_LOGPROBS} log-probabilities, alternatives included"
                require(tokens * fields.n * (1 + alternatives) <= MAX_ECHOED_LOGPROBS, message)
        return prompts

    def prepare(self, prompt: Prompt, options: Json) -> Prepared:
        if not self.has_reply:
            checked(options | {"max_tokens": None})  # unused, but a wrong one is still refused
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
        # Clients find the end of an echo by counting back the tokens that were generated, so there all of them count.
        shown = logprobs if self.echo else self.without_stop_tokens(logprobs)
        return columns(shown, self.llm.tokenizer, self._offsets[index])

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


def columns(logprobs: list[Logprob], tokenizer: Tokenizer, offsets: TextOffsets) -> Json:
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
