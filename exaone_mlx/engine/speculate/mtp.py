"""Drafts with the model's multi-token prediction (MTP) layer, which predicts the token after the next one.

The layer runs at the end of the trunk's pass, and leaves a first draft for each sequence. The next step then decides
whether that draft is worth a row, and how many more to chain after it.
"""

import copy
import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import mlx.core as mx

from ...machine import plan
from ...model.cache import LayerCache
from ...model.linear import Matrix
from ...model.network import pick
from ...model.runner import ALWAYS_WIDE_ROWS, MTP_LAYER, Runner, Span, split_rows
from ..sequence import Sequence
from ..work import NO_DRAFT, Draft, Pass, Samples, Work, join, sample_rows, token_array
from .costs import Prices
from .draft_head import DraftHead
from .speculator import Drafter

log = logging.getLogger(__name__)
HOPELESS_MISSES = 64

MAX_AUTO_DEPTH = 6
CONFIDENCE_BINS = 8
PROBE_STEPS = 16  # while drafting does not pay, a first draft is made this often, and compared with the sampled token
UNDRAFTED_STEPS = 64  # a step goes without drafts this often, or a steady depth would never show what a row costs
# In a full batch, drafts take the pass off wide command buffers. When a row's price is higher than this,
# drafts could gain too little to pay for that, or for probing.
MAX_PRICE_IN_FULL_BATCH = 0.7
LONG_MEMORY, REPLY_MEMORY, SPEED_MEMORY = 0.99, 0.95, 0.9
PRIOR_WEIGHT = 4  # in expected hits


class HitRatio:
    """Recent hits, for each hit that was expected."""

    def __init__(self, memory: float = LONG_MEMORY) -> None:
        self.memory = memory
        self.hits = self.expected = 0.0

    def add(self, hit: bool, expected: float = 1.0) -> None:
        self.hits = self.memory * self.hits + hit
        self.expected = self.memory * self.expected + expected

    def estimate(self, prior: float) -> float:
        return (self.hits + PRIOR_WEIGHT * prior) / (self.expected + PRIOR_WEIGHT)


class DepthPolicy:
    """Adds a draft while its chance of acceptance is worth its row."""

    def __init__(self) -> None:
        self._by_confidence: dict[int, HitRatio] = defaultdict(HitRatio)  # of first drafts
        self._by_depth: dict[int, HitRatio] = defaultdict(HitRatio)
        # Replies differ in how predictable they are.
        self._by_reply: WeakKeyDictionary[Sequence, HitRatio] = WeakKeyDictionary()
        self._tokens, self._cost = 1.3, 1.0  # moving averages of what a step with a first draft yields and costs
        self._steps = 0

    def wants_first_drafts(self, batch: int, prices: Prices, copied_rows: int = 0) -> bool:
        """Asked once a step. The layer would run on the `copied_rows` too, since any may be the last accepted."""
        self._steps += 1
        if batch >= ALWAYS_WIDE_ROWS and prices.row >= MAX_PRICE_IN_FULL_BATCH:
            return False
        cost = self._cost + prices.drafter_row * copied_rows / batch
        return self._tokens > cost or self._steps % PROBE_STEPS == 0

    def choose(self, sequence: Sequence, confidence: float, prices: Prices) -> tuple[int, float]:
        """The depth, and the tokens that it is expected to yield in the time of a plain step."""
        usual_speed = max(1.0, self._tokens / self._cost)
        ease = self._ratio_of(sequence).estimate(1)
        depth, tokens, cost = 0, 1.0, 1 + prices.drafter
        chance, price = min(1.0, ease * self._chance(confidence, 0)), prices.row
        while depth < MAX_AUTO_DEPTH and chance > usual_speed * price:
            depth, tokens, cost = depth + 1, tokens + chance, cost + price
            chance *= min(1.0, ease * self._chance(confidence, depth))
            price = prices.row + prices.drafter
        self._tokens = SPEED_MEMORY * self._tokens + (1 - SPEED_MEMORY) * tokens
        self._cost = SPEED_MEMORY * self._cost + (1 - SPEED_MEMORY) * cost
        return depth if self._steps % UNDRAFTED_STEPS else 0, tokens / cost

    def learn(self, sequence: Sequence, confidence: float, hits: list[bool]) -> None:
        """`hits` says of each draft whether it was right, up to the first that was not."""
        for depth, hit in enumerate(hits):
            self._ratio_of(sequence).add(hit, self._chance(confidence, depth))
            self._by_depth[depth].add(hit)
        self._by_confidence[int(confidence * CONFIDENCE_BINS)].add(hits[0])

    def _ratio_of(self, sequence: Sequence) -> HitRatio:
        return self._by_reply.setdefault(sequence, HitRatio(REPLY_MEMORY))

    def _chance(self, confidence: float, depth: int) -> float:
        """The chance that a draft is right, if the `depth` drafts before it were."""
        if depth:
            return self._by_depth[depth].estimate(prior=self._by_depth[0].estimate(0.7))
        return self._by_confidence[int(confidence * CONFIDENCE_BINS)].estimate(prior=confidence)


class FirstDraft(NamedTuple):
    """The layer's draft of a sequence's next token, and the state from which the layer drafts further."""

    token: int
    confidence: float
    hidden: mx.array


@dataclass
class Chain:
    """How far a work's drafting has got."""

    work: Work
    cache: LayerCache
    token: mx.array
    hidden: mx.array


class MTPDrafter(Drafter):
    reads_hidden = True

    def __init__(self, runner: Runner, head: Matrix) -> None:
        self.policy = DepthPolicy()
        self.first_drafts: WeakKeyDictionary[Sequence, FirstDraft] = WeakKeyDictionary()
        self._runner = runner
        self._head = DraftHead(head, plan.DRAFT_VOCABULARY)
        # The first drafts that the last pass left on the device: all rows' samples and states, and a work's first row.
        self._unread: WeakKeyDictionary[Work, tuple[Samples, mx.array, int]] = WeakKeyDictionary()
        self._misses_in_a_row = 0
        self._warned = False

    def plan(self, sequence: Sequence, limit: int, prices: Prices) -> Draft:
        first = self.first_drafts.get(sequence)
        if first is None:
            return NO_DRAFT
        depth, speed = limit, 1.0
        if sequence.request.depth is None:
            depth, speed = self.policy.choose(sequence, first.confidence, prices)
        return Draft([first.token], min(depth, limit) - 1, speed, self) if depth else NO_DRAFT

    def first_token(self, sequence: Sequence) -> int | None:
        first = self.first_drafts.get(sequence)
        return first.token if first else None

    def propose(self, current: Pass) -> None:
        """Extend each first draft by feeding the layer its own output, without leaving the device."""
        chains = []
        for work in current.works:
            if work.draft.drafter is self and work.draft.on_device:
                # A window would slide past what the real pass needs, so the chain extends a copy of the cache.
                # A global cache's copy shares its buffers, and writes only beyond the committed length.
                cache = copy.copy(work.span.caches[MTP_LAYER])
                chains.append(Chain(work, cache, work.drafts, self.first_drafts[work.sequence].hidden))
        depth = 0
        while chains := [link for link in chains if link.work.draft.on_device > depth]:
            spans = [Span([link.cache], link.work.span.position + depth, 1) for link in chains]
            last_tokens = join([link.token for link in chains])
            states = self._runner.mtp(last_tokens, join([link.hidden for link in chains]), spans)
            depth += 1
            ones = [1] * len(chains)
            tokens, _ = sample_rows(self._head(states), [link.work for link in chains], ones, ahead=depth)
            self._runner.submit_draft(tokens, spans)
            current.drafter_rows.append(len(chains))
            for link, (token, hidden) in zip(chains, split_rows([tokens, states], ones), strict=True):
                link.token, link.hidden = token, hidden
                link.work.drafts = mx.concatenate([link.work.drafts, token])

    def commit(self, current: Pass, hidden: mx.array, prices: Prices) -> None:
        """Run the layer on each row, with the token after that row.

        Whichever row turns out to be the last accepted, its cache entries and its first draft are then already there.
        """
        self._show_states(current, hidden)
        self._unread.clear()
        following = token_array([piece for work in current.works for piece in work.following()])
        if not self._wants_first_drafts(current, prices):
            self._runner.fill_mtp_cache(following, hidden, current.spans)
            return
        works = current.works
        states = self._runner.mtp(following, hidden, current.spans)
        states = pick(states, current.sampled_rows)
        self._head.follow(work.sequence for work in works)
        samples = sample_rows(self._head(states), works, [work.sampled for work in works], ahead=1)
        current.results += [*samples, states]
        current.drafter_rows.append(len(hidden))
        first_row = 0
        for work in works:
            self._unread[work] = samples, states, first_row
            first_row += work.sampled

    def will_draft(self, work: Work, prices: Prices) -> bool:
        return work in self._unread

    def learn(self, work: Work, sampled: list[int]) -> None:
        sequence, accepted = work.sequence, len(sampled) - 1
        # A first draft can be compared with the sampled token even if it got no row.
        if first := self.first_drafts.pop(sequence, None):
            verified = work.draft.length if work.draft.drafter is self else 0
            deeper = [depth < accepted for depth in range(1, min(verified, len(sampled)))]
            self.policy.learn(sequence, first.confidence, [first.token == sampled[0], *deeper])
            self._watch_for_damage(first.token == sampled[0])

        unread = self._unread.pop(work, None)
        if unread and sequence.uncomputed == 1:  # not if more tokens were written for the model
            samples, states, row = unread
            row += accepted
            confidence = samples.confidence.tolist()[row]
            if not math.isnan(confidence):
                self.first_drafts[sequence] = FirstDraft(
                    samples.tokens.tolist()[row], confidence, states[row : row + 1]
                )

    def _wants_first_drafts(self, current: Pass, prices: Prices) -> bool:
        if not current.only_decodes:
            return False
        copied_rows = sum(work.draft.length for work in current.works if work.draft.drafter is not self)
        may_pay = self.policy.wants_first_drafts(len(current.works), prices, copied_rows)
        depths = [work.sequence.request.depth for work in current.works]
        return any(depths) or (may_pay and None in depths)

    def _show_states(self, current: Pass, hidden: mx.array) -> None:
        sampled_hidden, row = pick(hidden, current.sampled_rows), 0
        for work in current.sampling:
            self._head.observe(work.sequence, sampled_hidden, row)
            row += work.sampled

    def _watch_for_damage(self, hit: bool) -> None:
        self._misses_in_a_row = 0 if hit else self._misses_in_a_row + 1
        if self._misses_in_a_row == HOPELESS_MISSES and not self._warned:
            self._warned = True
            log.warning(
                "The MTP layer has drafted wrong %d times in a row, so it brings no speed-up; "
                "its weights may be damaged, or it may need `exaone-mlx train-drafter`.",
                HOPELESS_MISSES,
            )
