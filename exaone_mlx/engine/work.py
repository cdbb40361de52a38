"""What a pass is asked to do, and what it leaves on the device."""

from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from ..model.spans import Span
from .policy import NO_DRAFT, Draft
from .sequence import Sequence


@dataclass
class Work:
    """A sequence's share of a pass: `read` of its tokens, then its drafts."""

    sequence: Sequence
    read: int
    draft: Draft = NO_DRAFT
    drafts: mx.array | None = None
    logprobs: list[mx.array] = field(default_factory=list)

    def __post_init__(self) -> None:
        sequence = self.sequence
        self.span = Span(sequence.cache.layers, sequence.cache.length, self.read + self.draft.length)
        self.end = self.span.position + self.read  # the position of the first token to be sampled
        self.sampled = 0  # how many of its last rows are
        if self.read == sequence.unread and sequence.request.max_tokens:
            self.sampled = 1 + self.draft.length


class Samples(NamedTuple):
    """One row for each sampled row of each work."""

    tokens: mx.array
    confidence: mx.array


class Guesses(NamedTuple):
    """The MTP layer's draft of the token after each sample."""

    tokens: mx.array
    confidence: mx.array
    hidden: mx.array


@dataclass
class Pass:
    """A pass that the device has been given."""

    works: list[Work]
    samples: Samples | None = None
    guesses: Guesses | None = None
    # What the host waits for. No cache array is among them: the next pass may have written to it by then.
    results: list[mx.array] = field(default_factory=list)
