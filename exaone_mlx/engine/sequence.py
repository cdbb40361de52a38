"""One request, from its arrival to its end."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..model.cache import Cache
from .constraint import Constraint
from .loops import LoopDetector
from .request import MAX_DRAFTS, Logprob, Request, Update
from .sampling import noise_origin, penalize

Listener = Callable[[Update | Exception], None]


class Phase(Enum):
    WAITING = auto()  # for a slot and memory, at first or after a preemption. The sequence has no cache.
    LOADING = auto()  # the disk's thread is filling the cache
    PREFILL = auto()
    DECODE = auto()  # the cache holds every token but the last, in every layer
    FINISHED = auto()


class Extension(NamedTuple):
    """What a step added to a sequence."""

    tokens: list[int]
    sampled: int  # how many of the tokens the model chose; the engine wrote the rest
    finish_reason: str | None


class Sequence:
    cache: Cache  # exists once the sequence has been admitted

    def __init__(self, id: int, request: Request, listener: Listener) -> None:
        self.id = id  # ids rise in the order of arrival
        self.request, self.listener = request, listener
        self.phase = Phase.WAITING
        self.tokens = list(request.prompt)
        self.pending: mx.array | None = None  # a sampled token that has not been read back yet
        self.noise = noise_origin(request.seed)
        self.thinking = request.thinking  # None once reasoning has ended
        self.must_answer = False  # the caller has asked for the reasoning to be closed
        self._loops, self._loop_ended = LoopDetector(), False
        self.leader: Sequence | None = None  # the sequence that `request.fork` names
        self.cached: int | None = None  # prompt tokens that came from the prefix cache
        self.prompt_logprobs: list[Logprob] = []  # from the second token on, as far as they are known
        self._logprobs_reported = 0

        # Made by `prepare`, so that a long queue costs little memory. A preemption keeps them.
        self.is_prepared = False
        self.constraint: Constraint | None = None
        self._counts: np.ndarray | None = None  # how often the reply has used each token, for the penalties
        self._bias: mx.array | None = None

    def prepare(self, vocab_size: int, grammar_vocabulary: Callable[[], Any]) -> None:
        request = self.request
        if request.grammar:
            self.constraint = Constraint(grammar_vocabulary(), request.grammar)
        if request.sampling.penalizes:
            self._counts = np.zeros(vocab_size, np.float32)
            self._in_prompt = mx.array(np.bincount(request.prompt, minlength=vocab_size) > 0)
        if request.logit_bias:
            bias = np.zeros(vocab_size, np.float32)
            bias[list(request.logit_bias)] = list(request.logit_bias.values())
            self._bias = mx.array(bias)
        self.is_prepared = True

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def uncomputed(self) -> int:
        """Tokens that the model has yet to run on."""
        known = len(self.tokens)
        if self.pending is not None:
            known += 1
        if not self.request.max_tokens:
            known -= 1  # nothing is sampled after the last token, so that token needs no row
        return known - self.cache.length

    @property
    def computed(self) -> int:
        """The last position at which the cache can be kept as a prefix: the host must know the token there."""
        return min(self.cache.length, len(self.tokens) - 1)

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens

    @property
    def next_length(self) -> int:
        """The most that the cache may hold after the next pass: the known tokens, one in flight, and any drafts."""
        return min(len(self.tokens) + 1 + MAX_DRAFTS, self.max_length)

    @property
    def room(self) -> int:
        """How many more tokens can be sampled before the reply is cut, or its reasoning is closed."""
        limit = self.request.max_tokens
        if self.thinking and self.thinking.budget:
            limit = min(limit, self.thinking.budget)
        return limit - self.generated

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next pass can be built without knowing the token that is being sampled."""
        return self.room > 1 and self.constraint is None and self._counts is None

    @property
    def adjusts_logits(self) -> bool:
        return not (self.constraint is None and self._counts is None and self._bias is None)

    def adjust(self, logits: mx.array, drafts: mx.array | None, drafting: bool) -> mx.array:
        """Apply the bias, penalties and grammar to logits whose row i follows the first i drafts."""
        logits = logits.astype(mx.float32)
        if self._bias is not None:
            logits = logits + self._bias
        if self._counts is not None:
            counts = mx.array(self._counts)[None]
            if drafts is not None:
                one_hot = (drafts[:, None] == mx.arange(counts.size)).astype(mx.float32)
                counts = mx.concatenate([counts, counts + mx.cumsum(one_hot, axis=0)])
            logits = penalize(logits, counts, self._in_prompt, self.request.sampling)
        if self.constraint and not drafting:
            allowed = self.constraint.masks([] if drafts is None else np.array(drafts).tolist())
            logits = mx.where(allowed, logits, -mx.inf)
        return logits

    def extend(self, sampled: list[int]) -> Extension:
        """Take sampled tokens up to the first that ends the reply, and close the reasoning if that is due."""
        request = self.request
        stop = next((i for i, token in enumerate(sampled) if token in request.stop_tokens), None)
        kept, closing = self._close_reasoning(sampled[:stop], ends_turn=stop is not None)
        ends_turn = stop is not None and not closing
        if ends_turn:
            kept = sampled[: len(kept) + 1]
        added = (kept + closing)[: request.max_tokens - self.generated]
        self.tokens += added

        if ends_turn:
            return Extension(added, len(kept), "stop")
        if self.constraint:
            # The budget may cut a character in two, which no grammar accepts; but reasoning is free, so start again.
            self.constraint.advance(closing or added, restart=bool(closing))
        if self.generated == request.max_tokens:
            return Extension(added, len(kept), "length")
        if self._counts is not None:
            np.add.at(self._counts, added, 1)
        return Extension(added, len(kept), None)

    def _close_reasoning(self, new: list[int], ends_turn: bool) -> tuple[list[int], list[int]]:
        """The `new` tokens that stand, and the tokens that close the reasoning after them if the model must answer.

        Only a budget is known in advance. Any other closing takes the place of a sampled token, so that the engine
        drops the drafts after that token, and any pass that ran ahead on it.
        """
        thinking = self.thinking
        if thinking is None:
            return new, []
        for index, token in enumerate(new):
            if token == thinking.end:
                self.thinking = None
                return new, []
            self._loop_ended = thinking.end_loops and self._loops.completes_loop(token)
            if self._loop_ended or self.must_answer:
                self.thinking = None
                return new[:index], thinking.closing
        if ends_turn:
            latest, line_break = (self.tokens[-2:] + new)[-2:], thinking.closing[0]
            is_due = latest[-1] != thinking.call_end and latest != [thinking.call_end, line_break]
        else:
            is_due = thinking.budget is not None and self.generated + len(new) >= thinking.budget
        if not is_due:
            return new, []
        self.thinking = None
        return new, thinking.closing

    def report(self, **changes: Any) -> None:
        prefilled = 0 if self.phase in (Phase.WAITING, Phase.LOADING) else self.cache.length
        if not self.request.max_tokens and prefilled:
            prefilled += 1  # the last token needs no row
        unreported = self.prompt_logprobs[self._logprobs_reported :]
        self._logprobs_reported += len(unreported)
        prefilled = min(prefilled, len(self.request.prompt))
        update = Update(prefilled, self.cached or 0, prompt_logprobs=unreported, loop_ended=self._loop_ended, **changes)
        self.listener(update)
