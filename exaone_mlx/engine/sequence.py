"""One request while it runs.

Between steps the cache holds every token but the last, and the MTP layer's entries are level with it.
"""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..model.cache import Cache
from .constraint import Constraint
from .lookup import Lookup
from .request import Request, Update
from .sampling import noise_origin, penalize

Listener = Callable[[Update | Exception], None]


class Guess(NamedTuple):
    """The MTP layer's draft of the next token, and the state from which it drafts further."""

    token: int
    confidence: float
    hidden: mx.array


class Sequence:
    def __init__(self, request: Request, listener: Listener, cache: Cache, vocab_size: int) -> None:
        self.request, self.listener, self.cache = request, listener, cache
        self.tokens = list(request.prompt)
        self.cached = cache.length
        self.noise = noise_origin(request.seed)
        self.budget = request.budget  # None once reasoning has ended
        self.lookup = Lookup(self.tokens) if request.depth is None and request.max_tokens else None
        self.constraint: Constraint | None = None
        self.guess: Guess | None = None
        self.pending: mx.array | None = None  # a sampled token that has not been read back yet
        self.finished = False
        self._counts = self._bias = None
        if request.sampling.penalizes:
            self._counts = np.zeros(vocab_size, np.float32)
            self._in_prompt = mx.array(np.bincount(request.prompt, minlength=vocab_size) > 0)
        if request.logit_bias:
            bias = np.zeros(vocab_size, np.float32)
            bias[list(request.logit_bias)] = list(request.logit_bias.values())
            self._bias = mx.array(bias)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unread(self) -> int:
        """Tokens that the model has yet to read. One that only fills the cache leaves out its last."""
        return len(self.tokens) + (self.pending is not None) - self.cache.length - (not self.request.max_tokens)

    @property
    def room(self) -> int:
        """How many more tokens can be sampled before the host must step in."""
        limit = min(self.request.max_tokens, self.budget.tokens) if self.budget else self.request.max_tokens
        return limit - self.generated

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next pass can be built without knowing the token that is being sampled."""
        return self.room > 1 and self.constraint is None and self._counts is None

    @property
    def adjusts_logits(self) -> bool:
        return not (self.constraint is None and self._counts is None and self._bias is None)

    def adjust(self, logits: mx.array, drafts: mx.array | None, drafting: bool) -> mx.array:
        """Bias, penalties and grammar. Row i follows the first i drafts."""
        logits = logits.astype(mx.float32)
        if self._bias is not None:
            logits = logits + self._bias
        if self._counts is not None:
            counts = mx.array(self._counts)[None]
            if drafts is not None:
                drafted = mx.cumsum((drafts[:, None] == mx.arange(counts.size)).astype(mx.float32), axis=0)
                counts = mx.concatenate([counts, counts + drafted])
            logits = penalize(logits, counts, self._in_prompt, self.request.sampling)
        if self.constraint and not drafting:
            logits = mx.where(
                self.constraint.masks([] if drafts is None else np.array(drafts).tolist()), logits, -mx.inf
            )
        return logits

    def extend(self, sampled: list[int]) -> tuple[list[int], str | None]:
        """Take sampled tokens up to the first that ends the reply. Returns those added, and why it ended."""
        request = self.request
        end = next((i + 1 for i, token in enumerate(sampled) if token in request.stop_tokens), None)
        added, closing = sampled[:end], []
        if self.budget and self.budget.end in added:
            self.budget = None
        if self.budget and not end and self.generated + len(added) >= self.budget.tokens:
            closing, self.budget = self.budget.closing, None
        added = (added + closing)[: request.max_tokens - self.generated]
        self.tokens += added
        if end:
            return added, "stop"
        if self.constraint:
            # The budget may cut a character in two, which no grammar accepts; but reasoning is free, so start again.
            self.constraint.advance(closing or added, restart=bool(closing))
        if self.generated == request.max_tokens:
            return added, "length"
        if self._counts is not None:
            np.add.at(self._counts, added, 1)
        if self.lookup:
            self.lookup.extend(added)
        return added, None

    def report(self, **changes: object) -> None:
        read = min(self.cache.length, len(self.request.prompt))
        self.listener(Update(read, self.cached, **changes))  # type: ignore[arg-type]
