"""Runs tasks through the batched engine, and keeps the hidden states that it computes on the way."""

import itertools
import logging
import queue
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from ..chat.messages import normalize_messages
from ..chat.prompter import Prompter
from ..engine.request import Request, Update
from ..engine.sequence import Sequence
from ..engine.work import Work
from ..errors import ContextError, InputError
from ..llm import LLM
from .prompts import Task, is_held_out
from .unroll import CONTEXT_ROWS, DEPTH
from .workspace import STATE_TYPE, Example, Examples

log = logging.getLogger(__name__)
REPLY_TOKENS = 1024  # many short replies teach more than a few long ones
THINKING_TOKENS = 640  # so that the answer after the reasoning is seen too
REPLIES_PER_PROMPT = 4  # at most, when prompts run out before the time does
GIVEN_TOKENS = 8192  # of a conversation that is already answered, only this many are kept, from its end
POLL_SECONDS = 0.5


class Recording:
    """A request that is running, and its states so far."""

    def __init__(self, number: int, task: Task, held_out: bool, request: Request, width: int) -> None:
        self.number, self.held_out = number, held_out
        self.task, self.request = task, request
        length = len(request.prompt)
        # The first position that is drafted from, and the first whose state is kept as its context.
        self.first = length - 1 if task.wants_reply else max(0, length - GIVEN_TOKENS)
        self.kept_from = max(0, self.first - CONTEXT_ROWS)
        self.states = np.empty((length + request.max_tokens - self.kept_from, width), STATE_TYPE)
        self.job = 0
        self.computed = 0  # positions whose states are final
        self.reply: list[int] = []

    @property
    def thinks(self) -> bool:
        prompt = self.task.prompt
        if self.task.wants_reply or isinstance(prompt, str):
            return self.request.thinking is not None  # a template may have no thinking mode
        return bool(prompt[-1].get("reasoning_content"))

    def write(self, position: int, states: np.ndarray) -> None:
        """The rows of rejected drafts are overwritten by the next pass."""
        offset = self.kept_from
        start = max(position, offset)
        end = min(position + len(states), offset + len(self.states))
        if start < end:
            self.states[start - offset : end - offset] = states[start - position : end - position]


class Collector:
    def __init__(self, llm: LLM, examples: Examples) -> None:
        self._llm, self._examples = llm, examples
        self._running: dict[int, Recording] = {}  # by number, which is also the request's seed
        self._updates: queue.SimpleQueue[tuple[Recording, Update | Exception]] = queue.SimpleQueue()
        self.tokens = sum(example.drafted_rows for example in examples.all)  # how many can be drafted from
        llm.worker.engine.stepper.observers.append(self)

    def run(self, tasks: list[Task], max_bytes: int, should_stop: Callable[[], bool]) -> None:
        """Collect until the tasks or `max_bytes` run out, or `should_stop`. Unfinished replies are kept too."""
        waiting = self._recordings(tasks)
        try:
            while not should_stop():
                self._fill_batch(waiting, max_bytes)
                if not self._running:
                    break
                self._take_updates()
        finally:
            for recording in list(self._running.values()):
                self._llm.worker.cancel(recording.job)
                self._keep(recording)

    def _recordings(self, tasks: list[Task]) -> Generator[Recording, None, None]:
        """Every task once, and then again those that would get another reply. A resumed run skips what it has."""
        done = {example.number for example in self._examples.all}
        samples_differ = self._llm.prompter.sampling.get("temperature") != 0
        for repeat, (index, task) in itertools.product(range(REPLIES_PER_PROMPT), enumerate(tasks)):
            number = repeat * len(tasks) + index
            is_new_text = repeat == 0 or (task.wants_reply and samples_differ)
            if number in done or not is_new_text:
                continue
            if task.thinking is None:
                # In pairs, since held-out tasks all have odd indices, and need both modes too.
                task = replace(task, thinking=(index // 2 + repeat) % 2 == 0)
            try:
                request = make_request(self._llm.prompter, task, seed=number)
            except ContextError as error:
                if repeat == 0:
                    log.warning("Leaving out %s: %s", task.origin, error)
                continue
            yield Recording(number, task, is_held_out(index), request, self._llm.config.hidden_size)

    def _fill_batch(self, waiting: Generator[Recording, None, None], max_bytes: int) -> None:
        free_slots = self._llm.settings.decode_concurrency - len(self._running)
        for recording in itertools.islice(waiting, free_slots):
            promised = sum(running.states.nbytes for running in self._running.values())
            if self._examples.nbytes + promised + recording.states.nbytes > max_bytes:
                waiting.close()
                return
            self._running[recording.number] = recording
            recording.job = self._llm.worker.submit(recording.request, partial(self._deliver, recording))

    def _deliver(self, recording: Recording, update: Update | Exception) -> None:
        self._updates.put((recording, update))

    def _take_updates(self) -> None:
        try:
            recording, update = self._updates.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        if isinstance(update, Exception):
            del self._running[recording.number]
            raise update
        if update.tokens:
            # Every earlier token has been run, and so have the accepted drafts.
            computed = len(recording.request.prompt) + len(recording.reply) + update.accepted
            self.tokens += computed - max(recording.computed, recording.first + 1)
            recording.computed = computed
        recording.reply += update.tokens
        if update.finish_reason:
            self._keep(recording)

    # The engine's thread calls these three, as it does for any `Observer`.

    def reusable_tokens(self, sequence: Sequence) -> int:
        return 0

    def wants(self, work: Work) -> bool:
        return True

    def observe(self, works: list[Work], hidden: mx.array) -> None:
        states = np.array(hidden.astype(mx.float16))
        row = 0
        for work in works:
            if recording := self._running.get(work.sequence.request.seed):
                recording.write(work.span.position, states[row : row + work.span.rows])
            row += work.span.rows

    def _keep(self, recording: Recording) -> None:
        del self._running[recording.number]
        task, start = recording.task, recording.kept_from
        tokens = (recording.request.prompt + recording.reply)[start : recording.computed]
        example = Example(
            number=recording.number,
            rows=len(tokens),
            first=recording.first - start,
            position=start,
            seed=recording.request.seed,
            held_out=recording.held_out,
            language=task.language,
            thinking=recording.thinks,
        )
        if example.drafted_rows >= DEPTH:
            self._examples.add(example, tokens, recording.states[: example.rows])


def make_request(prompter: Prompter, task: Task, seed: int) -> Request:
    try:
        if task.wants_reply:
            options = {"max_tokens": REPLY_TOKENS, "thinking": task.thinking, "thinking_budget": THINKING_TOKENS}
            return prompter.prepare(task.prompt, options | {"tools": task.tools or None, "seed": seed}).request
        if isinstance(task.prompt, str):
            markup = prompter.tokenizer.shield(task.prompt)
        else:
            markup = prompter.template.render(normalize_messages(task.prompt), task.tools, {}, reply=False)
        return prompter.prepare(markup, {"max_tokens": 1, "seed": seed}).request
    except ContextError:
        raise
    except InputError as error:
        raise InputError(f"{task.origin}: {error}") from None
