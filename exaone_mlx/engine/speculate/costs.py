"""What drafting costs on this machine, learned from the steps that it runs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...model.runner import MAX_COMPILED_ROWS


class Experiment(NamedTuple):
    depth: int
    guess: bool


# Always making the best choice might never tell a row's cost from the drafter's. So once in each
# period, after a short reply would have ended, these steps are run.
EXPERIMENT_PERIOD = 1500
FIRST_EXPERIMENT = 24
ONLY_GUESS, ONE_DRAFT, PLAIN = Experiment(0, True), Experiment(1, True), Experiment(0, False)
EXPERIMENTS = dict(enumerate([ONLY_GUESS] * 2 + [ONE_DRAFT] * 2 + [PLAIN] * 3, FIRST_EXPERIMENT))
CHANGES_KEPT = 256
NOISE = 0.07  # the standard deviation of the ratio of two steps' times
DEGREES_OF_FREEDOM = 4  # of Student's t
MIN_COST = 0.002  # in plain steps
DISK_MEMORY = 0.97  # the share of the sums of disk waits that is kept at each step

DiskClock = Callable[[], float]  # the seconds spent so far on waiting for streamed experts


class Shape(NamedTuple):
    """What a step has beyond a plain step of one sequence. Its time is taken to be linear in these."""

    sequences: float
    rows: float
    mtp_passes: float
    mtp_rows: float

    @classmethod
    def of(cls, drafted: list[int], chained: list[int], guess: bool) -> "Shape":
        rows = len(drafted) + sum(drafted)
        mtp_passes, mtp_rows = max(chained), sum(chained)
        if guess:  # one more pass, over every row
            mtp_passes += 1
            mtp_rows += rows
        return cls(len(drafted) - 1, rows - 1, mtp_passes, mtp_rows)


class Started(NamedTuple):
    shape: Shape
    at: float


class Timed(NamedTuple):
    shape: Shape
    log_seconds: float


# In plain steps. On the cheap side of an MoE's costs, so that drafting is tried before it is ruled out.
PRIOR = Shape(sequences=0.02, rows=0.3, mtp_passes=0.03, mtp_rows=0.01)
# If `mtp_rows` could not move far, the fit would explain a costly drafter in a batch by cheap rows.
UNCERTAINTY = Shape(sequences=0.03, rows=0.3, mtp_passes=0.05, mtp_rows=0.1)


class Prices(NamedTuple):
    """In plain steps, for drafting in every sequence of a batch."""

    row: float  # one more row each
    drafter: float  # one pass of the MTP layer and its head


class CostModel:
    """Fits the costs of a `Shape`'s terms to how a step's time changes when its shape does.

    Only neighbouring steps are compared, so a machine that slows down does not mislead it. What one
    batch size teaches holds for the next.

    Waiting for streamed experts varies too much from step to step for that. It is kept out of the fit, and its mean
    is added to the cost of a row, since each row brings experts of its own.
    """

    def __init__(self, disk_clock: DiskClock | None = None) -> None:
        self._disk_clock = disk_clock or (lambda: 0.0)
        self._waited_before = 0.0
        self._disk_cost = self._disk_rows = 0.0  # fading sums, of plain steps and of the rows that caused them
        self._costs = np.array(PRIOR)
        self._shapes = np.zeros((2, CHANGES_KEPT, len(PRIOR)))  # before and after each change
        self._log_ratios = np.zeros(CHANGES_KEPT)
        self._last: Timed | None = None
        self._traced: set[tuple[float, bool]] = set()
        self._steps = self._changes = 0
        self._timing: Started | None = None

    @property
    def experiment(self) -> Experiment | None:
        return EXPERIMENTS.get(self._steps % EXPERIMENT_PERIOD)

    def prices(self, batch: int) -> Prices:
        cost = Shape(*self._costs.tolist())
        disk = self._disk_cost / self._disk_rows if self._disk_rows else 0.0
        plain = 1 + (batch - 1) * (cost.sequences + cost.rows) + batch * disk
        row = batch * (cost.rows + disk) / plain
        drafter = (cost.mtp_passes + batch * cost.mtp_rows) / plain
        # Rounded, so that ranks on different processors reach the same decisions.
        return Prices(round(row, 4), round(drafter, 4))

    def begin_step(self) -> None:
        self._waited_before = self._disk_clock()

    def start_clock(self, shape: Shape, now: float) -> None:
        self._timing = Started(shape, now)

    def stop_clock(self, now: float) -> None:
        if self._timing:
            shape, started = self._timing
            self._timing = None
            self.observe(shape, now - started, self._disk_clock() - self._waited_before)

    def observe(self, shape: Shape, seconds: float, waited: float = 0.0) -> None:
        """`waited` is the part of `seconds` that went to the disk."""
        self._steps += 1
        graph = (shape.rows, shape.mtp_passes > 0)
        if shape.rows < MAX_COMPILED_ROWS and graph not in self._traced:  # its first run pays for tracing
            self._traced.add(graph)
            return
        computing = max(1e-9, seconds - waited)
        plain_step = computing / (1 + float(self._costs @ shape))
        self._disk_cost = DISK_MEMORY * self._disk_cost + waited / plain_step
        self._disk_rows = DISK_MEMORY * self._disk_rows + (1 + shape.rows)

        before, after = self._last, Timed(shape, math.log(computing))
        self._last = after
        if before and before.shape != after.shape:
            slot = self._changes % CHANGES_KEPT
            self._shapes[:, slot] = before.shape, after.shape
            self._log_ratios[slot] = after.log_seconds - before.log_seconds
            self._changes += 1
            self._improve()

    def _improve(self) -> None:
        """One Gauss-Newton step, with the weights of Student's t so that a stall counts for little."""
        # 1. How far each change's log ratio is from the predicted one, and how that moves with each cost.
        times = 1 + self._shapes @ self._costs
        time_before, time_after = times
        errors = self._log_ratios - np.log(time_after / time_before)
        slope_before, slope_after = self._shapes / times[..., None]
        slopes = slope_after - slope_before

        # 2. Weighted least squares, pulled towards the prior.
        weights = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM * NOISE**2 + errors**2)
        weighted = slopes.T * weights
        pull = 1 / np.square(UNCERTAINTY)
        curvature = weighted @ slopes + np.diag(pull)
        gradient = weighted @ errors + pull * (PRIOR - self._costs)
        self._costs = np.maximum(self._costs + np.linalg.solve(curvature, gradient), MIN_COST)
