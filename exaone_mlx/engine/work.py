"""What a pass is asked to do, and what it leaves on the device."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import mlx.core as mx

from ..model.spans import Span
from .policy import NO_DRAFT, Draft
from .request import Kind
from .sequence import Phase, Sequence

Tokens: TypeAlias = list[int] | mx.array  # on the host, or on the device


class Work:
    """A sequence's share of a pass: `count` of its tokens, then its drafts."""

    def __init__(self, sequence: Sequence, count: int, draft: Draft = NO_DRAFT) -> None:
        self.sequence, self.draft = sequence, draft
        self.is_prefill = sequence.phase is Phase.PREFILL
        self.span = Span(sequence.cache.layers, sequence.cache.length, count + draft.length)
        self.end = self.span.position + count  # the position of the first token to be sampled
        self.sampled = 0  # how many of its last rows are
        if count == sequence.uncomputed and sequence.request.kind is Kind.REPLY:
            self.sampled = 1 + draft.length
        self.logprobs: list[mx.array] = []
        unscored = sequence.unscored
        self.scored = range(unscored.start, min(unscored.stop, self.end))  # the positions of the rows that score

    @cached_property
    def drafts(self) -> mx.array:
        """On the device, where the drafter adds those that it chains."""
        return mx.array(self.draft.known, mx.uint32)

    def inputs(self) -> list[Tokens]:
        """The tokens of its rows."""
        sequence = self.sequence
        own = sequence.tokens[self.span.position : self.end] if sequence.pending is None else sequence.pending
        return [own, self.drafts if self.draft.chained else self.draft.known]

    def following(self) -> list[Tokens]:
        """The token after each of its rows, once it has been sampled: the last are on the device."""
        sequence = self.sequence
        if sequence.pending is None:
            return [sequence.tokens[self.span.position + 1 : self.end + 1]]
        return [sequence.tokens[self.span.position + 1 : self.end], sequence.pending]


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
    hidden: mx.array | None = None  # the trunk's output for every row, if any of them is scored
    # What the host waits for. No cache array is among them: the next pass may have written to it by then.
    results: list[mx.array] = field(default_factory=list)

    @cached_property
    def spans(self) -> list[Span]:
        return [work.span for work in self.works]

    @cached_property
    def sampling(self) -> list[Work]:
        return [work for work in self.works if work.sampled]

    @cached_property
    def sampled_rows(self) -> mx.array | None:
        """None if that is all of them, or none: then nothing depends on them, and they are never computed."""
        rows: list[int] = []
        end = 0
        for work in self.works:
            end += work.span.rows
            rows += range(end - work.sampled, end)
        return mx.array(rows) if 0 < len(rows) < end else None
