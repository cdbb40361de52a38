"""The log, the Prometheus metrics and the health check. They hold numbers, and never the text of a request."""

import itertools
import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ..chat.events import Progress, Result, Stats
from ..errors import CheckpointError
from ..llm import LLM
from ..streaming.experts import reader_of
from ..support.units import format_bytes
from .access import quoted, status_of
from .fields import KNOWN_FIELDS

log = logging.getLogger(__name__)
PROGRESS_SECONDS = 5
CLIENT_LEFT = 499  # nginx's status for it
# An error's message may quote the request, so the log takes from it only the name of a field.
FIELDS = {
    *KNOWN_FIELDS,
    *("body", "input", "instructions", "messages", "prompt", "system", "output_config", "schema"),
    *("background", "conversation", "previous_response_id"),
}
FIELD = re.compile(rf"\b({'|'.join(map(re.escape, sorted(FIELDS, reverse=True)))})\b(\[\d{{1,6}}\])?")
QUOTATION_MARK = re.compile(r"""[:"]|\B'""")
COUNTED = ("prompt_tokens", "cached_tokens", "generated_tokens", "drafted", "accepted")  # fields of `Stats`
_request_numbers = itertools.count(1)


class Activity:
    """One request, from its arrival to its line in the log."""

    def __init__(self, method: str, path: str) -> None:
        self.name = f"#{next(_request_numbers)} {method} {quoted(path)}"
        self.routine = method != "POST"  # health checks and metrics would drown the rest
        self.status = CLIENT_LEFT  # until a response starts
        self._cause = ""  # of a failure
        self.results: list[Result] = []  # so far, one for each choice
        self._prefills: dict[int, Progress] = {}
        self._started = self._progress_logged = time.perf_counter()

    @property
    def prefill(self) -> Progress | None:
        """The sum over the choices. None before any choice has started, and after all have been prefilled."""
        parts = self._prefills.values()
        read, total = sum(part.read for part in parts), sum(part.total for part in parts)
        return Progress(read, total, sum(part.cached for part in parts)) if read < total else None

    def note_progress(self, choice: int, progress: Progress) -> None:
        self._prefills[choice] = progress
        now, prefill = time.perf_counter(), self.prefill
        if prefill and now - self._progress_logged >= PROGRESS_SECONDS:
            self._progress_logged = now
            log.info("%s: prefill %d of %d tokens (%d cached)", self.name, prefill.read, prefill.total, prefill.cached)

    def fail(self, error: Exception) -> None:
        self._cause = _cause_of(error)
        if isinstance(error, CheckpointError):  # a file cannot be read, which is no fault in the code
            log.error("%s", error)
        elif status_of(error) == 500:
            log.error("a request failed", exc_info=error)

    def finish(self) -> None:
        parts = _describe(self.results) if self.results else []
        if self._cause:
            parts.append(self._cause)
        parts.append(f"{time.perf_counter() - self._started:.2f} s")
        is_expected = self.status < 400 or self.status == 503  # as from /health, which is polled during a load
        level = logging.DEBUG if self.routine and is_expected else logging.INFO
        log.log(level, "%s %d: %s", self.name, self.status, "; ".join(parts))


def _cause_of(error: Exception) -> str:
    if status_of(error) in (401, 403):  # these quote only a Host or an Origin
        return str(error)
    own_words = QUOTATION_MARK.split(str(error), maxsplit=1)[0]
    field = FIELD.search(own_words) if status_of(error) == 400 else None
    return f"{type(error).__name__} in {field[0]}" if field else type(error).__name__


def _describe(results: list[Result]) -> list[str]:
    """Tokens are summed over the choices, and speeds are their means."""
    stats = [result.stats for result in results]
    prompt = f"prompt {sum(s.prompt_tokens for s in stats)} tokens, {sum(s.cached_tokens for s in stats)} cached"
    reply = f"reply {sum(s.generated_tokens for s in stats)} tokens"
    if finished := [result.stats for result in results if result.finish_reason]:
        prompt += f", {fmean(s.prompt_tokens_per_second for s in finished):.0f} tok/s"
        reply += f", {fmean(s.tokens_per_second for s in finished):.1f} tok/s"
    parts = [prompt, reply]
    if drafted := sum(s.drafted for s in stats):
        parts.append(f"{sum(s.accepted for s in stats) / drafted:.0%} of {drafted} drafts accepted")
    if any(result.loop_ended for result in results):
        parts.append("a loop in the reasoning was ended")
    reasons = {result.finish_reason or "cancelled" for result in results}
    return [*parts, ", ".join(sorted(reasons))]


@contextmanager
def logging_load(llm: LLM) -> Iterator[None]:
    """Logs how far the load has come, every few seconds while this block runs."""
    ended, progress = threading.Event(), llm.progress

    def report() -> None:
        while not ended.wait(PROGRESS_SECONDS):
            if progress.total:
                log.info("Loading %s: %s of %s", llm.name, format_bytes(progress.loaded), format_bytes(progress.total))

    threading.Thread(target=report, name="exaone-mlx-progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


class ExpertTraffic(Collector):
    """Reports the totals of the expert reader, since replies that run together share their reads."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[CounterMetricFamily]:
        traffic = self._llm.expert_traffic  # each load has its own
        if traffic is None:
            return
        yield CounterMetricFamily("exaone_expert_hits", "Experts that a pass found in memory", traffic.hits)
        yield CounterMetricFamily("exaone_expert_misses", "Experts that a pass had to read", traffic.misses)
        yield CounterMetricFamily("exaone_expert_read_bytes", "Read from the disk", traffic.bytes_read)
        yield CounterMetricFamily("exaone_expert_wait_seconds", "Spent waiting for the disk", traffic.seconds_waited)


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(ExpertTraffic(llm))
        own: dict[str, Any] = {"namespace": "exaone", "registry": self.registry}
        self.requests = Counter("requests", "Requests answered, by status", ["status"], **own)
        self.tokens = Counter("tokens", "Tokens, by kind", ["kind"], **own)
        self.active = Gauge("active_replies", "Replies running or waiting", **own)
        self.sequences = Gauge("engine_sequences", "Sequences that the engine is running", **own)
        self.prefill = Gauge("prefill_remaining_tokens", "Of the prompts that are being prefilled", **own)
        self.memory = Gauge("memory_bytes", "Held by weights and caches", **own)
        buckets = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
        self.first_token = Histogram("first_token_seconds", "Time to first token", buckets=buckets, **own)

    def record(self, stats: Stats) -> None:
        for name in COUNTED:
            self.tokens.labels(name.removesuffix("_tokens")).inc(getattr(stats, name))
        if stats.generated_tokens:
            self.first_token.observe(stats.time_to_first_token)


class Health:
    """Whether a request could be answered now, by one load of the model."""

    def __init__(self, llm: LLM) -> None:
        self._engine_thread = llm.worker.thread
        self._reader = reader_of(llm.worker.engine.model)
        self._logged: str | None = None

    def problem(self) -> str | None:
        """May wait for a disk. The problem is logged when it begins, since /health needs no key and names no file."""
        problem = None if self._engine_thread.is_alive() else "the engine has stopped"
        try:
            if self._reader:
                self._reader.check_files()
        except CheckpointError as error:
            problem = str(error)
        if problem and problem != self._logged:
            log.error("%s", problem)
        self._logged = problem
        return problem
