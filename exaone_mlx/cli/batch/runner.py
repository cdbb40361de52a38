"""Answers a job's lines. It keeps the engine supplied, while holding only a few lines in memory.

A line in OpenAI's format is read and answered by the server's protocols, with no HTTP. They are imported only for such
a line, since they would nearly double the time that a job takes to start.
"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ...chat.events import Result
from ...chat.options import OPTIONS, require_known, with_defaults
from ...chat.prompter import Prepared, Prompt, is_conversation
from ...config import Json
from ...errors import ExaoneError, require
from ...llm import LLM
from ...runtime.events import Delivery, Inbox, Job, JobGroup
from ...server.access import Refusal, parse_body, status_of
from ...server.fields import common_options, is_known
from .requests import LABELS, RequestLine

if TYPE_CHECKING:
    from ...server.protocol import Exchange

# One job runs and one waits, so a slot that falls free is filled in the next step.
JOBS_PER_SLOT = 2
# Whatever model a line names, the loaded one answers, as on the server.
NOT_OPTIONS = ("messages", "prompt", "model", *LABELS)
# Fields of OpenAI that change no reply, and that the server therefore never looks at.
WITHOUT_EFFECT = ("user", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")


class LineOutcome(NamedTuple):
    request: RequestLine
    fields: Json  # for its line in the output
    results: list[Result]
    error: Exception | None


class RunningLine(NamedTuple):
    request: RequestLine
    exchange: "Exchange | None"  # for a line in OpenAI's format, whose result is its route's response
    group: JobGroup  # with a job for each choice


class LineRunner:
    def __init__(self, llm: LLM, defaults: Json, system_prompt: str | None) -> None:
        self.llm, self.defaults, self.system_prompt = llm, defaults, system_prompt
        self._lines: dict[Job, RunningLine] = {}
        self._inbox = Inbox()

    def run(self, requests: Iterator[RequestLine]) -> Iterator[LineOutcome]:
        """Each line's result or error, as the lines finish."""
        yield from self._top_up(requests)
        while self._lines:
            if outcome := self._take(self._inbox.get()):
                yield outcome
                yield from self._top_up(requests)

    def _top_up(self, requests: Iterator[RequestLine]) -> Iterator[LineOutcome]:
        """Submits lines until the engine has enough. Yields the errors of the lines that cannot be run."""
        enough = JOBS_PER_SLOT * self.llm.settings.decode_concurrency
        while len(self._lines) < enough and (request := next(requests, None)):
            try:
                require(not request.fault, request.fault)
                exchange = self._exchange(request) if request.is_openai else None
                choices = exchange.prepare_choices(self.defaults) if exchange else [self._prepare_plain(request.fields)]
            except Exception as error:  # whatever is wrong with one line, the others go on
                yield _failure(request, error)
                continue
            # Each line is its own group. The scheduler would preempt a larger group to be fair to later lines.
            group = JobGroup(self.llm)
            group.inbox = self._inbox
            group.submit(choices)
            self._lines |= dict.fromkeys(group.jobs, RunningLine(request, exchange, group))

    def _take(self, delivery: Delivery) -> LineOutcome | None:
        """None until the line of this update has ended."""
        line = self._lines.get(delivery.job)
        if line is None:  # the line had ended at a stop string, or with an error
            return None
        try:
            for event in delivery.job.events(delivery.update):
                if line.exchange:  # an exchange builds its response from the events, even if no chunk is sent
                    list(line.exchange.chunks(delivery.choice, event, delivery.job.reply.result))
            if not all(job.reply.done for job in line.group.jobs):
                return None
            outcome = _success(line)
        except Exception as error:
            outcome = _failure(line.request, error)
        line.group.cancel()
        for job in line.group.jobs:
            del self._lines[job]
        return outcome

    def _exchange(self, request: RequestLine) -> "Exchange":
        from ...server.app import PROTOCOLS

        if request.fields["url"] not in PROTOCOLS:
            raise Refusal(404, f'the "url" must be one of {", ".join(PROTOCOLS)}')
        body = parse_body(json.dumps(request.body | {"stream": False}).encode())
        exchange = PROTOCOLS[request.fields["url"]](body, self.llm)
        exchange.prompts = [self._with_system_prompt(prompt) for prompt in exchange.prompts]
        return exchange

    def _prepare_plain(self, fields: Json) -> Prepared:
        """The line's fields are read as the server reads them, but an unknown one is refused."""
        chat = fields.get("messages") is not None
        prompt = fields["messages" if chat else "prompt"]
        if chat:
            require(is_conversation(prompt), '"messages" must be a list like [{"role": "user", "content": "Hello"}]')
        else:
            require(not is_conversation(prompt), '"prompt" must be text or token ids; use "messages"')
        given = {key: _whole(value) for key, value in fields.items() if key not in NOT_OPTIONS and value is not None}
        for name, value in given.items():
            if not is_known(name, value) and name not in WITHOUT_EFFECT:
                require_known("option", name, OPTIONS)
        advice = """a line in OpenAI's format, with a "url" and a "body", whose result can hold"""
        require(given.get("n", 1) == 1, f"n above 1 needs {advice} several replies")
        require(not given.get("echo"), f"echo needs {advice} the prompt")

        # As in Python, a plain prompt ignores the options for thinking, and -1 is a seed like any other.
        if not chat:
            given = {name: value for name, value in given.items() if name not in ("thinking", "thinking_budget")}
        options = common_options(given, chat, self.llm.settings.adapter_path) | {"seed": given.get("seed")}
        return self.llm.prepare(self._with_system_prompt(prompt), **with_defaults(options, self.defaults))

    def _with_system_prompt(self, prompt: Prompt) -> Prompt:
        first = prompt[0] if is_conversation(prompt) else None
        if self.system_prompt and isinstance(first, dict) and first.get("role") not in ("system", "developer"):
            return [{"role": "system", "content": self.system_prompt}, *prompt]
        return prompt


def _whole(value: object) -> object:
    """pandas writes 100.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _success(line: RunningLine) -> LineOutcome:
    results = line.group.results
    if line.exchange:
        fields = _openai_result(line.request, 200, line.exchange.whole(results), error=None)
    else:
        fields = {"text": results[0].text} | results[0].as_dict()
    return LineOutcome(line.request, fields, results, None)


def _failure(request: RequestLine, error: Exception) -> LineOutcome:
    message = str(error) if isinstance(error, ExaoneError) else f"{type(error).__name__}: {error}"
    if not request.is_openai:
        return LineOutcome(request, {"error": message}, [], error)
    from ...server.app import error_body

    # Readers of OpenAI's format look at either the status or `error`, so both tell of a failure.
    body = error_body(str(request.fields.get("url")), error)
    code = body["error"].get("code") or body["error"]["type"]
    fields = _openai_result(request, status_of(error), body, {"code": code, "message": message})
    return LineOutcome(request, fields, [], error)


def _openai_result(request: RequestLine, status: int, body: Json, error: Json | None) -> Json:
    from ...server.protocol import new_id

    return {
        "id": request.fields.get("id", new_id("batch_req_")),
        "custom_id": request.fields.get("custom_id"),
        "response": {"status_code": status, "request_id": new_id("req_"), "body": body},
        "error": error,
    }
