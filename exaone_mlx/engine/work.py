"""What a pass is asked to do, and what it leaves on the device."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple, TypeAlias

import mlx.core as mx

from ..model.runner import Span, split_rows
from .sampling import noise_keys, sample
from .sequence import Phase, Sequence

Tokens: TypeAlias = list[int] | mx.array  # on the host, or on the device


class Draft(NamedTuple):
    """Tokens for a pass to verify: those that the host knows, and then some that the drafter makes on the device."""

    known: list[int]
    on_device: int = 0
    speed: float = 1.0  # the tokens that the step is expected to yield in the time of a plain step
    drafter: object = None  # that made the offer

    @property
    def length(self) -> int:
        return len(self.known) + self.on_device


NO_DRAFT = Draft([])


class Work:
    """A sequence's share of a pass: `count` of its tokens, then its drafts."""

    def __init__(self, sequence: Sequence, count: int, draft: Draft = NO_DRAFT) -> None:
        self.sequence, self.draft = sequence, draft
        self.is_prefill = sequence.phase is Phase.PREFILL
        self.span = Span(sequence.cache.layers, sequence.cache.length, count + draft.length)
        self.end = self.span.position + count  # the position of the first token to be sampled
        self.sampled = 0  # how many of the last rows are sampled
        if count == sequence.uncomputed and sequence.request.max_tokens:
            self.sampled = 1 + draft.length
        self.logprobs: list[mx.array] = []

    @cached_property
    def drafts(self) -> mx.array:
        """The draft's tokens on the device, where the drafter appends those that it makes there."""
        return mx.array(self.draft.known, mx.uint32)

    def inputs(self) -> list[Tokens]:
        """The token of each row."""
        sequence = self.sequence
        own = sequence.tokens[self.span.position : self.end] if sequence.pending is None else sequence.pending
        return [own, self.drafts if self.draft.on_device else self.draft.known]

    def following(self) -> list[Tokens]:
        """The token after each row, once the pass has been sampled. The sampled tokens are still on the device."""
        sequence = self.sequence
        if sequence.pending is None:
            return [sequence.tokens[self.span.position + 1 : self.end + 1]]
        return [sequence.tokens[self.span.position + 1 : self.end], sequence.pending]


class Samples(NamedTuple):
    """One row for each sampled row of each work."""

    tokens: mx.array
    confidence: mx.array


@dataclass
class Pass:
    """A pass that the device has been given."""

    works: list[Work]
    samples: Samples | None = None
    drafter_rows: list[int] = field(default_factory=list)  # of each pass that a drafter's network made
    hidden: mx.array | None = None  # the trunk's output for every row, if an observer wants it
    # What the host waits for. No cache array is among the results, since the next pass may be writing to the cache.
    results: list[mx.array] = field(default_factory=list)

    @cached_property
    def spans(self) -> list[Span]:
        return [work.span for work in self.works]

    @cached_property
    def only_decodes(self) -> bool:
        return not any(work.is_prefill for work in self.works)

    @cached_property
    def sampling(self) -> list[Work]:
        return [work for work in self.works if work.sampled]

    @cached_property
    def sampled_rows(self) -> mx.array | None:
        """None when every row is sampled, or when no row is: an output that nothing reads is never computed."""
        rows: list[int] = []
        end = 0
        for work in self.works:
            end += work.span.rows
            rows += range(end - work.sampled, end)
        return mx.array(rows) if 0 < len(rows) < end else None


def join(arrays: list[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)


def token_array(pieces: list[Tokens]) -> mx.array:
    """Tokens from the host and from the device, end to end, in as few uploads as can be."""
    arrays: list[mx.array] = []
    for on_host, run in groupby(filter(len, pieces), key=lambda piece: isinstance(piece, list)):
        if on_host:
            arrays.append(mx.array(list(chain.from_iterable(run)), mx.uint32))
        else:
            arrays.extend(run)
    return join(arrays)


def sample_rows(logits: mx.array, works: list[Work], counts: list[int], ahead: int) -> Samples:
    """Row i of a work gives the token at position `end + ahead + i`. The model has an `ahead` of 0, a drafter more."""
    keys = []
    for work, count in zip(works, counts, strict=True):
        first = work.sequence.noise + work.end + ahead
        keys.append(list(range(first, first + count)))

    settings = {work.sequence.request.sampling for work in works}
    if len(settings) == 1 and not any(work.sequence.adjusts_logits for work in works):
        return Samples(*sample(logits, noise_keys(list(chain.from_iterable(keys))), settings.pop()))

    drafting = ahead > 0
    tokens, confidence = [], []
    for work, own_keys, (rows,) in zip(works, keys, split_rows([logits], counts), strict=True):
        verifies_drafts = work.draft.length and not drafting
        rows = work.sequence.adjust(rows, work.drafts if verifies_drafts else None, drafting)
        own_tokens, own_confidence = sample(rows, noise_keys(own_keys), work.sequence.request.sampling)
        tokens.append(own_tokens)
        confidence.append(own_confidence)
    return Samples(join(tokens), join(confidence))
