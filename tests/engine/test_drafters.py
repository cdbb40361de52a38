"""What the engine drafts, when the MTP layer's drafts and the machine's costs are known."""

from types import SimpleNamespace

import mlx.core as mx
import pytest

from exaone_mlx.engine.request import Request
from exaone_mlx.engine.sequence import Sequence
from exaone_mlx.engine.speculate.copying import CopyDrafter
from exaone_mlx.engine.speculate.costs import CostModel, Prices, Shape
from exaone_mlx.engine.speculate.draft_head import DraftHead
from exaone_mlx.engine.speculate.lookup import Lookup
from exaone_mlx.model.linear import Linear
from tests.support.toy_engine import SURE, Network, Toy, checksum, reply_to
from tools.models.checkpoints import tokens

WRONG, UNSURE = 1, 5.0  # a token that no reply has, and a logit that gives a confidence of about 0.07


@pytest.fixture(autouse=True)
def every_step_may_draft(monkeypatch):
    monkeypatch.setattr("exaone_mlx.engine.speculate.mtp.UNDRAFTED_STEPS", 10**9)


def right_if(condition):
    """An MTP layer that is always confident."""
    return lambda text, depth: (checksum(text) if condition(text, depth) else WRONG, SURE)


always_wrong = right_if(lambda text, depth: False)


def drafts_of(job):
    """For each step that decoded: how many drafts it verified, and how many of them stood."""
    return [(update.drafted, update.accepted) for update in job.updates if update.tokens][1:]


def test_only_confident_drafts_get_a_row_if_confidence_tells():
    def draft(text, depth):
        return (checksum(text), SURE) if text[-1] % 2 else (WRONG, UNSURE)

    job = Toy(draft=draft).run(tokens(5), 150, depth=None)
    assert job.tokens == reply_to(job.prompt, 150)
    steps = [update for update in job.updates if update.tokens][10:-2]
    for before, step in zip(steps, steps[1:]):
        assert bool(step.drafted) == bool(before.tokens[-1] % 2)


def test_a_hard_reply_drafts_little_beside_easy_ones_with_the_same_confidence():
    hard_prompt = [0, 0]
    toy = Toy(draft=right_if(lambda text, depth: text[1] != hard_prompt[1]), row_cost=0.1)
    easy = [toy.submit(tokens(5, seed), 300, depth=None) for seed in range(3)]
    hard = toy.submit(hard_prompt, 300, depth=None)
    toy.step(40)
    assert set(drafts_of(hard)[-10:]) == {(0, 0)}
    assert all(accepted >= 4 for job in easy for _, accepted in drafts_of(job)[-10:])


@pytest.mark.parametrize("right", [1, 2, 3])
def test_the_depth_settles_where_drafts_stop_being_right(right):
    job = Toy(draft=right_if(lambda text, depth: depth <= right)).run(tokens(5), 70 * (right + 1), depth=None)
    assert set(drafts_of(job)[-20:-2]) == {(right, right)}


def test_a_hopeless_layer_costs_almost_nothing_and_is_reported_once(caplog):
    toy = Toy(draft=always_wrong)
    job = toy.run(tokens(5), 200, depth=None)
    assert not any(drafted for drafted, _ in drafts_of(job)[50:]) and toy.clock < 1.05 * 200
    toy.run(tokens(5), 140, depth=1)
    assert caplog.text.count("train-drafter") == 1


def test_a_layer_that_is_right_now_and_then_is_not_reported(caplog):
    toy = Toy(draft=right_if(lambda text, depth: len(text) % 50 == 0))
    toy.run(tokens(5), 140, depth=1)
    Toy().run(tokens(5), 140, depth=1)
    assert not caplog.text


@pytest.mark.parametrize(("row_cost", "depths"), [(0.1, {5, 6}), (1.2, {0})])
def test_the_engines_own_clock_tells_whether_good_drafts_pay(row_cost, depths):
    toy = Toy(row_cost=row_cost, draft=right_if(lambda text, depth: text[-1] % 10))
    job = toy.run(tokens(5), 300, depth=None)
    recent = [drafted for drafted, _ in drafts_of(job)[-25:-5]]
    assert sorted(recent)[len(recent) // 2] in depths


def test_drafts_stop_at_the_last_token_and_at_the_rows_that_the_sampler_has_room_for():
    toy = Toy(slots=16)
    for seed in range(16):
        toy.submit(tokens(3, seed), 12, depth=6)
    toy.finish()
    assert max(sum(rows.values()) for rows in toy.passes) == 64
    for job in toy.jobs:
        assert job.tokens == reply_to(job.prompt, 12)
        assert all(drafted == accepted for drafted, accepted in drafts_of(job))


def test_a_quoted_passage_is_copied_in_growing_drafts_unless_the_depth_is_fixed():
    passage = list(range(200, 400))
    toy = Toy(next_token=lambda text: int(text[-1]) + 1, draft=always_wrong, row_cost=0.1)
    job = toy.run([*passage, 5, 200], 190, depth=None)
    assert job.tokens == passage[1:191]
    drafts = [accepted for _, accepted in drafts_of(job)]
    assert len(drafts) < 20 and max(drafts) == 31
    assert set(drafts_of(toy.run(job.prompt, 30, depth=2))[1:-2]) == {(2, 0)}


def test_the_mtp_layer_drafts_the_step_after_a_copy_breaks():
    def next_token(text):
        return int(text[-1]) + 1 if len(text) < 160 else checksum(text)

    toy = Toy(next_token=next_token, draft=lambda text, depth: (next_token(text) if depth == 1 else WRONG, SURE))
    job = toy.run([*range(200, 300), 5, 200], 70, depth=None)
    steps = drafts_of(job)
    broken = max(i for i, (drafted, accepted) in enumerate(steps) if drafted > max(accepted, 6))
    assert steps[broken + 1][1] == 1


def test_a_layer_that_barely_pays_sits_out_most_of_a_long_copy(monkeypatch):
    def draft(text, depth):
        is_right = depth == 1 and text[-1] % 2
        return int(text[-1]) + 1 if is_right else WRONG, SURE

    toy = Toy(next_token=lambda text: int(text[-1]) + 1, draft=draft, row_cost=0.45, drafter_row_cost=0.05)
    rows, run_layer = [], Network.mtp
    monkeypatch.setattr(Network, "mtp", lambda *arguments: rows.append(len(arguments[1])) or run_layer(*arguments))
    assert toy.run([*range(100, 500), 5, 100], 390, depth=None).tokens == list(range(101, 491))
    assert 0 < sum(rows) < 390 / 2


def test_a_short_match_is_copied_if_the_mtp_layer_agrees_and_not_if_it_expects_another_token():
    def drafted(opinion):
        drafter = CopyDrafter(lambda _: [], lambda _: opinion)
        sequence = Sequence(0, Request([*range(9), 0], 9), None)
        drafter.learn(SimpleNamespace(sequence=sequence), [0])
        return drafter.plan(sequence, 8, Prices(row=0.45, drafter=0)).known

    assert [drafted(opinion) for opinion in (1, None, 77)] == [[1], [], []]


def test_copies_soon_stop_where_their_matches_always_break():
    def refrain(text):
        """Four tokens that recur, and then one that never does."""
        return len(text) % 5 + 100 if len(text) % 5 else 200 + len(text)

    job = Toy(next_token=refrain, draft=always_wrong).run([5], 200, depth=None)
    wasted = [drafted - accepted for drafted, accepted in drafts_of(job)]
    assert any(wasted[:50]) and not any(wasted[-100:])


def test_with_nothing_to_draft_a_pass_is_launched_before_the_last_token_is_read():
    toy = Toy(draft=always_wrong)
    job, ahead = toy.submit(tokens(5), 200, depth=None), []
    for _ in range(150):
        toy.step()
        ahead.append(len(toy.passes) - len(job.tokens))
    assert sum(ahead[-64:]) >= 56


@pytest.mark.parametrize(
    ("written", "following"),
    [([21, 22, 23], 32), ([9, 22, 23], 31), ([9, 9, 23], 30), ([7, 8, 9], None)],
)
def test_after_an_edit_the_copy_resumes_at_the_longest_match_just_beyond_the_break(written, following):
    passage = [*range(100, 120), 1, 23, 30, 22, 23, 31, 21, 22, 23, 32]
    lookup = Lookup([*passage, *range(200, 240), *passage[:15]])
    lookup.extend(passage[15:20])
    lookup.extend(written)
    assert lookup.proposal[:1] == [following] * bool(following)


def test_a_passage_that_resumes_is_trusted_over_as_long_a_match_elsewhere():
    passage = list(range(100, 140))
    lookup = Lookup([*passage, 125, 126, 127, 5, *passage[:15]])
    lookup.extend(passage[15:20])
    lookup.extend([125, 126, 127])
    assert lookup.proposal[0] == 128
    assert lookup.match.evidence > Lookup([1, 2, 3, 4, 1, 2, 3]).match.evidence


@pytest.mark.parametrize("drafter_passes", [1, 3])
def test_the_slow_first_run_of_a_graph_teaches_no_cost(drafter_passes):
    def prices(first_run):
        costs = CostModel()
        for shape in (Shape(0, 0, 0, 0), Shape(0, 0, drafter_passes, 1), Shape(0, 2, drafter_passes, 3)):
            for seconds in (first_run, 1 + 0.2 * shape.rows):
                costs.observe(shape, seconds)
        return costs.prices(1)

    assert prices(first_run=50) == prices(first_run=1)


def test_the_drafters_shortlist_is_seldom_made_anew_but_at_once_for_a_new_conversation(monkeypatch):
    class Conversation:
        tokens = []

    head, made = Linear([mx.eye(8)]), []
    select = head.select
    monkeypatch.setattr(head, "select", lambda ids: made.append(ids) or select(ids))
    draft_head, first, second = DraftHead(head, size=4), Conversation(), Conversation()
    for conversation in [first, second] * 20:
        draft_head.observe(conversation, mx.eye(8), 0)
    for _ in range(40):
        draft_head.follow([first])
    assert len(made) == 3
    draft_head.follow([first, second])
    assert len(made) == 4
