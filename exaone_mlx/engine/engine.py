"""The one loop. A step schedules a pass, launches it, and reads back what was sampled."""

import math
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..errors import ExaoneError
from ..model.cache import Cache
from ..model.runner import Span
from .request import NOT_A_NUMBER, Logprob, Priority, Request
from .sampling import read_logprobs
from .scheduler import Scheduler
from .sequence import Listener, Phase, Sequence
from .step import Stepper
from .work import Pass, Work

DISK_POLL_SECONDS = 0.002


class Engine:
    def __init__(
        self, stepper: Stepper, scheduler: Scheduler, context_length: int, grammar_vocabulary: Callable[[], Any]
    ) -> None:
        self.stepper, self.model, self.speculator = stepper, stepper.model, stepper.speculator
        self.scheduler, self.caches = scheduler, scheduler.caches
        self.context_length, self._grammar_vocabulary = context_length, grammar_vocabulary
        self._sequences: dict[int, Sequence] = {}  # every sequence that is waiting or running, by id
        self._in_flight: Pass | None = None

    @property
    def running(self) -> list[Sequence]:
        return self.scheduler.running

    @property
    def busy(self) -> bool:
        disk = self.caches.disk
        return bool(self._sequences or self._in_flight or (disk and disk.busy))

    def submit(self, id: int, request: Request, listener: Listener) -> None:
        sequence = Sequence(id, request, listener)
        assert sequence.max_length <= self.context_length, "a sequence alone always has room"
        if request.fork:
            sequence.leader = self._sequences.get(request.fork.leader)
        self._sequences[id] = sequence
        self.scheduler.add(sequence)

    def cancel(self, id: int) -> None:
        if sequence := self._sequences.get(id):
            sequence.report(finish_reason="cancelled")
            self._finish(sequence)

    def answer_now(self, id: int) -> None:
        if sequence := self._sequences.get(id):
            sequence.must_answer = True

    def close(self) -> None:
        for id in list(self._sequences):
            self.cancel(id)
        if self.caches.disk:
            self.caches.disk.close()
        self.caches.tree.clear()

    def step(self, now: float) -> None:
        """`now` is the only clock that the engine sees, so ranks that share it decide alike."""
        self.speculator.stop_clock(now)

        # 1. Schedule.
        rearranged = self._rearrange()
        works = self.scheduler.plan(self.speculator.plan(self.scheduler.decoding))
        earlier, self._in_flight = self._in_flight, None
        if not works:
            if earlier:
                self._read_back(earlier)
            else:
                time.sleep(DISK_POLL_SECONDS)  # only the disk's thread has work
            return

        # 2. Launch.
        current = self.stepper.launch(works)

        # 3. Read back. A pass with nothing to verify stays in flight, and the next is built while the device samples.
        if earlier:
            self._read_back(earlier)
        for work in works:
            if work.is_prefill:
                self.caches.after_prefill(work.sequence, work.span.position)
        if current.only_decodes and all(map(self._can_run_ahead, works)):
            self._in_flight = current
        else:
            self._read_back(current)

        # The speculator learns its costs only from steps whose time is that of one decoding pass.
        waited_for_one_pass = bool(earlier) == bool(self._in_flight)
        all_go_on = all(work.sequence.phase is Phase.DECODE for work in works)
        if current.only_decodes and waited_for_one_pass and all_go_on and not rearranged:
            self.speculator.start_clock(current, now)

    def fail_running(self, error: Exception) -> None:
        """After an error inside a pass, no cache that it touched can be trusted."""
        self._in_flight = None
        self.caches.tree.clear()
        for sequence in list(self.running):
            self._fail(sequence, error)

    def logits(self, tokens: list[int]) -> mx.array:
        layout, scheduler = self.caches.layout, self.scheduler
        self.caches.evict(extra=layout.bytes_for(len(tokens)))
        cache, pieces = Cache(layout, len(tokens)), []
        while (start := cache.length) < len(tokens):
            chunk = tokens[start : start + scheduler.chunk_at(start, scheduler.attention_budget)]
            hidden = self.stepper.runner.trunk(mx.array(chunk, mx.uint32), [Span(cache.layers, start, len(chunk))])
            pieces.append(self.model.head(hidden).astype(mx.float32))
            mx.eval(pieces[-1])
            cache.length += len(chunk)
        logits = mx.concatenate(pieces)
        mx.eval(logits)
        return logits

    def _rearrange(self) -> bool:
        """Grow, preempt and admit. Returns whether there was any of that to do."""
        scheduler = self.scheduler
        for sequence in list(self.running):
            if sequence.phase is Phase.LOADING and self.caches.has_loaded(sequence):
                self.caches.begin_prefill(sequence)
                self._start_prefill(sequence)
        if not scheduler.must_rearrange():
            return False
        if earlier := self._in_flight:
            self._in_flight = None
            self._read_back(earlier)
        scheduler.make_room_to_grow()
        while admitted := scheduler.next_to_admit():
            self._admit(admitted)
        return True

    def _admit(self, sequence: Sequence) -> None:
        if sequence.request.priority is Priority.BACKGROUND and self.caches.has_computed(sequence.tokens):
            self._finish(sequence)  # a request that went ahead of it has done its work
            return
        if not sequence.is_prepared:
            try:
                sequence.prepare(self.model.config.vocab_size, self._grammar_vocabulary)
            except Exception as error:  # such as a grammar that does not compile: only this request fails
                self._fail(sequence, error)
                return
        limits = [observer.reusable_tokens(sequence) for observer in self.stepper.observers]
        self.scheduler.admit(sequence, reusable=min(limits, default=len(sequence.tokens)))
        if sequence.phase is Phase.PREFILL:
            self._start_prefill(sequence)

    def _start_prefill(self, sequence: Sequence) -> None:
        if sequence.cached is None:  # it is set once: a preempted sequence finds its own tokens in the cache
            sequence.cached = sequence.cache.length
        self._after_chunk(sequence)

    def _after_chunk(self, sequence: Sequence) -> None:
        if not sequence.uncomputed:  # only a request for no tokens ends without a sample
            sequence.report(finish_reason="length")
            self._finish(sequence)
        elif not sequence.generated:  # after a preemption, the caller sees nothing but a gap
            sequence.report()

    def _can_run_ahead(self, work: Work) -> bool:
        return not work.draft.length and work.sequence.can_run_ahead and not self.speculator.will_draft(work)

    def _read_back(self, done: Pass) -> None:
        """The step's one wait for the device. Observers come after the wait, when the pass has freed its memory."""
        mx.eval(done.results)
        if done.hidden is not None:
            for observer in self.stepper.observers:
                observer.observe(done.works, done.hidden)
        sampled = done.samples.tokens.tolist() if done.samples else []
        confidence = done.samples.confidence.tolist() if done.samples else []
        first = 0
        for work in done.works:
            sequence, rows = work.sequence, slice(first, first + work.sampled)
            first += work.sampled
            if sequence.phase is Phase.FINISHED:
                continue
            if work.sampled and work.end != len(sequence.tokens):
                continue  # this pass ran ahead on a token that was replaced to close the reasoning
            if not work.sampled:
                self._after_chunk(sequence)
                continue
            try:
                self._accept(work, sampled[rows], confidence[rows])
            except ExaoneError as error:
                self._fail(sequence, error)

    def _accept(self, work: Work, sampled: list[int], confidence: list[float]) -> None:
        """Drafts stand while they equal the samples; the first sample that differs replaces its draft."""
        sequence = work.sequence
        drafts = work.drafts.tolist() if work.draft.on_device else work.draft.known
        accepted = next((i for i, draft in enumerate(drafts) if draft != sampled[i]), len(drafts))
        sampled = sampled[: accepted + 1]
        if any(map(math.isnan, confidence[: accepted + 1])):
            raise ExaoneError(NOT_A_NUMBER)

        added, kept, reason = sequence.extend(sampled)
        # Forget the rows of rejected drafts. A later pass that is in flight stays, unless its input token was dropped.
        is_next_in_flight = sequence.cache.length > work.end
        if not is_next_in_flight or kept < len(sampled):
            sequence.cache.length, sequence.pending = work.end + min(accepted, kept), None
        sequence.phase = Phase.DECODE
        sequence.report(
            tokens=added,
            logprobs=_logprobs(work, added, kept),
            drafted=len(drafts),
            accepted=min(accepted, kept),
            finish_reason=reason,
        )
        if reason:
            self._finish(sequence)
        else:
            self.caches.after_decode(sequence)
            self.speculator.learn(work, sampled)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        sequence.listener(error)
        self._finish(sequence, keep=False)

    def _finish(self, sequence: Sequence, keep: bool = True) -> None:
        self._sequences.pop(sequence.id, None)
        self.scheduler.finish(sequence, keep and sequence.request.is_continued)


def _logprobs(work: Work, added: list[int], sampled: int) -> list[Logprob]:
    if not work.logprobs:
        return []
    drawn = read_logprobs(work.logprobs)[: min(sampled, len(added))]
    certain = [Logprob(token, 0.0, []) for token in added[sampled:]]  # the engine wrote these tokens
    return drawn + certain
