"""How deep to draft, against a simulated machine and MTP layer; and drafting by copying."""

import random

import pytest

from exaone_mlx.engine.speculate.copying import CopyOdds, Evidence
from exaone_mlx.engine.speculate.costs import CostModel, Shape
from exaone_mlx.engine.speculate.lookup import Lookup
from exaone_mlx.engine.speculate.mtp import MAX_AUTO_DEPTH, DepthPolicy


def shape_of(depths, makes_first_drafts):
    rows, chained = len(depths) + sum(depths), [max(0, depth - 1) for depth in depths]
    return Shape(len(depths) - 1, rows - 1, max(chained) + makes_first_drafts, sum(chained) + makes_first_drafts * rows)


def seconds(shape, row_cost):
    return 1 + row_cost * shape.rows + 0.04 * shape.drafter_passes + 0.01 * shape.drafter_rows


class Reply:
    confidence = None  # of its first draft, if it has one


class Simulation:
    """`disk` is the mean wait for a row's experts, and `decay` makes each deeper draft less likely than the last."""

    def __init__(self, row_cost, disk=0.0, decay=1.0):
        self.row_cost, self.disk, self.decay = row_cost, disk, decay
        self.policy, self.costs, self.rng = DepthPolicy(), CostModel(), random.Random(0)

    def speedup(self, acceptance, steps=400, batch=1, is_confidence_telling=False):
        replies, rng, tokens, time = [Reply() for _ in range(batch)], self.rng, 0, 0.0
        for _ in range(steps):
            prices, depths = self.costs.prices(batch), []
            for reply in replies:
                depths.append(self.policy.choose(reply, reply.confidence, prices)[0] if reply.confidence else 0)
            makes_first_drafts = self.policy.wants_first_drafts(batch, prices)
            for reply, depth in zip(replies, depths):
                tokens += 1 + self._accepted(reply, depth, acceptance)
                reply.chance, reply.confidence = acceptance, 0.7
                if is_confidence_telling:  # though too high, as a drafter's is
                    reply.chance = rng.betavariate(1.2 * acceptance, 1.2 * (1 - acceptance))
                    reply.confidence = max(0.02, reply.chance) ** 0.6
                if not makes_first_drafts:
                    reply.confidence = None
            shape = shape_of(depths, makes_first_drafts)
            waited = sum(rng.expovariate(1 / self.disk) for _ in range(1 + shape.rows)) if self.disk else 0
            self.costs.observe(shape, seconds(shape, self.row_cost) * rng.uniform(0.95, 1.05) + waited, waited)
            time += self._mean_seconds(shape)
        return tokens / time * self._mean_seconds(shape_of([0] * batch, False)) / batch

    def best_fixed_depth(self, acceptance, batch=1):
        def speed(depth):
            tokens = sum(acceptance**i * self.decay ** (i * (i - 1) / 2) for i in range(depth + 1))
            return tokens / self._mean_seconds(shape_of([depth] * batch, depth > 0))

        return max(map(speed, range(MAX_AUTO_DEPTH + 1))) / speed(0)

    def _accepted(self, reply, depth, acceptance):
        if not reply.confidence:
            return 0
        hits = [self.rng.random() < reply.chance]
        while hits[-1] and len(hits) < depth:
            hits.append(self.rng.random() < acceptance * self.decay ** len(hits))
        self.policy.learn(reply, reply.confidence, hits)
        return min(depth, sum(hits))

    def _mean_seconds(self, shape):
        return seconds(shape, self.row_cost) + self.disk * (1 + shape.rows)


@pytest.mark.parametrize("row_cost", [0.05, 0.35, 1.0])
@pytest.mark.parametrize("acceptance", [0.2, 0.6, 0.8, 0.95])
def test_it_comes_close_to_the_best_fixed_depth(row_cost, acceptance):
    simulation = Simulation(row_cost)
    best = simulation.best_fixed_depth(acceptance)
    simulation.speedup(acceptance, 100)
    assert simulation.speedup(acceptance, 3000) > (0.97 if best == 1 else 0.94) * best


@pytest.mark.parametrize("machine", [{"disk": 0.5}, {"disk": 4}, {"decay": 0.5}], ids=str)
def test_so_it_does_with_streamed_experts_and_with_poor_deep_drafts(machine):
    simulation = Simulation(0.15, **machine)
    assert simulation.speedup(0.85, 3000) > 0.97 * simulation.best_fixed_depth(0.85)


def test_a_telling_confidence_beats_any_fixed_depth():
    simulation = Simulation(0.55)
    assert simulation.speedup(0.6, 3000, is_confidence_telling=True) > 1.05 * simulation.best_fixed_depth(0.6)


@pytest.mark.parametrize("row_cost", [0.05, 0.45])
def test_what_one_sequence_taught_holds_at_once_for_a_batch(row_cost):
    simulation = Simulation(row_cost)
    simulation.speedup(0.7, 100)
    assert simulation.speedup(0.7, 40, batch=8) > 0.95 * simulation.best_fixed_depth(0.7, batch=8)


def test_a_full_batch_of_costly_rows_loses_nothing_to_probes():
    assert Simulation(0.45).speedup(0.6, 40, batch=8) == pytest.approx(1)


def test_hard_replies_among_easy_ones_are_soon_drafted_less():
    simulation, speeds = Simulation(0.35), []
    for _ in range(10):
        simulation.speedup(0.99, 200)
        speeds.append(simulation.speedup(0.2, 40))
    assert sum(speeds) / len(speeds) > 0.8


def test_it_drafts_again_once_the_drafts_are_better():
    simulation = Simulation(0.35)
    simulation.speedup(0.05, 1000)
    simulation.speedup(0.9, 400)
    assert simulation.speedup(0.9) > 1.35


def test_it_learns_that_rows_are_too_dear_though_every_draft_is_accepted():
    simulation = Simulation(1.2)
    simulation.speedup(1.0, 1000)
    assert simulation.speedup(1.0, 1000) > 0.95


def test_it_drafts_again_once_rows_are_cheaper():
    simulation = Simulation(1.2)
    simulation.speedup(0.9, 1000)
    simulation.row_cost = 0.3
    simulation.speedup(0.9, 1500)
    assert simulation.speedup(0.9) > 1.4


def test_prices_survive_stalls_and_a_machine_that_slows_down():
    costs, rng = CostModel(), random.Random(0)
    for step in range(300):
        # The deep steps happen to be the slow machine's.
        shape = Shape(0, rng.randrange(2) + 2 * (step >= 150), 0, 0)
        slowness = (3 if step >= 150 else 1) * (40 if rng.random() < 0.05 else rng.uniform(0.95, 1.05))
        costs.observe(shape, 0.02 * slowness * seconds(shape, 0.45))
    assert costs.prices(1).row == pytest.approx(0.45, abs=0.06)


def test_erratic_reads_are_priced_into_a_row():
    costs, rng = CostModel(), random.Random(0)
    for _ in range(200):
        shape = shape_of([rng.randrange(2)], True)
        waited = sum(rng.expovariate(1 / 4) for _ in range(1 + shape.rows))
        costs.observe(shape, seconds(shape, 0.2) + waited, waited)
    assert costs.prices(1).row == pytest.approx((0.2 + 4) / (1 + 4), abs=0.03)
    assert costs.prices(1).drafter == pytest.approx(0.05 / (1 + 4), abs=0.005)


def test_a_costly_drafter_does_not_make_a_batchs_rows_look_cheap():
    costs = CostModel()
    before = costs.prices(8).row
    for makes_first_drafts in [True, False] * 8:
        costs.observe(shape_of([0] * 8, makes_first_drafts), 1.2 if makes_first_drafts else 1.0)
    assert costs.prices(8).drafter == pytest.approx(0.2, abs=0.02)
    assert costs.prices(8).row > 0.8 * before


def test_the_odds_of_a_copy_follow_how_often_copies_break():
    odds, rng = CopyOdds(), random.Random(0)
    for _ in range(3000):
        odds.add(Evidence(5), rng.random() < 0.4)
        odds.add(Evidence(40), rng.random() < 0.995)
    assert odds.chance(Evidence(5)) == pytest.approx(0.4, abs=0.07)
    assert odds.chance(Evidence(40)) == pytest.approx(0.995, abs=0.004)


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


def test_a_fork_is_where_another_occurrence_of_the_ending_goes_on_differently():
    lookup = Lookup([1, 2, 3, 4, 5, 6, 90, 1, 2, 3, 4, 5, 7, 91, 1, 2])
    assert (lookup.proposal[:4], lookup.fork) == ([3, 4, 5, 7], 3)
    assert Lookup([1, 2, 3, 4, 5, 6, 90, 1, 2]).fork == len(lookup.proposal)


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
