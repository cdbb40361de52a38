"""The draft policy, against a simulated machine and drafter."""

import random

import pytest

from exaone_mlx.engine.request import Request
from exaone_mlx.engine.sequence import Guess, Sequence
from exaone_mlx.engine.speculate.copying import Lookup
from exaone_mlx.engine.speculate.costs import CostModel, Shape
from exaone_mlx.engine.speculate.policy import DraftPolicy


def seconds(shape, row_cost):
    return 1 + row_cost * shape.rows + 0.04 * shape.mtp_passes + 0.01 * shape.mtp_rows


def started(prompt):
    sequence = Sequence(0, Request(prompt, 10**9), print)
    sequence.prepare(10, None)
    return sequence


class Simulation:
    def __init__(self, row_cost):
        self.policy, self.row_cost, self.rng = DraftPolicy(), row_cost, random.Random(0)

    def speedup(self, acceptance, steps=400, batch=1):
        policy, sequences, tokens, time = self.policy, [started([1]) for _ in range(batch)], 0, 0.0
        for _ in range(steps):
            policy.begin_step(sequences)
            drafts = [policy.choose(sequence) for sequence in sequences]
            guess = any(map(policy.wants_guess, sequences, drafts))
            for sequence, draft in zip(sequences, drafts, strict=True):
                right = next(i for i in range(999) if self.rng.random() > acceptance)
                sampled = [int(right > 0)] * (1 + min(right, draft.length))
                policy.score(sequence, draft, sampled)
                sequence.guess = Guess(1, 0.7, None) if guess else None
                tokens += len(sampled)
            shape = Shape.of([draft.length for draft in drafts], [draft.chained for draft in drafts], guess)
            policy.costs.observe(shape, seconds(shape, self.row_cost) * self.rng.uniform(0.95, 1.05))
            time += seconds(shape, self.row_cost)
        return tokens / time * (1 + self.row_cost * (batch - 1)) / batch


def best_fixed_depth(row_cost, acceptance, batch=1):
    def speed(depth):
        shape = Shape.of([depth] * batch, [max(0, depth - 1)], depth > 0)
        return sum(acceptance**i for i in range(depth + 1)) / seconds(shape, row_cost)

    return max(map(speed, range(7))) / speed(0)


@pytest.mark.parametrize("row_cost", [0.05, 0.35, 1.0])
@pytest.mark.parametrize("acceptance", [0.2, 0.6, 0.8, 0.95])
def test_it_comes_close_to_the_best_fixed_depth(row_cost, acceptance):
    best, simulation = best_fixed_depth(row_cost, acceptance), Simulation(row_cost)
    simulation.speedup(acceptance, 100)
    assert simulation.speedup(acceptance, 3000) > (0.97 if best == 1 else 0.94) * best


@pytest.mark.parametrize("row_cost", [0.05, 0.45])
def test_what_one_sequence_taught_holds_at_once_for_a_batch(row_cost):
    simulation = Simulation(row_cost)
    simulation.speedup(0.7, 100)
    assert simulation.speedup(0.7, 40, batch=8) > 0.95 * best_fixed_depth(row_cost, 0.7, batch=8)


def test_a_full_batch_of_costly_rows_loses_nothing_to_probes():
    assert Simulation(0.45).speedup(0.6, 40, batch=8) == pytest.approx(1)


def test_a_hard_reply_after_easy_ones_is_soon_drafted_less():
    simulation = Simulation(0.35)
    simulation.speedup(0.99, 400)
    assert simulation.speedup(0.3, 40) > 0.8


def test_it_probes_again_after_giving_up():
    simulation = Simulation(0.35)
    simulation.speedup(0.05, 1000)
    simulation.speedup(0.9, 400)
    assert simulation.speedup(0.9) > 1.35


def test_prices_survive_stalls_and_a_machine_that_slows_down():
    costs, rng = CostModel(), random.Random(0)
    for step in range(300):
        # The deep steps happen to be the slow machine's.
        depth = rng.randrange(2) + 2 * (step >= 150)
        shape = Shape.of([depth], [0], guess=True)
        slowness = (3 if step >= 150 else 1) * (40 if rng.random() < 0.05 else rng.uniform(0.95, 1.05))
        costs.observe(shape, 0.02 * slowness * seconds(shape, 0.45))
    assert costs.prices(1).row == pytest.approx(0.45, abs=0.06)


def test_erratic_reads_are_priced_into_a_row():
    costs, rng = CostModel(), random.Random(0)
    for _ in range(200):
        shape = Shape.of([rng.randrange(3)], [0], guess=True)
        waited = sum(rng.expovariate(1 / 4) for _ in range(1 + int(shape.rows)))
        costs.observe(shape, seconds(shape, 0.2) + waited, waited)
    assert costs.prices(1).row == pytest.approx((0.2 + 4) / (1 + 4), abs=0.03)
    assert costs.prices(1).drafter == pytest.approx(0.05 / (1 + 4), abs=0.005)


def test_a_costly_drafter_does_not_make_a_batchs_rows_look_cheap():
    costs = CostModel()
    before = costs.prices(8).row
    for guess in [True, False] * 8:
        costs.observe(Shape.of([0] * 8, [0], guess), 1.2 if guess else 1.0)
    assert costs.prices(8).drafter == pytest.approx(0.2, abs=0.02)
    assert costs.prices(8).row > 0.8 * before


@pytest.mark.parametrize(
    ("written", "following"),
    [([7], 141), ([7, 8, 9, 140], 141), ([150], 151), ([7, 8, 145, 146], 147)],
    ids=["replaced", "inserted", "deleted", "rewritten"],
)
def test_copying_resumes_after_an_edit(written, following):
    lookup = Lookup([*range(100, 200), 141, 1, 2, 100, 101, 102])
    lookup.extend(list(range(103, 140)))
    for token in written:
        lookup.extend([token])
    assert lookup.proposal[:3] == [following, following + 1, following + 2]


def test_a_long_copy_keeps_its_place_when_the_passage_repeats_itself():
    refrain = list(range(10, 50))
    lookup = Lookup([1, 2, 3, *refrain, 4, 5, 6, *refrain, 7, 8, 9, 1, 2, 3])
    for token in refrain:
        lookup.extend([token])
    assert lookup.proposal[:3] == [4, 5, 6]


def test_proposals_are_always_what_followed_the_match():
    rng = random.Random(0)
    for _ in range(100):
        text = [rng.randrange(4) for _ in range(rng.randint(1, 30))]
        lookup = Lookup(text)
        for _ in range(40):
            added = lookup.proposal[: rng.randrange(20)] + [rng.randrange(4)] * rng.randrange(2)
            text += added
            lookup.extend(added)
            if match := lookup.match:
                assert text[match.end - match.length : match.end] == text[len(text) - match.length :]
                assert lookup.proposal[0] == text[match.end]
