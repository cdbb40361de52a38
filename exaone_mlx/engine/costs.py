"""What drafting costs on this machine, learned from the steps that it runs."""

import statistics
from collections import deque
from typing import NamedTuple

import numpy as np

REFIT_STEPS = 4
FORGET_STEPS = 1500
# Always making the best choice would never tell a row's cost from the drafter's. So once in each
# period of forgetting, after a short reply would have ended, these (depth, guess) are run.
EXPERIMENTS = dict(enumerate([(0, True)] * 3 + [(2, True)] * 3 + [(0, False)] * 3, 24))


class Prices(NamedTuple):
    """In plain steps."""

    row: float  # one more row in the pass
    drafter: float  # one pass of the MTP layer and its head


class CostModel:
    """Fits seconds = plain + row x drafted rows + drafter x MTP passes, for one batch size and context scale."""

    def __init__(self, batch: int) -> None:
        # On the cheap side of an MoE's costs, so that drafting is tried before it is ruled out.
        self.prior = self.prices = Prices(0.3 / batch, 0.05 / batch**0.5)
        self._batch = batch
        self._times: dict[tuple[int, int], deque[float]] = {}
        self._last_seen: dict[tuple[int, int], int] = {}
        self._steps = 0

    @property
    def experiment(self) -> tuple[int, bool] | None:
        return EXPERIMENTS.get(self._steps % FORGET_STEPS)

    def observe(self, rows: int, passes: int, seconds: float) -> None:
        shape = (rows, passes)
        if shape in self._times:
            self._times[shape].append(seconds)
        else:  # its first run pays for tracing
            self._times[shape] = deque(maxlen=7)
        self._steps += 1
        self._last_seen[shape] = self._steps
        if self._steps % REFIT_STEPS == 0:
            self._fit()

    def _fit(self) -> None:
        equations, targets = [], []
        for shape, times in self._times.items():
            if times and self._steps - self._last_seen[shape] < FORGET_STEPS:
                weight = len(times) ** 0.5
                equations.append(np.array([1, *shape]) * weight / max(1e-9, statistics.median_low(times)))
                targets.append(weight)
        if not equations:
            return
        pull = 0.4 * equations[0][0] / targets[0]
        equations.append(np.array([-self.prior.row, 1, 0]) * pull * self._batch)
        equations.append(np.array([-self.prior.drafter, 0, 1]) * pull)
        plain, row, drafter = np.linalg.lstsq(np.array(equations), np.array([*targets, 0, 0]))[0]
        if plain > 0:
            # Rounded, so that ranks on different processors reach the same decisions.
            self.prices = Prices(*(round(max(0.01 / self._batch, float(cost / plain)), 4) for cost in (row, drafter)))
