"""Chooses among the drafters at each step. Nothing here can change a reply, only how fast it comes."""

from collections.abc import Callable
from operator import attrgetter
from typing import Protocol

import mlx.core as mx

from ...machine.plan import MAX_SAMPLED_ROWS
from ..request import MAX_DRAFTS
from ..sequence import Sequence
from ..work import NO_DRAFT, Draft, Pass, Work
from .costs import CostModel, Prices, Shape


class Drafter(Protocol):
    """A source of drafts. A step calls these methods from top to bottom. A subclass needs only `plan`."""

    reads_hidden: bool = False  # whether `commit` needs the trunk's output for every row, or only for the sampled rows

    def plan(self, sequence: Sequence, limit: int, prices: Prices) -> Draft:
        """Offer up to `limit` tokens to follow the sequence. The offer with the highest speed is taken."""

    def propose(self, current: Pass) -> None:
        """Before the trunk runs, append to `work.drafts` the tokens that a draft promised to make on the device."""
        return

    def commit(self, current: Pass, hidden: mx.array, prices: Prices) -> None:
        """After sampling, add the drafter's own work to the pass. `hidden` is the trunk's output."""
        return

    def will_draft(self, work: Work, prices: Prices) -> bool:
        """Whether the next step may have a draft. If not, the next pass is built before this pass's token is known."""
        return True

    def learn(self, work: Work, sampled: list[int]) -> None:
        """`sampled` are the accepted drafts and the token after them. The sequence has already taken them."""
        return


class Speculator:
    def __init__(self, drafters: list[Drafter], disk_clock: Callable[[], float] = lambda: 0.0) -> None:
        """`disk_clock` gives the seconds that have gone so far to waiting for streamed experts."""
        self.drafters = drafters
        self._disk_clock, self._waited = disk_clock, 0.0
        self.costs = CostModel()
        self._prices = self.costs.prices(1)
        self._timed: tuple[Shape, float] | None = None  # the last step, and when it began

    @property
    def reads_hidden(self) -> bool:
        return any(drafter.reads_hidden for drafter in self.drafters)

    def plan(self, decoding: list[Sequence]) -> dict[Sequence, Draft]:
        self._prices = self.costs.prices(max(1, len(decoding)))
        spare_rows = max(0, MAX_SAMPLED_ROWS - len(decoding))
        drafts = {}
        for sequence in decoding:
            drafts[sequence] = self._best_draft(sequence, spare_rows)
            spare_rows -= drafts[sequence].length
        return drafts

    def _best_draft(self, sequence: Sequence, spare_rows: int) -> Draft:
        depth = sequence.request.depth
        limit = min(MAX_DRAFTS if depth is None else depth, sequence.room - 1, spare_rows)
        if limit <= 0 or sequence.pending is not None:
            return NO_DRAFT
        offers = [drafter.plan(sequence, limit, self._prices) for drafter in self.drafters]
        return max((offer for offer in offers if offer.length), key=attrgetter("speed"), default=NO_DRAFT)

    def propose(self, current: Pass) -> None:
        for drafter in self.drafters:
            drafter.propose(current)

    def commit(self, current: Pass, hidden: mx.array) -> None:
        for drafter in self.drafters:
            drafter.commit(current, hidden, self._prices)

    def will_draft(self, work: Work) -> bool:
        if work.sequence.request.depth == 0:
            return False
        return any(drafter.will_draft(work, self._prices) for drafter in self.drafters)

    def learn(self, work: Work, sampled: list[int]) -> None:
        for drafter in self.drafters:
            drafter.learn(work, sampled)

    def start_clock(self, current: Pass, now: float) -> None:
        """For a step that began at `now`, and whose time is that of this one decoding pass."""
        rows = sum(span.rows for span in current.spans)
        shape = Shape(len(current.works) - 1, rows - 1, len(current.drafter_rows), sum(current.drafter_rows))
        self._timed = shape, now

    def stop_clock(self, now: float) -> None:
        waited_before, self._waited = self._waited, self._disk_clock()
        if self._timed:
            shape, started = self._timed
            self.costs.observe(shape, now - started, self._waited - waited_before)
        self._timed = None
