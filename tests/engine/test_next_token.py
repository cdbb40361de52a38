"""From logits to a reply's tokens: penalties, the edges of the filters, and where a reply or its reasoning ends."""

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx.engine.request import OpenReasoning, Request, Sampling
from exaone_mlx.engine.sampling import log_probabilities, noise_keys, noise_origin, read_logprobs, sample
from exaone_mlx.engine.sequence import Sequence
from tests.support.toy_engine import Toy, reply_to
from tools.models.checkpoints import tokens

STOP, END_THINK, END_CALL, LINE = 2, 3, 4, 5
CLOSING = [LINE, END_THINK, LINE]


def sequence_of(prompt, max_tokens=10, **fields):
    sequence = Sequence(0, Request(prompt, max_tokens, **fields), None)
    sequence.prepare(6, None)
    return sequence


def drawn(probabilities, **filters):
    """The tokens that come up in 300 draws."""
    logits = mx.tile(mx.log(mx.array(probabilities)), (300, 1))
    return set(sample(logits, noise_keys(list(range(300))), Sampling(**filters))[0].tolist())


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"repetition_penalty": 2}, [0.25, -1, 0.25, -1, 0.5, -0.5]),
        ({"repetition_penalty": 0.5}, [1, -0.25, 1, -0.25, 0.5, -0.5]),
        ({"presence_penalty": 1}, [0.5, -0.5, -0.5, -1.5, 0.5, -0.5]),
        ({"frequency_penalty": 1}, [0.5, -0.5, -1.5, -1.5, 0.5, -0.5]),
    ],
    ids=str,
)
def test_only_the_repetition_penalty_sees_the_prompt_and_only_the_frequency_penalty_counts(penalty, expected):
    sequence = sequence_of([0, 1, 1], sampling=Sampling(**penalty))
    sequence.extend([2, 2, 3])
    assert sequence.adjust(mx.array([[0.5, -0.5] * 3]), None, drafting=False).tolist() == [expected]


def test_each_row_is_penalized_for_the_drafts_before_it_and_the_bias_comes_first():
    sequence = sequence_of([0], sampling=Sampling(repetition_penalty=2, frequency_penalty=1), logit_bias={0: 6})
    rows = sequence.adjust(mx.full((4, 6), 2), mx.array([1, 1, 2]), drafting=False)
    assert rows[:, :4].tolist() == [[4, 2, 2, 2], [4, 0, 2, 2], [4, -1, 2, 2], [4, -1, 0, 2]]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"top_k": 1}, {2}),
        ({"top_k": 3}, {2, 0, 3}),
        ({"top_k": 4}, {0, 1, 2, 3}),
        ({"top_k": 5}, {0, 1, 2, 3}),
        ({"top_k": -1}, {0, 1, 2, 3}),
        ({"top_p": 0}, {2}),
        ({"top_p": 1e-60}, {2}),
        ({"top_p": 0.41}, {2, 0}),
        ({"top_p": 0.71}, {2, 0, 3}),
        ({"top_p": 0.71, "top_k": 3}, {2, 0}),
        ({"min_p": 0.6}, {2, 0}),
        ({"min_p": 1}, {2}),
        ({"temperature": 0}, {2}),
        ({"temperature": 1e-3}, {2}),
        ({"temperature": 0.5}, {0, 1, 2, 3}),
    ],
    ids=str,
)
def test_which_tokens_a_filter_leaves(filters, expected):
    assert drawn([0.3, 0.1, 0.4, 0.2], **filters) == expected


@pytest.mark.parametrize(("top_p", "nucleus"), [(0.5, 1), (0.875, 3)])
def test_the_nucleus_ends_with_the_token_that_reaches_top_p(top_p, nucleus):
    assert drawn([1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16, *[0] * 15], top_p=top_p) == set(range(nucleus))


@pytest.mark.parametrize("filters", [{"temperature": 0}, {}, {"top_p": 0.95}, {"top_p": 0.5}], ids=str)
def test_a_clear_winner_has_more_confidence_than_one_among_equals(filters):
    logits = mx.zeros((40, 64)).at[:20, 9].add(30)
    _, confidence = sample(logits, noise_keys(list(range(40))), Sampling(**filters))
    assert confidence[:20].tolist() == pytest.approx([1] * 20) and 0 < confidence[20:].mean() < 0.6


def test_neighbouring_seeds_share_no_noise_at_any_position():
    origins = sorted(noise_origin(seed) for seed in range(-50, 50))
    assert min(np.diff(origins)) > 2**20


@pytest.mark.parametrize("top", [0, 1, 3])
def test_log_probabilities_are_the_chosen_tokens_and_then_the_likeliest_in_order(top):
    probabilities = np.array([[0.3, 0.1, 0.4, 0.2], [0.1, 0.2, 0.3, 0.4]])
    entries = read_logprobs(log_probabilities(mx.array(np.log(probabilities) + 7), mx.array([1, 2]), top))
    for entry, row, token in zip(entries, probabilities, [1, 2], strict=True):
        assert (entry.token, np.exp(entry.logprob)) == (token, pytest.approx(row[token], rel=1e-4))
        assert [other for other, _ in entry.top] == np.argsort(-row)[:top].tolist()
        assert np.exp([logprob for _, logprob in entry.top]) == pytest.approx(np.sort(row)[::-1][:top], rel=1e-4)


@pytest.mark.parametrize(
    ("budget", "steps", "reply", "reason"),
    [
        (None, [[1, END_THINK, STOP, 1]], [1, END_THINK, STOP], "stop"),
        (None, [[END_THINK], [STOP]], [END_THINK, STOP], "stop"),
        (None, [[1, STOP, END_THINK]], [1, *CLOSING], None),
        (None, [[STOP], [STOP]], [*CLOSING, STOP], "stop"),
        (None, [[END_CALL, STOP]], [END_CALL, STOP], "stop"),
        (None, [[END_CALL, 1, STOP]], [END_CALL, 1, *CLOSING], None),
        (None, [[END_CALL], [LINE], [STOP]], [END_CALL, LINE, STOP], "stop"),
        (None, [[END_CALL, LINE], [1, STOP]], [END_CALL, LINE, 1, *CLOSING], None),
        (None, [[1] * 5, [STOP]], [*[1] * 5, *CLOSING[:2]], "length"),
        (None, [[END_THINK, *[1] * 5, STOP]], [END_THINK, *[1] * 5, STOP], "stop"),
        (3, [[1], [1]], [1, 1], None),
        (3, [[1], [1, 1]], [1, 1, 1, *CLOSING], None),
        (1, [[1], [1]], [1, *CLOSING, 1], None),
        (3, [[1, 1, END_THINK], [1]], [1, 1, END_THINK, 1], None),
    ],
)
def test_where_the_reasoning_is_closed_and_where_the_reply_ends(budget, steps, reply, reason):
    thinking = OpenReasoning(budget, END_THINK, CLOSING, END_CALL)
    sequence = sequence_of([0], 7, stop_tokens=frozenset([STOP]), thinking=thinking)
    extensions = [sequence.extend(sampled) for sampled in steps]
    assert [token for extension in extensions for token in extension.tokens] == sequence.tokens[1:] == reply
    assert extensions[-1].finish_reason == reason


@pytest.mark.parametrize("depth", [0, 3, None])
@pytest.mark.parametrize("length", range(1, 8))
@pytest.mark.parametrize("is_budget", [True, False])
def test_no_draft_or_pass_in_flight_outlives_the_closing_of_the_reasoning(depth, length, is_budget):
    prompt = tokens(20)
    *reasoning, following = reply_to(prompt, length + 1)
    thinking = OpenReasoning(length if is_budget else None, END_THINK, CLOSING, None)
    stop_tokens = frozenset([] if is_budget else [following])
    job = Toy().run(prompt, length + 9, depth=depth, thinking=thinking, stop_tokens=stop_tokens)
    assert job.tokens == reasoning + CLOSING + reply_to(prompt + reasoning + CLOSING, 6)
