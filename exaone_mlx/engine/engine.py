"""The one loop. A step schedules a pass, launches it, and settles what was sampled."""

import math
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..errors import ExaoneError
from ..model.cache import Cache
from ..model.network import Model
from ..model.spans import Span
from .request import Kind, Logprob, Request
from .sampling import read_logprobs
from .scheduler import Scheduler
from .scoring import score_prompts
from .sequence import Listener, Phase, Sequence
from .speculate.costs import Shape
from .speculate.mtp import guess_at
from .step import Stepper
from .work import Pass, Work

DISK_POLL_SECONDS = 0.002
NOT_A_NUMBER = "the model produced NaN: its weights are damaged, or too large for float16"


class Engine:
    def __init__(
        self, model: Model, scheduler: Scheduler, context_length: int, grammar_vocabulary: Callable[[], Any]
    ) -> None:
        self.model, self.stepper = model, Stepper(model)
        self.scheduler, self.caches = scheduler, scheduler.caches
        self.context_length, self._grammar_vocabulary = context_length, grammar_vocabulary
        self._sequences: dict[int, Sequence] = {}  # those that a caller waits for, by id
        self._in_flight: Pass | None = None

    @property
    def running(self) -> list[Sequence]:
        return self.scheduler.running

    @property
    def busy(self) -> bool:
        scheduler, disk = self.scheduler, self.caches.disk
        has_sequences = scheduler.waiting or scheduler.running or scheduler.read_ahead
        return bool(has_sequences or self._in_flight or (disk and disk.busy))

    def submit(self, id: int, request: Request, listener: Listener) -> None:
        sequence = Sequence(id, request, listener)
        if request.kind is not Kind.READ_AHEAD:
            assert sequence.max_length <= self.context_length, "a sequence alone always has room"
            self._sequences[id] = sequence
            self.scheduler.add(sequence)
        elif len(request.prompt) < self.context_length and self.caches.would_keep(len(request.prompt)):
            self.scheduler.add(sequence)

    def cancel(self, id: int) -> None:
        if sequence := self._sequences.get(id):
            sequence.report(finish_reason="cancelled")
            self._finish(sequence)

    def close(self) -> None:
        for id in list(self._sequences):
            self.cancel(id)
        if self.caches.disk:
            self.caches.disk.close()
        self.caches.tree.clear()

    def step(self, now: float) -> None:
        """`now` is the only clock that the engine sees, so ranks that share it decide alike."""
        policy = self.scheduler.policy
        policy.costs.stop_clock(now)

        # 1. Schedule.
        rearranged = self._rearrange()
        works = self.scheduler.plan()
        earlier, self._in_flight = self._in_flight, None
        if not works:
            if earlier:
                self._settle(earlier)
            else:
                time.sleep(DISK_POLL_SECONDS)  # all that is left to do is the disk's
            return

        # 2. Launch.
        only_decodes = not any(work.is_prefill for work in works)
        guess = only_decodes and bool(self.stepper.drafter)
        guess = guess and any(policy.wants_guess(work.sequence, work.draft) for work in works)
        current = self.stepper.launch(works, guess)

        # 3. Settle. With nothing to verify, the next pass is built while the device is still sampling its token.
        if earlier:
            self._settle(earlier)
        for work in works:
            if work.is_prefill:
                self.caches.after_prefill(work.sequence, work.span.position)
        if only_decodes and not guess and all(map(self._can_run_ahead, works)):
            self._in_flight = current
        else:
            self._settle(current)

        waited_for_one_pass = bool(earlier) == bool(self._in_flight)
        all_go_on = all(work.sequence.phase is Phase.DECODE for work in works)
        if only_decodes and waited_for_one_pass and all_go_on and not rearranged:
            drafts = [work.draft for work in works]
            policy.costs.start_clock(Shape.of([d.length for d in drafts], [d.chained for d in drafts], guess), now)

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
        """Grow, pause and admit. Returns whether there was any of that to do."""
        scheduler = self.scheduler
        for sequence in list(self.running):
            if sequence.loading and sequence.loading.done():
                self.caches.begin_prefill(sequence)
                self._begin(sequence)
        if not scheduler.must_rearrange():
            return False
        if earlier := self._in_flight:
            self._in_flight = None
            self._settle(earlier)
        scheduler.make_room_to_grow()
        while admitted := scheduler.next_to_admit():
            self._admit(admitted)
        return True

    def _admit(self, sequence: Sequence) -> None:
        if sequence.request.kind is Kind.READ_AHEAD and self.caches.has_computed(sequence.tokens):
            self._finish(sequence)  # the next turn came first
            return
        if not sequence.is_prepared:
            try:
                sequence.prepare(self.model.config.vocab_size, self._grammar_vocabulary)
            except Exception as error:  # it fails alone
                self._fail(sequence, error)
                return
        self.scheduler.admit(sequence)
        if sequence.phase is Phase.PREFILL:
            self._begin(sequence)

    def _begin(self, sequence: Sequence) -> None:
        if sequence.cached is None:
            sequence.cached = sequence.cache.length
        self._after_chunk(sequence)

    def _after_chunk(self, sequence: Sequence) -> None:
        if not sequence.uncomputed:  # only scoring and reading ahead end without a sample
            sequence.report(finish_reason="length")
            self._finish(sequence)
        elif not sequence.generated:  # after a pause, the caller sees nothing but a gap
            sequence.report()

    def _can_run_ahead(self, work: Work) -> bool:
        sequence = work.sequence
        return not work.draft.length and sequence.can_run_ahead and not self.scheduler.policy.would_copy(sequence)

    def _settle(self, done: Pass) -> None:
        """The step's one read-back. Scoring comes after it, when the pass has given its memory back."""
        mx.eval(done.results)
        if done.hidden is not None:
            self._score(done.hidden, done.works)
        sampled = done.samples.tokens.tolist() if done.samples else []
        confidence = done.samples.confidence.tolist() if done.samples else []
        first = 0
        for work in done.works:
            sequence, rows = work.sequence, slice(first, first + work.sampled)
            first += work.sampled
            if sequence.phase is Phase.FINISHED:
                continue
            if work.sampled and work.end != len(sequence.tokens):
                continue  # it ran ahead on an end of turn, in whose place the reasoning was then closed
            if not work.sampled:
                self._after_chunk(sequence)
                continue
            try:
                accepted = self._accept(work, sampled[rows], confidence[rows])
            except ExaoneError as error:
                self._fail(sequence, error)
                continue
            sequence.guess = None
            if sequence.phase is Phase.DECODE:
                self.caches.after_decode(sequence)
                if done.guesses and sequence.uncomputed == 1:  # not if more tokens were written for the model
                    sequence.guess = guess_at(done.guesses, rows.start + accepted)

    def _score(self, hidden: mx.array, works: list[Work]) -> None:
        score_prompts(self.model.head, hidden, works)
        for work in works:
            if not work.scored:
                continue
            sequence = work.sequence
            if any(math.isnan(entry.logprob) for entry in sequence.prompt_logprobs[work.scored.start :]):
                self._fail(sequence, ExaoneError(NOT_A_NUMBER))
            else:
                self.caches.tree.keep_logprobs(sequence.request.prompt, sequence.prompt_logprobs)

    def _accept(self, work: Work, sampled: list[int], confidence: list[float]) -> int:
        """Drafts stand while they equal the samples; the first sample that differs replaces its draft."""
        sequence = work.sequence
        drafts = work.drafts.tolist() if work.draft.chained else work.draft.known
        accepted = next((i for i, draft in enumerate(drafts) if draft != sampled[i]), len(drafts))
        sampled = sampled[: accepted + 1]
        if any(map(math.isnan, confidence[: accepted + 1])):
            raise ExaoneError(NOT_A_NUMBER)

        self.scheduler.policy.score(sequence, work.draft, sampled)
        if sequence.guess and self.stepper.drafter:
            self.stepper.drafter.score(sequence.guess, sampled[0])
        added, kept, reason = sequence.extend(sampled)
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
        return accepted

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        sequence.listener(error)
        self._finish(sequence, keep=False)

    def _finish(self, sequence: Sequence, keep: bool = True) -> None:
        self._sequences.pop(sequence.id, None)
        # A scored prompt has its snapshots already, and nobody continues the token that a benchmark samples after it.
        self.scheduler.finish(sequence, keep and not sequence.request.scores_prompt)


def _logprobs(work: Work, added: list[int], sampled: int) -> list[Logprob]:
    if not work.logprobs:
        return []
    drawn = read_logprobs(work.logprobs)[: min(sampled, len(added))]
    certain = [Logprob(token, 0.0, []) for token in added[sampled:]]  # these were written for the model
    return drawn + certain
