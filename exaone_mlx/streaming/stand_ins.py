"""For `approximate_experts`: an expert in memory stands in for a missing one that the router likes little more."""

import mlx.core as mx
import numpy as np

from ..model.moe import Router

# As published for the same method in github.com/beamivalice/sushi.
LEAST_AFFINITY = 0.8  # of a stand-in, over that of the expert that it replaces
MOST_IN_A_ROW = 3  # then the expert is read, so that one in steady use gets a slot


class StandIns:
    """Of one layer. A stand-in takes over the score of the expert that it replaces."""

    def __init__(self, router: Router) -> None:
        self._router, self._bias = router, np.array(router.bias)
        self._times_replaced = np.zeros(len(self._bias), int)  # by expert, since it was last read

    def affinities(self, x: mx.array) -> mx.array:
        """The router's unnormalized score for every expert, [rows, experts]."""
        return mx.sigmoid(self._router.logits(x))

    def reroute(self, routing: np.ndarray, affinities: np.ndarray, holds: np.ndarray) -> np.ndarray:
        """A missing expert is replaced in all of its rows or in none, since one row would have it read anyway."""
        routing = routing.copy()
        for expert in np.unique(routing[~holds[routing]]):
            rows, places = np.nonzero(routing == expert)
            is_eligible = holds & (affinities[rows] >= LEAST_AFFINITY * affinities[rows, expert, None])
            np.put_along_axis(is_eligible, routing[rows], False, axis=1)  # no row has an expert twice
            if is_eligible.any(axis=1).all() and self._times_replaced[expert] < MOST_IN_A_ROW:
                routing[rows, places] = np.where(is_eligible, affinities[rows] + self._bias, -np.inf).argmax(axis=1)
                self._times_replaced[expert] += 1
            else:
                self._times_replaced[expert] = 0
        return routing
