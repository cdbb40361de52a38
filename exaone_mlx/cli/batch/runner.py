"""Keeps the engine supplied with a job's requests, while holding only a few of them in memory."""

import queue
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ...chat.events import Result
from ...chat.options import OPTIONS, logit_bias_from_json, with_defaults
from ...chat.prompter import Prepared, Prompt, is_conversation
from ...config import Json
from ...engine.request import Update
from ...errors import ContextError, ExaoneError, InputError, require
from ...llm import LLM
from ...runtime.events import Job
from .requests import LABELS, Request

if TYPE_CHECKING:
    from ...server.protocol import Exchange
    from .bodies import Bodies

# One runs and one waits, so a slot that falls free is filled in the next step.
JOBS_PER_SLOT = 2
# Whatever model a line names, the loaded one answers, as on the server.
NOT_OPTIONS = ("messages", "prompt", "model", *LABELS)


class Outcome(NamedTuple):
    request: Request
    fields: Json  # for its line in the output
    results: list[Result]
    error: Exception | None


@dataclass
class Task:
    """A line that is being answered."""

    request: Request
    exchange: "Exchange | None" = None  # for a line in OpenAI's format, whose result is its route's response
    jobs: list[Job] = field(default_factory=list)  # one for each choice


class Runner:
    def __init__(self, llm: LLM, defaults: Json, system_prompt: str | None) -> None:
        self.llm, self.defaults, self.system_prompt = llm, defaults, system_prompt
        self._tasks: dict[Job, Task] = {}
        self._updates: queue.SimpleQueue[tuple[Job, Update | Exception]] = queue.SimpleQueue()

    @cached_property
    def _bodies(self) -> "Bodies":
        from .bodies import Bodies  # the server's imports would nearly double the start of a job that needs none

        return Bodies(self.llm, self.defaults, self._with_system_prompt)

    def run(self, requests: Iterator[Request]) -> Iterator[Outcome]:
        """Each request's result or error, as they finish."""
        yield from self._top_up(requests)
        while self._tasks:
            if outcome := self._take_update():
                yield outcome
                yield from self._top_up(requests)

    def _top_up(self, requests: Iterator[Request]) -> Iterator[Outcome]:
        """Yields the requests that cannot be run."""
        room = JOBS_PER_SLOT * self.llm.settings.decode_concurrency - len(self._tasks)
        ready: list[tuple[Task, list[Prepared]]] = []
        while room > 0 and (request := next(requests, None)):
            task = Task(request)
            try:
                choices = self._prepare(task)
            except Exception as error:  # whatever is wrong with one line, the others go on
                yield self._failure(request, error)
                continue
            ready.append((task, choices))
            room -= len(choices)
        # Only one line's choices go `together`. The scheduler would preempt a larger group to be fair to later lines.
        for task, choices in ready:
            with self.llm.worker.together():
                task.jobs = [Job(self.llm, prepared, self._deliver) for prepared in choices]
            self._tasks |= dict.fromkeys(task.jobs, task)

    def _deliver(self, job: Job, update: Update | Exception) -> None:
        self._updates.put((job, update))

    def _take_update(self) -> Outcome | None:
        job, update = self._updates.get()
        task = self._tasks.get(job)
        if task is None:  # the job had ended at a stop string, or with an error
            return None
        try:
            outcome = self._advance(task, job, update)
        except Exception as error:
            outcome = self._failure(task.request, error)
        if outcome:
            for choice in task.jobs:
                choice.cancel()
                del self._tasks[choice]
        return outcome

    def _advance(self, task: Task, job: Job, update: Update | Exception) -> Outcome | None:
        """None until every choice of the line is done."""
        for event in job.events(update):
            if task.exchange:  # an exchange builds its response from the events, even if no chunk is sent
                list(task.exchange.chunks(task.jobs.index(job), event, job.reply.result))
        if not all(choice.reply.done for choice in task.jobs):
            return None
        results = [choice.reply.result for choice in task.jobs]
        if task.exchange:
            return Outcome(task.request, self._bodies.success(task.request, task.exchange, results), results, None)
        return Outcome(task.request, {"text": results[0].text} | results[0].as_dict(), results, None)

    def _failure(self, request: Request, error: Exception) -> Outcome:
        message = str(error) if isinstance(error, ExaoneError) else f"{type(error).__name__}: {error}"
        fields = self._bodies.failure(request, error, message) if request.is_openai else {"error": message}
        return Outcome(request, fields, [], error)

    def _prepare(self, task: Task) -> list[Prepared]:
        request = task.request
        require(not request.fault, request.fault)
        if not request.is_openai:
            return [self._prepare_plain(request.fields)]
        task.exchange, choices = self._bodies.prepare(request.fields["url"], request.body)
        return choices

    def _prepare_plain(self, fields: Json) -> Prepared:
        """Options mean what they do in Python. A line with a field or a value that only `serve` has is its body."""
        if fields.get("messages") is None:
            name, prompt = "prompt", fields["prompt"]
            require(not is_conversation(prompt), '"prompt" must be text or token ids; use "messages"')
        else:
            name, prompt = "messages", fields["messages"]
            require(is_conversation(prompt), '"messages" must be a list like [{"role": "user", "content": "Hello"}]')
        given = {key: _whole(value) for key, value in fields.items() if key not in NOT_OPTIONS and value is not None}
        if not given.keys() <= OPTIONS.keys():
            return self._bodies.prepare_plain(name, prompt, given)
        try:
            options = dict(given)
            if "logit_bias" in options:
                options["logit_bias"] = logit_bias_from_json(options["logit_bias"])
            return self.llm.prepare(self._with_system_prompt(prompt), **with_defaults(options, self.defaults))
        except ContextError:
            raise
        except InputError as refusal:  # of a value such as `max_tokens: -1`, or of one that is wrong
            try:
                return self._bodies.prepare_plain(name, prompt, given)
            except InputError:
                raise refusal from None

    def _with_system_prompt(self, prompt: Prompt) -> Prompt:
        first = prompt[0] if is_conversation(prompt) else None
        if self.system_prompt and isinstance(first, dict) and first.get("role") not in ("system", "developer"):
            return [{"role": "system", "content": self.system_prompt}, *prompt]
        return prompt


def _whole(value: object) -> object:
    """pandas writes 100.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
