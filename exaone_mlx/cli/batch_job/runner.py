"""Keeps the engine supplied with a job's requests, while holding only a few of them in memory."""

import queue
from collections.abc import Iterator

from ...chat.events import Result
from ...chat.options import logit_bias_from_json, with_defaults
from ...chat.prompter import Prepared, is_conversation
from ...config import Json
from ...engine.request import Update
from ...errors import require
from ...jobs import Job
from ...llm import LLM
from .requests import LABELS, Request

# One runs and one waits, so a slot that falls free is filled in the next step.
JOBS_PER_SLOT = 2
# Whatever model a line names, the loaded one answers, as on the server.
NOT_OPTIONS = ("messages", "prompt", "model", *LABELS)

Finished = tuple[Request, Result | Exception]


class Runner:
    def __init__(self, llm: LLM, defaults: Json, system_prompt: str | None) -> None:
        self.llm, self.defaults, self.system_prompt = llm, defaults, system_prompt
        self._jobs: dict[Job, Request] = {}
        self._updates: queue.SimpleQueue[tuple[Job, Update | Exception]] = queue.SimpleQueue()

    def run(self, requests: Iterator[Request]) -> Iterator[Finished]:
        """Each request with its result or its error, as they finish."""
        yield from self._top_up(requests)
        while self._jobs:
            if finished := self._take_update():
                yield finished
                yield from self._top_up(requests)

    def _top_up(self, requests: Iterator[Request]) -> Iterator[Finished]:
        """Yields the requests that cannot be run."""
        room = JOBS_PER_SLOT * self.llm.settings.decode_concurrency - len(self._jobs)
        ready: list[tuple[Request, Prepared]] = []
        while len(ready) < room and (request := next(requests, None)):
            try:
                ready.append((request, self._prepare(request)))
            except Exception as error:  # whatever is wrong with one line, the others go on
                yield request, error
        # Not `together`: the scheduler would pause that group's replies to be fair to the lines that come later.
        for request, prepared in ready:
            job = Job(self.llm, prepared, self._deliver)
            self._jobs[job] = request

    def _deliver(self, job: Job, update: Update | Exception) -> None:
        self._updates.put((job, update))

    def _take_update(self) -> Finished | None:
        job, update = self._updates.get()
        if job not in self._jobs:  # it had ended at a stop string, or with an error
            return None
        try:
            job.events(update)
        except Exception as error:
            job.cancel()
            return self._jobs.pop(job), error
        return (self._jobs.pop(job), job.reply.result) if job.reply.done else None

    def _prepare(self, request: Request) -> Prepared:
        require(not request.fault, request.fault)
        fields = request.fields
        options = with_defaults(_options(fields), self.defaults)

        messages = fields.get("messages")
        if messages is None:
            require(not is_conversation(fields["prompt"]), '"prompt" must be text or token ids; use "messages"')
            return self.llm.prepare(fields["prompt"], **options)
        require(is_conversation(messages), '"messages" must be a list like [{"role": "user", "content": "Hello"}]')
        require(not any(map(_is_missing_its_text, messages)), 'a message from the user has no "content"')
        if self.system_prompt and messages[0].get("role") not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        return self.llm.prepare(messages, **options)


def _options(fields: Json) -> Json:
    options = {name: value for name, value in fields.items() if name not in NOT_OPTIONS}
    for name, value in options.items():
        if isinstance(value, float) and value.is_integer():  # pandas writes 100.0 in a column that has gaps
            options[name] = int(value)
    if options.get("logit_bias") is not None:
        options["logit_bias"] = logit_bias_from_json(options["logit_bias"])
    return options


def _is_missing_its_text(message: object) -> bool:
    """A misspelt key would otherwise have the model answer an empty question on every line."""
    return isinstance(message, dict) and message.get("role") == "user" and message.get("content") is None
