"""The Python API."""

import queue
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import mlx.core as mx

from .chat.events import Done, Event, Result
from .chat.messages import Tool
from .chat.options import ChatOptions, RequestOptions
from .chat.prompter import Prepared, Prompt, Prompter, is_conversation
from .chat.reply import Reply
from .checkpoint.files import DEMO
from .checkpoint.hub import download, local_path
from .config import Json
from .engine.request import Update
from .errors import require
from .startup import Settings, start_engine
from .worker import NextTurn, Worker


class Job:
    """A submitted request. The engine's thread only hands over updates; whoever takes them does the parsing."""

    def __init__(self, llm: "LLM", prepared: Prepared, deliver: Callable[["Job", Update | Exception], None]) -> None:
        self._llm, self._next_turn, self._prompt = llm, prepared.next_turn, prepared.request.prompt
        self.reply = Reply(prepared.parser(), len(prepared.request.prompt))
        self._id = llm.worker.submit(prepared.request, partial(deliver, self))

    def events(self, update: Update | Exception) -> list[Event]:
        if self.reply.done:
            return []
        if isinstance(update, Exception):
            raise update
        events = self.reply.feed(update)
        if self.reply.done:
            if not update.finish_reason:
                self._llm.worker.cancel(self._id)
            if self._next_turn and self._llm.settings.read_ahead:
                self._llm.worker.read_when_idle(NextTurn(self._prompt, partial(self._next_turn, self.reply.result)))
        return events

    def cancel(self) -> None:
        if not self.reply.done:
            self._llm.worker.cancel(self._id)


class Stream:
    """The events of one or more replies. Closing or dropping it cancels them.

    Not a generator, which Ctrl-C would end for good, and which another thread cannot close.
    """

    def __init__(self, llm: "LLM", requests: Sequence[Prepared]) -> None:
        updates: queue.SimpleQueue[tuple[Job, Update | Exception] | None] = queue.SimpleQueue()
        with llm.worker.together():
            self.jobs = [Job(llm, prepared, lambda *delivery: updates.put(delivery)) for prepared in requests]
        self.cancel = weakref.finalize(self, self._cancel, self.jobs)
        self._updates = updates
        self._events: deque[Event] = deque()
        self._unfinished = len(self.jobs)
        self._closed = False

    @staticmethod
    def _cancel(jobs: list[Job]) -> None:
        for job in jobs:
            job.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not self._closed:
            if self._events:
                return self._events.popleft()
            if not self._unfinished:
                break
            if delivery := self._updates.get():
                self._take(*delivery)
        raise StopIteration

    def _take(self, job: Job, update: Update | Exception) -> None:
        try:
            events = job.events(update)
        except Exception:
            self.close()
            raise
        self._unfinished -= sum(isinstance(event, Done) for event in events)
        self._events += events

    def close(self) -> None:
        self._closed = True
        self.cancel()
        self._updates.put(None)  # wakes a thread that waits for an event

    def results(self) -> list[Result]:
        try:
            for _ in self:
                pass
        finally:
            self.close()
        return [job.reply.result for job in self.jobs]


class LLM:
    """A loaded model. Any thread may call it, and calls that overlap are batched."""

    def __init__(self, model: str | Path | None, settings: Settings) -> None:
        folder = download(model)
        self.is_demo = folder.path == DEMO
        self.name = "demo" if self.is_demo else folder.path.resolve().name if local_path(model) else str(model)
        self.config, self.settings = folder.config, settings
        self.prompter = Prompter(folder)
        self.tokenizer = self.prompter.tokenizer
        self.worker = Worker(partial(start_engine, folder, self.tokenizer, settings))
        if self.worker.ranks and self.worker.ranks.rank:
            # Only rank 0 runs the caller's program; the others serve it until it ends.
            self.worker.thread.join()
            raise SystemExit(0)
        # What this machine can hold: the model's context, or less if memory is short.
        self.context_length = self.worker.engine.context_length
        self.prompter.context = self.context_length
        self.close = weakref.finalize(self, self.worker.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompt: str | Sequence[int], **options: Unpack[RequestOptions]) -> Result:
        """Continue text or token ids, with no chat template."""
        require(not is_conversation(prompt), "generate takes text or token ids; use chat for messages")
        return self.stream(prompt, **options).results()[0]

    def chat(
        self, messages: Sequence[Json], tools: Sequence[Tool] | None = None, **options: Unpack[ChatOptions]
    ) -> Result:
        require(is_conversation(messages), 'chat takes a list of messages like {"role": "user", "content": "Hello"}')
        return self.stream(messages, tools=tools, **options).results()[0]

    def stream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Stream:
        """Progress, Reasoning, Text and ToolCall events, and then Done."""
        return Stream(self, [self.prepare(prompt, **options)])

    def generate_batch(self, prompts: Sequence[Prompt], **options: Unpack[RequestOptions]) -> list[Result]:
        require(isinstance(prompts, list | tuple), "generate_batch takes a list of prompts")
        return Stream(self, [self.prepare(prompt, **options) for prompt in prompts]).results()

    def logits(self, token_ids: Sequence[int]) -> mx.array:
        """Float32, [tokens, vocabulary]."""
        return self.worker.logits(self.prompter.token_ids(token_ids))

    def prepare(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Prepared:
        """Check and tokenize a request without running it."""
        return self.prompter.prepare(prompt, options)

    @property
    def running_sequences(self) -> int:
        return len(self.worker.engine.running)

    def wait_until_idle(self) -> None:
        """Block until every request, and all reading ahead, has finished."""
        self.worker.wait_until_idle()


def load(model: str | Path | None = None, **settings: Any) -> LLM:
    """Load a folder or a Hugging Face id; with neither, the bundled toy model. See `Settings`."""
    unknown = settings.keys() - {field.name for field in fields(Settings)}
    require(not unknown, f"unknown setting: {', '.join(sorted(unknown))}")
    return LLM(model, Settings(**{name: value for name, value in settings.items() if value is not None}))
