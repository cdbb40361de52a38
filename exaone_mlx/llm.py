"""The Python API."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, Protocol, Unpack

import mlx.core as mx

from .chat.events import Result
from .chat.messages import Tool
from .chat.options import ChatOptions, RequestOptions, checked
from .chat.prompter import Prepared, Prompt, is_conversation
from .config import Json
from .errors import InputError, require
from .runtime import perplexity
from .runtime.events import Stream
from .runtime.loaded import LoadedModel
from .runtime.perplexity import Score
from .settings import Settings

SettingsKeywords = ParamSpec("SettingsKeywords")
NOT_FOR_MESSAGES = "generate takes text or token ids; use chat for messages"
ONLY_FOR_MESSAGES = 'chat takes a list of messages like {"role": "user", "content": "Hello"}'


class LLM(LoadedModel):
    """A loaded model. Any thread may call it, and calls that overlap are batched."""

    def generate(self, prompt: str | Sequence[int], **options: Unpack[RequestOptions]) -> Result:
        """Continue text or token ids, with no chat template."""
        require(not is_conversation(prompt), NOT_FOR_MESSAGES)
        return Stream(self, [self.prepare(prompt, **options)]).results()[0]

    def chat(
        self, messages: Sequence[Json], tools: Sequence[Tool] | None = None, **options: Unpack[ChatOptions]
    ) -> Result:
        require(is_conversation(messages), ONLY_FOR_MESSAGES)
        return Stream(self, [self.prepare(messages, tools=tools, **options)]).results()[0]

    async def agenerate(self, prompt: str | Sequence[int], **options: Unpack[RequestOptions]) -> Result:
        """As `generate`. Cancelling the task stops the reply."""
        require(not is_conversation(prompt), NOT_FOR_MESSAGES)
        return (await self.stream(prompt, **options).aresults())[0]

    async def achat(
        self, messages: Sequence[Json], tools: Sequence[Tool] | None = None, **options: Unpack[ChatOptions]
    ) -> Result:
        """As `chat`. Cancelling the task stops the reply."""
        require(is_conversation(messages), ONLY_FOR_MESSAGES)
        return (await self.stream(messages, tools=tools, **options).aresults())[0]

    def stream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Stream:
        """Progress, Reasoning, Text and ToolCall events, and then Done, for `for` or `async for`.

        Within an event loop this returns at once, and a bad prompt raises its error in the place of the first event.
        """
        if loop := _running_loop():
            return Stream.beside_loop(self, partial(self.prepare, _as_it_is_now(prompt), **options), loop)
        return Stream(self, [self.prepare(prompt, **options)])

    def generate_batch(self, prompts: Sequence[Prompt], **options: Unpack[RequestOptions]) -> list[Result]:
        require(isinstance(prompts, list | tuple), "generate_batch takes a list of prompts")
        self.prompter.sampling_for(checked(options))  # a bad option is not the fault of the first prompt
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self.prepare(prompt, **options))
            except InputError as error:
                error.args = (f"prompts[{index}]: {error}",)
                raise
        return Stream(self, requests).results()

    def score(
        self,
        text: str | Sequence[int],
        *,
        window: int | None = None,
        stride: int | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Score:
        """The log-probability of each token of a text or of token ids, and the perplexity.

        A text longer than `window` (by default the context) is scored in windows that each add `stride` tokens
        (by default half of one). `progress` is told how many tokens have been scored, and of how many.
        """
        return perplexity.score(self, text, window, stride, progress)

    def logits(self, token_ids: Sequence[int]) -> mx.array:
        """Float32, [tokens, vocabulary]."""
        return self.worker.logits(self.prompter.token_ids(token_ids))

    def prepare(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Prepared:
        """Check and tokenize a request without running it."""
        return self.prompter.prepare(prompt, options)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _as_it_is_now(prompt: Prompt) -> Any:
    """A copy, for a caller who adds the reply to its messages while they are still being tokenized."""
    if is_conversation(prompt):
        return [copy.copy(message) for message in prompt]
    return copy.copy(prompt)


class Loader(Protocol[SettingsKeywords]):
    def __call__(
        self, model: str | Path | None = None, *_: SettingsKeywords.args, **settings: SettingsKeywords.kwargs
    ) -> LLM: ...


def _keywords_of(_: Callable[SettingsKeywords, Settings]) -> Callable[[Callable[..., LLM]], Loader[SettingsKeywords]]:
    """Shows editors and type checkers the fields of `Settings` as a function's keywords, with no second list."""
    return lambda function: function


@_keywords_of(Settings)
def load(model: str | Path | None = None, **settings: Any) -> LLM:
    """Load a folder or a Hugging Face id; with neither, the bundled toy model. See `Settings`."""
    return LLM(model, Settings.from_keywords(settings))
