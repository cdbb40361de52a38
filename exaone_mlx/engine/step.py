"""One pass on the device: chain the drafts, run the trunk, sample, and guess the next token."""

import copy
from dataclasses import dataclass, field
from itertools import chain, groupby

import mlx.core as mx

from ..model.cache import LayerCache
from ..model.linear import Format, Linear
from ..model.network import Model, pick
from ..model.runner import Runner
from ..model.spans import Span, split_rows
from .policy import NO_DRAFT, Draft
from .sampling import log_probabilities, noise_keys, sample
from .sequence import Sequence

DRAFT_HEAD = Format(4, 64)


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
        self.sampled = 1 + self.draft.length if self.read == sequence.unread and sequence.request.max_tokens else 0


@dataclass
class Pass:
    """A submitted pass. Each array has one row for each sampled row of each work."""

    works: list[Work]
    samples: list[mx.array] = field(default_factory=list)  # tokens, confidence
    guesses: list[mx.array] = field(default_factory=list)  # tokens, confidence, hidden states
    outputs: list[mx.array] = field(default_factory=list)


@dataclass
class Chain:
    """Where a work's drafting has got to."""

    work: Work
    cache: LayerCache
    token: mx.array
    hidden: mx.array


def draft_head(head: Linear) -> Linear:
    """The head is most of what a draft reads, and a draft need only be probably right."""
    format = head.format
    if not format or format.bits <= DRAFT_HEAD.bits or format.group_size < DRAFT_HEAD.group_size:
        return head
    pieces = []
    for start in range(0, head.arrays[0].shape[0], 8192):
        pieces.append(mx.quantize(head.rows(slice(start, start + 8192)), **DRAFT_HEAD._asdict()))
        mx.eval(pieces[-1])
    cheap = Linear([mx.concatenate(list(arrays)) for arrays in zip(*pieces, strict=True)], DRAFT_HEAD)
    mx.eval(cheap.arrays)
    return cheap


def join(arrays: list[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)


def token_array(pieces: list[list[int] | mx.array]) -> mx.array:
    """Tokens from the host and from the device, end to end, in as few uploads as can be."""
    arrays: list[mx.array] = []
    for on_host, run in groupby(filter(len, pieces), key=lambda piece: isinstance(piece, list)):
        group = list(run)
        arrays += [mx.array(list(chain.from_iterable(group)), mx.uint32)] if on_host else group
    return join(arrays)


class Stepper:
    def __init__(self, model: Model) -> None:
        self.model, self.runner = model, Runner(model)
        self.draft_head = draft_head(model.head) if model.mtp else model.head

    def launch(self, works: list[Work], guess: bool) -> Pass:
        """Submit a pass without waiting for it. Caches commit what was read; drafts wait for the verdict."""
        self._chain_drafts([work for work in works if work.draft.length])
        inputs: list[list[int] | mx.array] = []
        for work in works:
            sequence = work.sequence
            inputs.append(
                sequence.tokens[work.span.position : work.end] if sequence.pending is None else sequence.pending
            )
            inputs.append(work.drafts if work.draft.chained and work.drafts is not None else work.draft.known)
        spans = [work.span for work in works]
        sampled = _sampled_rows(works)
        # Only the MTP layer needs the last layer's output for rows that are not sampled.
        hidden = self.runner.trunk(token_array(inputs), spans, None if self.model.mtp else sampled)

        result, samples = Pass(works), {}
        if sampling := [work for work in works if work.sampled]:
            counts = [work.sampled for work in sampling]
            logits = self.model.head(pick(hidden, sampled) if self.model.mtp else hidden)
            result.samples = self._sample(logits, sampling, counts, ahead=0)
            for work, (rows, tokens) in zip(sampling, split_rows([logits, result.samples[0]], counts), strict=True):
                samples[work.sequence] = tokens
                if (top := work.sequence.request.top_logprobs) is not None:
                    work.logprobs = log_probabilities(rows, tokens, top)

        if self.model.mtp:
            # The MTP layer sees each row with the token sampled after it. Whichever row turns out
            # to be the last accepted, its entries and its guess are then already there.
            following: list[list[int] | mx.array] = []
            for work in works:
                following.append(work.sequence.tokens[work.span.position + 1 : work.end + (not work.sampled)])
                following.append(samples.get(work.sequence, []))
            if guess:
                states = pick(self.runner.mtp(token_array(following), hidden, spans), sampled)
                result.guesses = [*self._sample(self.draft_head(states), sampling, counts, ahead=1), states]
            else:
                self.runner.fill_mtp_cache(token_array(following), hidden, spans)

        result.outputs = [*result.samples, *result.guesses]
        for work in works:
            work.sequence.cache.length, work.sequence.pending = work.end, samples.get(work.sequence)
            # Nothing else depends on the last layer's entries, and an unevaluated graph would grow.
            result.outputs += work.logprobs + work.span.caches[-1].arrays
        mx.async_eval(result.outputs)
        return result

    def _chain_drafts(self, works: list[Work]) -> None:
        """Extend each guess by feeding the MTP layer its own output, without leaving the device."""
        chains = []
        for work in works:
            work.drafts = mx.array(work.draft.known, mx.uint32)
            if guess := work.sequence.guess:
                # A window would slide past what the real pass needs, so the chain extends a copy.
                # A global cache's copy shares its buffers, and writes only beyond the committed length.
                chains.append(Chain(work, copy.copy(work.span.caches[-1]), work.drafts, guess.hidden))
        depth = 0
        while chains := [link for link in chains if link.work.draft.chained > depth]:
            spans = [Span([link.cache], link.work.span.position + depth, 1) for link in chains]
            states = self.runner.mtp(
                join([link.token for link in chains]), join([link.hidden for link in chains]), spans
            )
            depth, ones = depth + 1, [1] * len(chains)
            tokens, _ = self._sample(self.draft_head(states), [link.work for link in chains], ones, ahead=depth)
            mx.async_eval(tokens)
            for link, (token, hidden) in zip(chains, split_rows([tokens, states], ones), strict=True):
                link.token, link.hidden, link.work.drafts = token, hidden, mx.concatenate([link.work.drafts, token])

    @staticmethod
    def _sample(logits: mx.array, works: list[Work], counts: list[int], ahead: int) -> list[mx.array]:
        """Row i of a work gives its token at `end + ahead + i`. Any `ahead` but 0 is drafting."""
        keys = [[w.sequence.noise + w.end + ahead + i for i in range(n)] for w, n in zip(works, counts, strict=True)]
        settings = {work.sequence.request.sampling for work in works}
        if len(settings) == 1 and not any(work.sequence.adjusts_logits for work in works):
            return list(sample(logits, noise_keys([key for own in keys for key in own]), settings.pop()))
        drawn = []
        for work, own_keys, (rows,) in zip(works, keys, split_rows([logits], counts), strict=True):
            rows = work.sequence.adjust(rows, None if ahead else work.drafts, drafting=ahead > 0)
            drawn.append(sample(rows, noise_keys(own_keys), work.sequence.request.sampling))
        return [join(list(arrays)) for arrays in zip(*drawn, strict=True)]


def _sampled_rows(works: list[Work]) -> mx.array | None:
    """None if that is all of them, or none: then nothing depends on them, and they are never computed."""
    rows: list[int] = []
    end = 0
    for work in works:
        end += work.span.rows
        rows += range(end - work.sampled, end)
    return mx.array(rows) if 0 < len(rows) < end else None
