"""Who runs, who is preempted, and how many rows each gets."""

import pytest

from exaone_mlx.config import Config
from exaone_mlx.engine.request import Fork, Priority
from exaone_mlx.machine.plan import MemoryPlan
from exaone_mlx.model.cache import CacheLayout
from exaone_mlx.model.synthetic import raw_config
from tests.support.contexts import prefill_chunks
from tests.support.toy_engine import Toy, reply_to
from tools.models.checkpoints import tokens


def order_of_first_passes(toy):
    return list(dict.fromkeys(id for rows in toy.passes for id in sorted(rows)))


def rows_of(toy, job):
    return [rows[job.id] for rows in toy.passes if job.id in rows]


def assert_replies_are_right(toy):
    for job in toy.jobs:
        assert job.updates[-1].finish_reason == "length"
        assert job.tokens == reply_to(job.prompt, len(job.tokens))


def test_clients_take_turns_and_each_keeps_its_own_order():
    toy = Toy(slots=1)
    for seed, client in enumerate([9, 9, 9, 5, 5, 7]):
        toy.submit(tokens(4, seed), 2, client=client)
    toy.finish()
    assert order_of_first_passes(toy) == [0, 3, 5, 1, 4, 2]
    assert max(map(len, toy.passes)) == 1


def test_a_free_slot_goes_to_the_client_with_the_fewest_running():
    toy = Toy(slots=2)
    for seed, (client, length) in enumerate([(1, 30), (1, 2), (2, 2), (2, 2), (2, 2)]):
        toy.submit(tokens(4, seed), length, client=client)
    toy.finish()
    assert order_of_first_passes(toy) == [0, 2, 3, 4, 1]


@pytest.mark.parametrize(("slots", "running"), [(1, {0}), (2, {0, 4}), (3, {0, 1, 4}), (4, {0, 1, 4, 5})])
def test_a_newcomer_takes_slots_from_the_newest_requests_of_a_client_until_they_are_even(slots, running):
    toy = Toy(slots)
    for client in (1, 2):
        for _ in range(4):
            toy.submit(tokens(4, len(toy.jobs)), 12, client=client)
        toy.step(3)
    assert set(toy.passes[-1]) == running
    assert toy.scheduler.preemptions == slots // 2
    toy.finish()
    assert_replies_are_right(toy)


def test_small_requests_do_not_pass_a_large_one_that_waits_for_memory():
    toy = Toy(room=1000)
    for seed, length in enumerate([300, 900, 10]):
        toy.submit(tokens(length, seed), 5)
    toy.finish()
    assert order_of_first_passes(toy) == [0, 1, 2] and not toy.scheduler.preemptions
    assert {0, 2} not in map(set, toy.passes)


def test_when_replies_outgrow_the_memory_the_oldest_never_waits():
    toy = Toy(room=700)
    oldest, newest = (toy.submit(tokens(10, seed), 360) for seed in range(2))
    toy.finish()
    assert all(oldest.id in rows for rows in toy.passes[:360]) and newest.id in toy.passes[200]
    assert toy.scheduler.preemptions == 1
    assert_replies_are_right(toy)


def test_a_cache_grows_ahead_of_the_drafts():
    toy = Toy()
    toy.run(tokens(5), 400, depth=6)
    assert_replies_are_right(toy)


def test_background_work_runs_alone_in_short_passes_and_resumes_where_it_yielded():
    toy = Toy()
    background = toy.submit(tokens(401), 0, priority=Priority.BACKGROUND)
    toy.step()
    toy.run(tokens(5, 1), 2)
    assert toy.passes == [{0: 128}, {1: 5}, {1: 1}, {0: 128}, {0: 128}, {0: 16}]
    assert toy.run(background.prompt).cached == 400


def test_a_request_does_not_wait_for_background_work_on_its_own_prompt():
    toy = Toy()
    toy.submit(tokens(1000), 0, priority=Priority.BACKGROUND)
    toy.step()
    toy.run(tokens(1000))
    assert toy.passes == [{0: 128}, {1: 872}]


def test_background_work_lets_a_later_request_go_first():
    toy = Toy()
    toy.submit(tokens(9), 0, priority=Priority.BACKGROUND)
    toy.run(tokens(5, 1), 2)
    assert toy.passes == [{1: 5}, {1: 1}, {0: 8}]


@pytest.mark.parametrize(
    ("length", "prefixes", "first_pass"), [(65, 999, {0: 65}), (64, 999, {0: 64, 1: 64}), (65, 9, {0: 65, 1: 65})]
)
def test_choices_wait_for_the_first_only_if_their_prompt_is_long_and_will_be_kept(length, prefixes, first_pass):
    toy = Toy(prefixes=prefixes)
    for _ in range(2):
        toy.submit(tokens(length), 2, client=1)
    toy.finish()
    assert toy.passes[0] == first_pass
    assert toy.jobs[1].cached == (0 if 1 in first_pass else length - 1)


@pytest.mark.parametrize(
    ("prefixes", "passes"),
    [(999, [{0: 64}, {0: 56, 2: 8}, {2: 2, 1: 20}]), (9, [{0: 64}, {0: 56, 1: 8}, {1: 64}, {1: 48, 2: 10}])],
)
def test_a_fork_waits_for_its_leader_if_that_will_be_kept_and_later_requests_go_ahead(prefixes, passes):
    toy, question = Toy(chunk=64, prefixes=prefixes), tokens(101)
    toy.submit(question + tokens(19, 1), client=1, snapshots=(100,))
    toy.submit(question + tokens(19, 2), client=1, fork=Fork(0, 100))
    toy.submit(tokens(10, 3), client=1)
    toy.finish()
    assert toy.passes == passes
    assert_replies_are_right(toy)


def test_a_fork_starts_as_soon_as_its_leader_has_reached_it_or_is_cancelled():
    for is_cancelled in (False, True):
        toy, question = Toy(chunk=64), tokens(65 + is_cancelled)
        toy.submit(question + tokens(10, 1), snapshots=(len(question) - 1,))
        fork = toy.submit(question + tokens(10, 2), fork=Fork(0, len(question) - 1))
        toy.step()
        if is_cancelled:
            toy.engine.cancel(0)
        toy.step()
        assert fork.id in toy.passes[1] and fork.cached == 64


def test_beside_a_reply_a_long_prompt_gets_a_small_chunk_now_and_then_and_a_short_one_starts_at_once():
    toy = Toy()
    reply = toy.submit(tokens(3), 40)
    toy.step()
    long = toy.submit(tokens(2000, 1))
    toy.step(3)
    short = toy.submit(tokens(512, 2))
    toy.finish()
    assert all(reply.id in rows for rows in toy.passes[:40])
    assert [index for index, rows in enumerate(toy.passes) if long.id in rows] == [1, 10, 19, 20]
    assert rows_of(toy, long) == [512, 512, 512, 464] and toy.passes[4] == {reply.id: 1, short.id: 512}


def test_short_prompts_go_first_but_leave_half_of_the_pass_to_the_oldest_long_one():
    toy = Toy(slots=8, chunk=1024)
    for seed, length in enumerate([2000, 2000, 400, 400, 400]):
        toy.submit(tokens(length, seed))
    toy.step()
    assert toy.passes == [{2: 400, 3: 112, 0: 512}]


@pytest.mark.parametrize("length", [511, 512, 513, 2048])
def test_a_prompt_alone_takes_one_pass(length):
    toy = Toy()
    toy.run(tokens(length))
    assert toy.passes == [{0: length}]


def test_rows_that_one_long_prompt_leaves_go_to_the_next():
    toy = Toy(chunk=1024)
    for seed in range(2):
        toy.submit(tokens(600, seed))
    toy.finish()
    assert toy.passes == [{0: 600, 1: 424}, {1: 176}]


def test_with_unfused_attention_each_chunk_is_the_largest_multiple_of_64_rows_whose_attention_is_within_the_budget():
    budget = 300_000
    toy, position = Toy(attention=budget), 0
    for rows in rows_of(toy, toy.run(tokens(6000)))[:-1]:
        assert rows == max([64, *(count for count in range(0, 2049, 64) if count * (position + count) <= budget)])
        position += rows


def test_a_prompt_of_128k_tokens_takes_64_chunks_at_the_real_shapes():
    config = Config.parse(raw_config({}))
    plan, limit = MemoryPlan(CacheLayout(config, config.layers, itemsize=2), weights=0), 2**36
    chunks = prefill_chunks(plan, limit, 2**17)
    assert chunks == 64 * [2048]


def test_a_long_prompt_keeps_to_the_attention_budget_only_while_a_short_prompt_or_a_reply_waits():
    toy = Toy(chunk=1024, attention=200_000, fused_attention=True)
    long = toy.submit(tokens(5000))
    toy.step()
    toy.submit(tokens(3, 1), 12)
    toy.finish()
    assert rows_of(toy, long) == [1024, 128, 128, 1024, 1024, 1024, 648]
    assert_replies_are_right(toy)


@pytest.mark.parametrize("fused_attention", [False, True])
def test_prompts_in_one_pass_share_the_attention_budget(fused_attention):
    toy = Toy(slots=8, attention=2 * 256**2, fused_attention=fused_attention)
    for seed, length in enumerate([256, 256, 256]):
        toy.submit(tokens(length, seed))
    toy.finish()
    for seed, length in enumerate([5000, 256, 256], start=3):
        toy.submit(tokens(length, seed))
    toy.step()
    assert toy.passes == [{0: 256, 1: 256}, {2: 256}, {4: 256, 3: 256}]


def test_replies_with_as_many_rows_are_neighbours_so_that_attention_serves_them_in_one_call():
    toy = Toy()
    for seed, (length, depth) in enumerate([(3, 2), (3, 0), (30, 2), (30, 0)]):
        toy.submit(tokens(length, seed), 20, depth=depth)
    toy.step(3)
    assert list(toy.passes[-1].items()) == [(3, 1), (1, 1), (2, 3), (0, 3)]
