"""The MTP layer as a drafter: it proposes before a pass, and commits what the pass sampled.

The other drafter, which copies, runs on the host and is in lookup.py. The policy chooses between them.
"""

import copy
import logging
import math
from dataclasses import dataclass

import mlx.core as mx

from ... import memory_plan
from ...model.cache import LayerCache
from ...model.linear import Matrix
from ...model.network import pick
from ...model.runner import MTP_LAYER, Runner
from ...model.spans import Span, split_rows
from ..sequence import Guess
from ..work import Guesses, Pass, Work, join, sample_rows, token_array
from .draft_head import DraftHead

log = logging.getLogger(__name__)
HOPELESS_MISSES = 64


@dataclass
class Chain:
    """Where a work's drafting has got to."""

    work: Work
    cache: LayerCache
    token: mx.array
    hidden: mx.array


class MTPDrafter:
    def __init__(self, runner: Runner, head: Matrix) -> None:
        self._runner = runner
        self._head = DraftHead(head, memory_plan.DRAFT_VOCABULARY)
        self._misses_in_a_row = 0
        self._warned = False

    def propose(self, works: list[Work]) -> None:
        """Extend each guess by feeding the MTP layer its own output, without leaving the device."""
        chains = []
        for work in works:
            if work.draft.chained:
                assert work.sequence.guess
                # A window would slide past what the real pass needs, so the chain extends a copy.
                # A global cache's copy shares its buffers, and writes only beyond the committed length.
                cache = copy.copy(work.span.caches[MTP_LAYER])
                chains.append(Chain(work, cache, work.drafts, work.sequence.guess.hidden))
        depth = 0
        while chains := [link for link in chains if link.work.draft.chained > depth]:
            spans = [Span([link.cache], link.work.span.position + depth, 1) for link in chains]
            last_tokens = join([link.token for link in chains])
            states = self._runner.mtp(last_tokens, join([link.hidden for link in chains]), spans)
            depth += 1
            ones = [1] * len(chains)
            tokens, _ = sample_rows(self._head(states), [link.work for link in chains], ones, ahead=depth)
            self._runner.submit_draft(tokens, spans)
            for link, (token, hidden) in zip(chains, split_rows([tokens, states], ones), strict=True):
                link.token, link.hidden = token, hidden
                link.work.drafts = mx.concatenate([link.work.drafts, token])

    def observe(self, works: list[Work], hidden: mx.array) -> None:
        """`hidden` is the trunk's output for the sampled rows."""
        row = 0
        for work in works:
            self._head.observe(work.sequence, hidden, row)
            row += work.sampled

    def commit(self, current: Pass, hidden: mx.array, guess: bool) -> None:
        """Run the layer on each row, with the token after it.

        Whichever row turns out to be the last accepted, its entries and its guess are then already there.
        """
        following = token_array([piece for work in current.works for piece in work.following()])
        if not guess:
            self._runner.fill_mtp_cache(following, hidden, current.spans)
            return
        states = pick(self._runner.mtp(following, hidden, current.spans), current.sampled_rows)
        works = current.sampling
        self._head.follow(work.sequence for work in works)
        tokens, confidence = sample_rows(self._head(states), works, [work.sampled for work in works], ahead=1)
        current.guesses = Guesses(tokens, confidence, states)
        current.results += current.guesses

    def score(self, guess: Guess, sampled: int) -> None:
        self._misses_in_a_row = 0 if guess.token == sampled else self._misses_in_a_row + 1
        if self._misses_in_a_row == HOPELESS_MISSES and not self._warned:
            self._warned = True
            log.warning(
                "The MTP layer has guessed wrong %d times in a row, so it brings no speed-up; "
                "its weights may be damaged, or it may need `exaone-mlx train-drafter`.",
                HOPELESS_MISSES,
            )


def guess_at(guesses: Guesses, row: int) -> Guess | None:
    confidence = guesses.confidence.tolist()[row]
    if math.isnan(confidence):
        return None
    return Guess(guesses.tokens.tolist()[row], confidence, guesses.hidden[row : row + 1])
