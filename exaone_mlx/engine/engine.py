"""The one loop. A step admits requests, plans a pass, launches it, and settles what was sampled."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..errors import ExaoneError
from ..model.cache import Cache, CacheLayout
from ..model.network import Model
from ..model.spans import Span
from .constraint import Constraint
from .costs import Shape
from .prefixes import PrefixTree, snapshot_points
from .request import Logprob, Request, Update
from .scheduler import Scheduler
from .sequence import Guess, Listener, Sequence
from .step import Stepper
from .work import Guesses, Pass, Work

MAX_BACKGROUND = 16


@dataclass(frozen=True)
class Limits:
    cache_bytes: int  # for the keys and values of running sequences and of prefixes together
    concurrency: int
    prefill_step_size: int


class Engine:
    def __init__(
        self,
        model: Model,
        layout: CacheLayout,
        limits: Limits,
        prefixes: list[PrefixTree],  # the one in memory first
        boundaries: frozenset[int],
        vocabulary: Callable[[], Any],
    ) -> None:
        self.model, self.layout, self.limits = model, layout, limits
        self.prefixes, self.boundaries, self.vocabulary = prefixes, boundaries, vocabulary
        self.stepper, self.scheduler = Stepper(model), Scheduler(limits.prefill_step_size)
        self.waiting: dict[int, tuple[Request, Listener]] = {}
        self.running: dict[int, Sequence] = {}
        self.background: deque[tuple[int, Request]] = deque(maxlen=MAX_BACKGROUND)
        self._prefix_capacity = prefixes[0].capacity
        self._in_flight: Pass | None = None
        self._timed: tuple[Shape, float] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self.background or self._in_flight)

    def submit(self, id: int, request: Request, listener: Listener) -> None:
        if request.max_tokens:
            self.waiting[id] = (request, listener)
        elif len(request.prompt) <= self.layout.tokens_in(min(self._prefix_capacity, self.limits.cache_bytes // 2)):
            self.background.append((id, request))

    def cancel(self, id: int) -> None:
        if id in self.waiting:
            self.waiting.pop(id)[1](Update(0, 0, finish_reason="cancelled"))
        elif sequence := self.running.get(id):
            sequence.report(finish_reason="cancelled")
            self._retire(sequence)

    def cancel_all(self) -> None:
        for id in [*self.waiting, *self.running]:
            self.cancel(id)

    def step(self, now: float) -> None:
        """`now` is the only clock that the engine sees, so ranks that share it decide alike."""
        policy = self.scheduler.policy
        if self._timed:
            shape, started = self._timed
            policy.costs.observe(shape, now - started)
        earlier, self._in_flight, self._timed = self._in_flight, None, None
        self._admit()
        works = self.scheduler.plan(list(self.running.values()))
        reading = [work for work in works if not work.sequence.generated and work.sequence.pending is None]
        guess = bool(self.model.mtp) and not reading and any(policy.wants_guess(w.sequence, w.draft) for w in works)
        current = self.stepper.launch(works, guess) if works else None
        for work in reading:
            for end in snapshot_points(work.sequence.request.prompt, work.span.position, work.end, self.boundaries):
                self._save_prefix(work.sequence, end)
        if earlier:
            self._settle(earlier)
        if not current:
            return
        drafted = [work.draft.length for work in works]
        sequences = [work.sequence for work in works]
        if guess or reading or any(drafted) or any(not s.can_run_ahead or policy.would_copy(s) for s in sequences):
            self._settle(current)
        else:
            # With nothing to verify, the next pass is built from the token while the device is still sampling it.
            self._in_flight = current
        if not reading and bool(earlier) == bool(self._in_flight) and not any(s.finished for s in sequences):
            self._timed = (Shape.of(drafted, [work.draft.chained for work in works], guess), now)

    def fail_running(self, error: Exception) -> None:
        """After an error inside a pass, no cache that it touched can be trusted."""
        for sequence in self.running.values():
            sequence.finished = True
            sequence.listener(error)
        self.running.clear()
        self._in_flight = self._timed = None

    def logits(self, tokens: list[int]) -> mx.array:
        cache, pieces = Cache(self.layout, len(tokens)), []
        while (start := cache.length) < len(tokens):
            chunk = tokens[start : start + self.scheduler.chunk_at(start)]
            hidden = self.stepper.runner.trunk(mx.array(chunk, mx.uint32), [Span(cache.layers, start, len(chunk))])
            pieces.append(self.model.head(hidden).astype(mx.float32))
            mx.eval(pieces[-1])
            cache.length += len(chunk)
        logits = mx.concatenate(pieces)
        mx.eval(logits)
        return logits

    def _admit(self) -> None:
        for id, sequence in list(self.running.items()) if self.waiting else ():
            if not sequence.request.max_tokens:
                self._retire(sequence)
                self.background.append((id, sequence.request))
        for id, (request, listener) in list(self.waiting.items()):
            if len(self.running) >= self.limits.concurrency or (self.running and self._room(request) < 0):
                break
            del self.waiting[id]
            self._start(id, request, listener)
        if self.background and not self.running:
            self._start(*self.background.pop(), lambda update: None)

    def _room(self, *others: Request) -> int:
        """Each request reserves its longest reply, so one that has started can always finish."""
        requests = [*others, *(sequence.request for sequence in self.running.values())]
        return self.limits.cache_bytes - sum(self.layout.bytes_for(len(r.prompt) + r.max_tokens) for r in requests)

    def _start(self, id: int, request: Request, listener: Listener) -> None:
        try:
            sequence = Sequence(request, listener, self._resume(request), self.model.config.vocab_size)
            if request.grammar:
                sequence.constraint = Constraint(self.vocabulary(), request.grammar)
        except Exception as error:
            listener(error)
            return
        if sequence.unread:
            self.running[id] = sequence
            sequence.report()
        self._fit_prefixes()

    def _resume(self, request: Request) -> Cache:
        tree = self.prefixes[0]
        if (wanted := tree.longest(request.prompt)).end:
            tree.touch(wanted)
        self._fit_prefixes(request)
        while True:
            cache = Cache(self.layout, len(request.prompt))
            tree, node = max(
                ((tree, tree.longest(request.prompt)) for tree in self.prefixes), key=lambda hit: hit[1].end
            )
            if not node.end or tree.restore(node, cache):
                return cache

    def _fit_prefixes(self, *others: Request) -> None:
        tree = self.prefixes[0]
        tree.capacity = min(self._prefix_capacity, self._room(*others))
        tree.shrink(tree.capacity)

    def _save_prefix(self, sequence: Sequence, end: int) -> None:
        for tree in self.prefixes:
            tree.save(sequence.tokens, sequence.cache, end)

    def _retire(self, sequence: Sequence, save: bool = True) -> None:
        sequence.finished = True
        self.running = {id: other for id, other in self.running.items() if other is not sequence}
        if save:
            self._save_prefix(sequence, min(sequence.cache.length, len(sequence.tokens) - 1))
        self._fit_prefixes()

    def _settle(self, done: Pass) -> None:
        """The step's one read-back."""
        mx.eval(done.results)
        sampled = done.samples.tokens.tolist() if done.samples else []
        confidence = done.samples.confidence.tolist() if done.samples else []
        first = 0
        for work in done.works:
            sequence, rows = work.sequence, slice(first, first + work.sampled)
            first += work.sampled
            if sequence.finished:
                continue
            if not work.sampled:
                sequence.report()
                if not sequence.unread:
                    self._retire(sequence)
                continue
            try:
                accepted = self._accept(work, sampled[rows], confidence[rows])
            except ExaoneError as error:
                sequence.listener(error)
                self._retire(sequence, save=False)
                continue
            sequence.guess = None
            if done.guesses and sequence.unread == 1:  # not if more tokens were written for the model
                sequence.guess = _guess_at(done.guesses, rows.start + accepted)

    def _accept(self, work: Work, sampled: list[int], confidence: list[float]) -> int:
        """Drafts stand while they equal the samples; the first sample that differs replaces its draft."""
        sequence = work.sequence
        drafts = work.drafts.tolist() if work.drafts is not None else []
        accepted = next((i for i, draft in enumerate(drafts) if draft != sampled[i]), len(drafts))
        sampled = sampled[: accepted + 1]
        if any(map(math.isnan, confidence[: accepted + 1])):
            raise ExaoneError("the model produced NaN: its weights are damaged, or too large for float16")
        self.scheduler.policy.score(sequence, work.draft, sampled)
        if sequence.cache.length == work.end:  # otherwise the next pass is already in flight
            sequence.cache.length, sequence.pending = work.end + accepted, None
        added, reason = sequence.extend(sampled)
        sequence.report(
            tokens=added,
            logprobs=_logprobs(work, added, len(sampled)),
            drafted=len(drafts),
            accepted=min(accepted, len(added)),
            finish_reason=reason,
        )
        if reason:
            self._retire(sequence)
        return accepted


def _guess_at(guesses: Guesses, row: int) -> Guess | None:
    confidence = guesses.confidence.tolist()[row]
    if math.isnan(confidence):
        return None
    return Guess(guesses.tokens.tolist()[row], confidence, guesses.hidden[row : row + 1])


def _logprobs(work: Work, added: list[int], sampled: int) -> list[Logprob]:
    if not work.logprobs:
        return []
    rows = zip(*(array.tolist()[:sampled] for array in work.logprobs), strict=True)
    found = [
        Logprob(ids[0], values[0], sorted(zip(ids[1:], values[1:], strict=True), key=lambda p: -p[1]))
        for ids, values in rows
    ]
    # Tokens written for the model were certain.
    return found[: len(added)] + [Logprob(token, 0.0, []) for token in added[sampled:]]
