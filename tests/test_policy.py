"""The draft policy, against a simulated machine and drafter."""

import random

import pytest

from exaone_mlx.engine.policy import DraftPolicy
from exaone_mlx.engine.request import Request
from exaone_mlx.engine.sequence import Guess, Sequence


class Simulation:
    def __init__(self, row_cost):
        self.policy, self.row_cost, self.rng = DraftPolicy(), row_cost, random.Random(0)
        self.sequence = Sequence(Request([1], 10**9), print, type("Cache", (), {"length": 0}), 10)
        self.sequence.lookup = None

    def speedup(self, acceptance, steps=400):
        policy, sequence, tokens, time = self.policy, self.sequence, 0, 0.0
        for _ in range(steps):
            policy.begin_step([sequence])
            draft = policy.choose(sequence)
            guess = policy.wants_guess(sequence)
            right = next(i for i in range(999) if self.rng.random() > acceptance)
            sampled = [int(right > 0)] * (1 + min(right, draft.length))
            policy.score(sequence, draft, sampled)
            cost = 1 + self.row_cost * draft.length + 0.06 * (guess + draft.chained)
            policy.costs.observe(draft.length, guess + draft.chained, cost * self.rng.uniform(0.95, 1.05))
            sequence.guess = Guess(1, 0.7, None) if guess else None
            tokens, time = tokens + len(sampled), time + cost
        return tokens / time


@pytest.mark.parametrize("row_cost", [0.05, 0.35, 1.0])
@pytest.mark.parametrize("acceptance", [0.2, 0.6, 0.8, 0.95])
def test_it_comes_close_to_the_best_fixed_depth(row_cost, acceptance):
    best = max(sum(acceptance**i for i in range(d + 1)) / (1 + (row_cost + 0.06) * d) for d in range(7))
    simulation = Simulation(row_cost)
    simulation.speedup(acceptance, 100)
    assert simulation.speedup(acceptance, 3000) > (0.97 if best == 1 else 0.94) * best


def test_it_probes_again_after_giving_up():
    simulation = Simulation(0.35)
    simulation.speedup(0.05, 1000)
    simulation.speedup(0.9, 400)
    assert simulation.speedup(0.9) > 1.35
