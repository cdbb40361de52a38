"""Reasoning that only repeats itself is closed, and nothing else is."""

import random

import pytest

from exaone_mlx.engine.loops import LoopDetector
from exaone_mlx.engine.request import OpenReasoning
from tests.support.replies import GO
from tests.support.toy_engine import Toy, checksum, reply_to
from tools.models.checkpoints import tokens

END_THINK, CLOSING = 3, [5, 3, 6]
THINKING = OpenReasoning(None, END_THINK, CLOSING, None)
PROMPT = tokens(20)


def loop_end(text):
    """The index of the token that completes a loop, if one does."""
    detector = LoopDetector()
    return next((index for index, token in enumerate(text) if detector.completes_loop(token)), None)


@pytest.mark.parametrize("vocabulary", [2, 153_600])
def test_a_loop_ends_just_within_1500_tokens_or_four_rounds(vocabulary):
    rng = random.Random(0)
    for period in [*range(1, 501), 1023, 1024, 1025, 5000]:
        # The loop starts exactly after the lead, and the round's last token keeps it from being several shorter rounds.
        lead = [*rng.choices(range(vocabulary), k=rng.randrange(40)), vocabulary]
        one_round = [*rng.choices(range(vocabulary), k=period - 1), vocabulary + 1]
        limit = max(1500, 4 * period)
        looped = loop_end(lead + one_round * (limit // period + 1)) - len(lead)
        assert limit - 32 < looped <= limit - len(CLOSING), period


def test_rows_that_are_nearly_alike_and_a_passage_written_three_times_are_no_loop(demo):
    passage = "".join(f"    total += weights[{i}] * inputs[{i}]\n" for i in range(100))
    texts = [
        "".join(f"| {row} | 0 | 0 | 0 | n/a | n/a |\n" for row in range(300)),
        "".join(f"{[int(row == column) for column in range(60)]}\n" for row in range(60)),
        "".join(f"{row:010b} -> 0\n" for row in range(1024)),
        f"{[[0] * 15] * 15}",
        f"Let me check that.\n{passage}" * 3,
    ]
    assert [loop_end(demo.tokenizer.encode(text)) for text in texts] == [None] * len(texts)


def looping(text):
    """A model that reasons for 50 tokens, then in rounds of 7, and whose answer depends on every token before it."""
    return checksum(text) if len(text) < len(PROMPT) + 50 or END_THINK in text else 200 + len(text) % 7


@pytest.mark.parametrize(("depth", "crowded"), [(0, False), (3, False), (None, False), (None, True)])
def test_the_loop_ends_at_the_same_token_whatever_the_drafts_the_batch_or_a_preemption(depth, crowded):
    toy = Toy(next_token=looping, room=2400 if crowded else 2**15, prefixes=0, row_cost=0.01)
    jobs = [toy.submit(PROMPT, 1560, depth=depth, thinking=THINKING) for _ in range(1 + crowded)]
    toy.finish()
    endless = reply_to(PROMPT, 1560, looping)
    reasoning = endless[: loop_end(endless)]
    for job in jobs:
        assert job.tokens == (reasoning + CLOSING + reply_to(PROMPT + reasoning + CLOSING, 40, looping))[:1560]
        assert job.updates[-1].loop_ended
    assert bool(toy.scheduler.preemptions) == crowded


@pytest.mark.parametrize("reasoning", [None, THINKING._replace(budget=60), THINKING._replace(end_loops=False)], ids=str)
def test_an_answer_is_never_cut_and_nor_is_reasoning_when_asked(reasoning):
    job = Toy(next_token=lambda _: 200, row_cost=0.01).run(PROMPT, 1700, depth=None, thinking=reasoning)
    assert job.tokens[100:] == [200] * 1600 and not job.updates[-1].loop_ended


def test_the_result_says_so_and_the_answer_keeps_to_its_format(demo):
    (letter,) = demo.tokenizer.encode("a")
    options = {"logit_bias": {letter: 100}, "choice": ["Z"], "temperature": 0, "max_tokens": 1600}
    result = demo.chat(GO, **options)
    assert (result.text, result.finish_reason, result.loop_ended) == ("Z", "stop", True)
    assert set(result.reasoning) == {"a"} and result.stats.reasoning_tokens <= 1500
    result = demo.chat(GO, end_loops=False, **options)
    assert (result.reasoning, result.loop_ended) == ("a" * 1600, False)
