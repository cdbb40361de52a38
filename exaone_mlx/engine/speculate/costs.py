"""What drafting costs on this machine, learned from the steps that it runs."""

import math
from typing import NamedTuple


class Shape(NamedTuple):
    """What a step has beyond a plain step of one sequence. A step's time is taken to be linear in these counts."""

    sequences: float
    rows: float
    drafter_passes: float
    drafter_rows: float


class Prices(NamedTuple):
    """In plain steps of a batch, when every sequence of the batch drafts."""

    row: float  # one more row each
    drafter: float  # one pass of a drafter's network, with one row each
    drafter_row: float = 0.0  # one more row each, in that pass


# The cost of each count, in plain steps. On the cheap side for an MoE, so that drafting is tried before it is dropped.
PRIOR = Shape(sequences=0.02, rows=0.3, drafter_passes=0.03, drafter_rows=0.01)
PRIOR_DEVIATION = Shape(sequences=0.03, rows=0.3, drafter_passes=0.05, drafter_rows=0.1)
DRIFT = 0.001  # the share of the prior's variance that returns at each update, since costs change with the context
NOISE = 0.1  # the standard deviation of the log ratio of two steps' times
MAX_ERROR = 0.15  # in that log ratio, so that a stall counts for little
MIN_COST = 0.002
RETRY = 0.0005  # each step takes this share off a row's cost above the prior: a row that is never tried teaches nothing
MAX_SLOWED_ROWS = 8  # tracing slows a pass of up to this many rows; a longer one keeps the device busy meanwhile
DISK_MEMORY = 0.97
ROWS = Shape._fields.index("rows")


class CostModel:
    """Learns from how a step's time changes when its shape does.

    Only neighbouring steps are compared, so a machine that slows down does not mislead the model. What one batch
    size teaches holds for the next.

    Waiting for streamed experts varies too much from step to step for that. Its mean is added to the cost of a row,
    since each row brings experts of its own.
    """

    def __init__(self) -> None:
        self._costs = list(PRIOR)
        self._variances = [deviation**2 for deviation in PRIOR_DEVIATION]
        # Fading sums: of the time spent waiting, in plain steps, and of the rows that caused the waiting.
        self._disk_cost = self._disk_rows = 0.0
        self._last: tuple[Shape, float] | None = None
        self._traced: set[tuple[float, bool]] = set()

    def prices(self, batch: int) -> Prices:
        cost = Shape(*self._costs)
        disk = self._disk_cost / self._disk_rows if self._disk_rows else 0.0
        plain = 1 + (batch - 1) * (cost.sequences + cost.rows) + batch * disk
        drafter_row = batch * cost.drafter_rows / plain
        return Prices(batch * (cost.rows + disk) / plain, cost.drafter_passes / plain + drafter_row, drafter_row)

    def observe(self, shape: Shape, seconds: float, waited: float = 0.0) -> None:
        """`waited` is the part of `seconds` that went to the disk."""
        graph = (shape.rows, shape.drafter_passes > 0)
        if shape.rows < MAX_SLOWED_ROWS and graph not in self._traced:  # a graph's first run pays for its tracing
            self._traced.add(graph)
            return
        computing = max(1e-9, seconds - waited)
        self._disk_cost = DISK_MEMORY * self._disk_cost + waited / computing * self._time(shape)
        self._disk_rows = DISK_MEMORY * self._disk_rows + 1 + shape.rows
        if self._last and self._last[0] != shape:
            self._update(self._last[0], shape, math.log(computing / self._last[1]))
        self._last = shape, computing
        self._costs[ROWS] -= RETRY * max(0.0, self._costs[ROWS] - PRIOR.rows)

    def _update(self, before: Shape, after: Shape, log_ratio: float) -> None:
        """A Kalman filter: each cost takes a share of the error, by how uncertain it is and how far its count moved."""
        time_before, time_after = self._time(before), self._time(after)
        error = log_ratio - math.log(time_after / time_before)
        error = max(-MAX_ERROR, min(error, MAX_ERROR))
        slopes = [new / time_after - old / time_before for old, new in zip(before, after, strict=True)]
        total = NOISE**2 + sum(variance * slope**2 for variance, slope in zip(self._variances, slopes, strict=True))
        for term, slope in enumerate(slopes):
            gain = self._variances[term] * slope / total
            self._costs[term] = max(MIN_COST, self._costs[term] + gain * error)
            self._variances[term] *= 1 - gain * slope
            self._variances[term] += DRIFT * PRIOR_DEVIATION[term] ** 2

    def _time(self, shape: Shape) -> float:
        return 1 + sum(cost * count for cost, count in zip(self._costs, shape, strict=True))
