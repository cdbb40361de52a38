"""One pass on the device: chain the drafts, run the trunk, sample, and guess the next token."""

import copy
from dataclasses import dataclass
from itertools import chain, groupby
from typing import TypeAlias

import mlx.core as mx

from .. import memory
from ..model.cache import LayerCache
from ..model.network import Model, pick
from ..model.runner import MTP_LAYER, Runner
from ..model.spans import Span, split_rows
from .draft_head import DraftHead
from .sampling import log_probabilities, noise_keys, sample
from .work import Guesses, Pass, Samples, Work

Tokens: TypeAlias = list[int] | mx.array  # on the host, or on the device


@dataclass
class Chain:
    """Where a work's drafting has got to."""

    work: Work
    cache: LayerCache
    token: mx.array
    hidden: mx.array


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


class Stepper:
    def __init__(self, model: Model) -> None:
        self.model, self.runner = model, Runner(model)
        self.draft_head = DraftHead(model.head, memory.DRAFT_VOCABULARY)

    def launch(self, works: list[Work], guess: bool) -> Pass:
        """Submit a pass without waiting for it. Caches commit what was read; drafts wait for the verdict."""
        current = Pass(works)
        spans = [work.span for work in works]
        sampled_rows = _sampled_rows(works)

        # 1. Extend the last pass's guesses to full drafts.
        if guess:
            self.draft_head.follow(work.sequence for work in works if work.sampled)
        self._chain_drafts([work for work in works if work.draft.length])

        # 2. Run the trunk. Only the MTP layer needs the last layer's output for rows that are not sampled.
        tokens = token_array([piece for work in works for piece in _inputs(work)])
        if self.model.mtp:
            hidden = self.runner.trunk(tokens, spans)
            sampled_hidden = pick(hidden, sampled_rows)
        else:
            sampled_hidden = self.runner.trunk(tokens, spans, sampled_rows)

        # 3. Sample.
        for work in works:
            work.sequence.cache.length = work.end
            work.sequence.pending = None
        if any(work.sampled for work in works):
            self._verify(current, sampled_hidden)

        # 4. The MTP layer sees each row with the token sampled after it. Whichever row turns out
        # to be the last accepted, its entries and its guess are then already there.
        if self.model.mtp:
            following = token_array([piece for work in works for piece in _following(work)])
            if guess:
                self._guess(current, pick(self.runner.mtp(following, hidden, spans), sampled_rows))
            else:
                self.runner.fill_mtp_cache(following, hidden, spans)

        # 5. Nothing else depends on the last layer's entries, and an unevaluated graph would grow.
        last_entries = [array for span in spans for array in span.caches[-1].arrays]
        finished = self.runner.submit([*current.results, *last_entries], spans)
        if not current.results:
            current.results = [finished]
        return current

    def _verify(self, current: Pass, hidden: mx.array) -> None:
        """Sample the model's own token after each work's last token and after each of its drafts."""
        works = [work for work in current.works if work.sampled]
        counts = [work.sampled for work in works]
        logits = self.model.head(hidden)
        current.samples = _sample(logits, works, counts, ahead=0)
        current.results += current.samples
        first_row = 0
        for work, (own_logits, tokens) in zip(works, split_rows([logits, current.samples.tokens], counts), strict=True):
            if self.model.mtp:
                self.draft_head.observe(work.sequence, hidden, first_row)
            first_row += work.sampled
            work.sequence.pending = tokens
            top = work.sequence.request.top_logprobs
            if top is not None:
                work.logprobs = log_probabilities(own_logits, tokens, top)
                current.results += work.logprobs

    def _guess(self, current: Pass, states: mx.array) -> None:
        works = [work for work in current.works if work.sampled]
        counts = [work.sampled for work in works]
        tokens, confidence = _sample(self.draft_head(states), works, counts, ahead=1)
        current.guesses = Guesses(tokens, confidence, states)
        current.results += current.guesses

    def _chain_drafts(self, works: list[Work]) -> None:
        """Extend each guess by feeding the MTP layer its own output, without leaving the device."""
        chains = []
        for work in works:
            work.drafts = mx.array(work.draft.known, mx.uint32)
            if guess := work.sequence.guess:
                # A window would slide past what the real pass needs, so the chain extends a copy.
                # A global cache's copy shares its buffers, and writes only beyond the committed length.
                chains.append(Chain(work, copy.copy(work.span.caches[MTP_LAYER]), work.drafts, guess.hidden))
        depth = 0
        while chains := [link for link in chains if link.work.draft.chained > depth]:
            spans = [Span([link.cache], link.work.span.position + depth, 1) for link in chains]
            last_tokens = join([link.token for link in chains])
            states = self.runner.mtp(last_tokens, join([link.hidden for link in chains]), spans)
            depth += 1
            ones = [1] * len(chains)
            tokens, _ = _sample(self.draft_head(states), [link.work for link in chains], ones, ahead=depth)
            self.runner.submit_draft(tokens, spans)
            for link, (token, hidden) in zip(chains, split_rows([tokens, states], ones), strict=True):
                link.token, link.hidden = token, hidden
                link.work.drafts = mx.concatenate([link.work.drafts, token])


def _inputs(work: Work) -> list[Tokens]:
    """The tokens of a work's rows."""
    sequence = work.sequence
    read = sequence.tokens[work.span.position : work.end] if sequence.pending is None else sequence.pending
    if work.draft.chained and work.drafts is not None:
        return [read, work.drafts]
    return [read, work.draft.known]


def _following(work: Work) -> list[Tokens]:
    """The token after each of a work's rows: known within a prompt, and otherwise just sampled."""
    sequence = work.sequence
    if sequence.pending is None:
        return [sequence.tokens[work.span.position + 1 : work.end + 1]]
    return [sequence.tokens[work.span.position + 1 : work.end], sequence.pending]


def _sample(logits: mx.array, works: list[Work], counts: list[int], ahead: int) -> Samples:
    """Row i of a work gives its token at `end + ahead + i`. Any `ahead` but 0 is drafting."""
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
        rows = work.sequence.adjust(rows, None if drafting else work.drafts, drafting)
        own_tokens, own_confidence = sample(rows, noise_keys(own_keys), work.sequence.request.sampling)
        tokens.append(own_tokens)
        confidence.append(own_confidence)
    return Samples(join(tokens), join(confidence))


def _sampled_rows(works: list[Work]) -> mx.array | None:
    """None if that is all of them, or none: then nothing depends on them, and they are never computed."""
    rows: list[int] = []
    end = 0
    for work in works:
        end += work.span.rows
        rows += range(end - work.sampled, end)
    return mx.array(rows) if 0 < len(rows) < end else None
