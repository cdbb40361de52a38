"""Chooses how much to draft: a row is added while its chance of acceptance is worth its cost.

Nothing here can change a reply, only how fast it comes.
"""

from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...model.runner import MAX_COMPILED_ROWS
from ..request import MAX_DRAFTS
from ..sequence import Sequence
from .copying import CopyOdds
from .costs import CostModel, DiskClock

MAX_AUTO_DEPTH = 6
CONFIDENT_COPY = 3  # after a copy this long the next draft is most likely a copy too, and needs no guess
PROBE_STEPS = 16
# In a full batch one more row takes the pass off the compiled and fused path. At a higher price than this,
# drafts could gain too little to pay for that, or for finding out whether they do.
MAX_PRICE_IN_FULL_BATCH = 0.7
CONFIDENCE_BINS = 8
DEPTH_FADE = 0.998  # at each guess, so that a depth that was given up gets tried again
PROBE_FADE = 0.9  # a probe stands for all the steps since the last one
HIT_RATIO_MEMORY = 0.95
HIT_RATIO_NOISE = 0.1  # a reply that falls this far short of its expected hits may do so by chance


class Draft(NamedTuple):
    """Tokens known on the host, then a number that the MTP layer adds on the device."""

    known: list[int]
    chained: int = 0
    copied: bool = False

    @property
    def length(self) -> int:
        return len(self.known) + self.chained

    def at_most(self, length: int) -> "Draft":
        known = self.known[:length]
        return Draft(known, min(self.chained, length - len(known)), self.copied)


NO_DRAFT = Draft([])


class Rate:
    """How often something has been right lately."""

    def __init__(self, memory: float = 0.99) -> None:
        self.memory = memory
        self.hits = self.tries = 0.0

    def add(self, hit: bool, tries: float = 1.0) -> None:
        self.hits, self.tries = self.memory * self.hits + hit, self.memory * self.tries + tries

    def fade(self, factor: float) -> None:
        self.hits, self.tries = factor * self.hits, factor * self.tries

    def estimate(self, prior: float) -> float:
        return (self.hits + 4 * prior) / (self.tries + 4)


class DraftPolicy:
    def __init__(self, disk_clock: DiskClock | None = None) -> None:
        self._costs_by_context: dict[int, CostModel] = defaultdict(lambda: CostModel(disk_clock))
        self.costs = self._costs_by_context[0]
        self._prices = self.costs.prices(1)
        self._guesses, self._calibration = Rate(), Rate()
        self._by_confidence: dict[int, Rate] = defaultdict(Rate)
        self._by_depth: dict[int, Rate] = defaultdict(Rate)
        # Replies differ in how predictable they are. This is each one's hits for every hit that was expected.
        self._hit_ratios: WeakKeyDictionary[Sequence, Rate] = WeakKeyDictionary()
        self._copies = CopyOdds()
        self._tokens, self._cost = 1.3, 1.0  # what recent guesses were expected to yield and to cost
        self._worth_guessing = True
        self._steps = 0

    def begin_step(self, decoding: list[Sequence]) -> None:
        self.costs = self._costs_by_context[(sum(len(sequence.tokens) for sequence in decoding) // 16384).bit_length()]
        self.costs.begin_step()
        self._prices = self.costs.prices(len(decoding))
        self._worth_guessing = len(decoding) < MAX_COMPILED_ROWS or self._prices.row < MAX_PRICE_IN_FULL_BATCH
        self._steps += 1

    def wants_guess(self, sequence: Sequence, draft: Draft) -> bool:
        """A guess is scored even if it is never drafted, so probing costs only the MTP layer."""
        if sequence.request.depth is not None:
            return sequence.request.depth > 0
        if not self._worth_guessing or (draft.copied and draft.length >= CONFIDENT_COPY):
            return False
        if experiment := self.costs.experiment:
            return experiment.guess
        return self._drafting_pays or self._steps % PROBE_STEPS == 0

    @property
    def _drafting_pays(self) -> bool:
        return self._tokens > self._cost

    def would_copy(self, sequence: Sequence) -> bool:
        return self._copy(sequence, MAX_DRAFTS)[0].length > 0

    def choose(self, sequence: Sequence) -> Draft:
        if sequence.pending is not None:
            return NO_DRAFT
        guess, depth, limit = sequence.guess, sequence.request.depth, sequence.room - 1
        if depth is not None:
            depth = min(depth, limit)
            return Draft([guess.token], depth - 1) if guess and depth else NO_DRAFT
        copy, copy_speed = self._copy(sequence, limit)
        if not guess:
            return copy
        hit_ratio = min(1.0, self._hit_ratio_of(sequence).estimate(1) + HIT_RATIO_NOISE)
        depth, speed = self._depth(guess.confidence, hit_ratio)
        if copy.length and copy_speed > speed:
            return copy
        if experiment := self.costs.experiment:
            depth = experiment.depth
        depth = min(depth, limit)
        return Draft([guess.token], depth - 1) if depth else NO_DRAFT

    def _hit_ratio_of(self, sequence: Sequence) -> Rate:
        return self._hit_ratios.setdefault(sequence, Rate(HIT_RATIO_MEMORY))

    def _chance(self, confidence: float, depth: int) -> float:
        """That a draft is right, if the `depth` drafts before it were."""
        if depth:
            return self._by_depth[depth].estimate(self._guesses.estimate(0.7))
        prior = min(1.0, confidence * self._calibration.estimate(0.9))
        return self._by_confidence[int(confidence * CONFIDENCE_BINS)].estimate(prior)

    def _depth(self, confidence: float, hit_ratio: float) -> tuple[int, float]:
        row, drafter = self._prices
        speed = max(1.0, self._tokens / self._cost)
        chance = hit_ratio * self._chance(confidence, 0)
        depth, tokens, cost, price = 0, 1.0, 1 + drafter, row
        while depth < MAX_AUTO_DEPTH and chance > speed * price:
            depth, tokens, cost = depth + 1, tokens + chance, cost + price
            chance *= hit_ratio * self._chance(confidence, depth)
            price = row + drafter
        weight = 0.05 if self._drafting_pays else 0.15
        self._tokens += weight * (tokens - self._tokens)
        self._cost += weight * (cost - self._cost)
        return depth, tokens / cost

    def _copy(self, sequence: Sequence, limit: int) -> tuple[Draft, float]:
        lookup = sequence.lookup
        if not lookup or not lookup.match:
            return NO_DRAFT, 1.0
        price = self._prices.row
        best, best_speed, chance, tokens = 0, 1.05, 1.0, 1.0
        for length in range(1, min(limit, len(lookup.proposal)) + 1):
            chance *= self._copies.chance(lookup.match.evidence + length - 1)
            tokens += chance
            if tokens / (1 + price * length) > best_speed:
                best, best_speed = length, tokens / (1 + price * length)
            if chance < price:
                break
        return Draft(lookup.proposal[:best], copied=True), best_speed

    def score(self, sequence: Sequence, draft: Draft, sampled: list[int]) -> None:
        """Learn from a step's tokens, before the sequence takes them."""
        if guess := sequence.guess:
            hit, hit_ratio = guess.token == sampled[0], self._hit_ratio_of(sequence)
            hit_ratio.add(hit, self._chance(guess.confidence, 0))
            for depth in () if draft.copied else range(1, min(draft.length, len(sampled))):
                hit_ratio.add(depth + 1 < len(sampled), self._chance(guess.confidence, depth))
                self._by_depth[depth].add(depth + 1 < len(sampled))
            self._guesses.add(hit)
            self._calibration.add(hit, guess.confidence)
            self._by_confidence[int(guess.confidence * CONFIDENCE_BINS)].add(hit)
            for rate in self._by_depth.values():
                rate.fade(DEPTH_FADE)
            if not self._drafting_pays:
                for rate in (hit_ratio, self._guesses, self._calibration, *self._by_confidence.values()):
                    rate.fade(PROBE_FADE)
        if (lookup := sequence.lookup) and lookup.match:
            for i, (proposed, token) in enumerate(zip(lookup.proposal, sampled, strict=False)):
                self._copies.add(lookup.match.evidence + i, proposed == token)
                if proposed != token:
                    break
