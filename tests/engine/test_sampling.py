import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx.engine.request import Sampling
from exaone_mlx.engine.sampling import largest, noise_keys, noise_origin, sample
from exaone_mlx.llm import Stream
from tests.support.naive import distribution, draw
from tools.models.checkpoints import tokens

FILTERS = [{}, {"top_p": 0.95}, {"top_p": 0.76}, {"top_p": 0.5}, {"top_k": 7}, {"min_p": 0.05, "temperature": 1.5}]


def fits(counts, probabilities):
    """Pearson's test, at about four standard deviations."""
    expected = probabilities * counts.sum()
    assert counts[expected == 0].sum() == 0
    large = expected >= 5
    counts, expected = (np.append(x[large], x[~large].sum()) for x in (counts, expected))
    statistic = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    return statistic < len(counts) + 4.5 * (2 * len(counts)) ** 0.5


@pytest.mark.parametrize("filters", FILTERS)
def test_sampling_is_unbiased(filters):
    logits, draws = np.random.default_rng(0).normal(0, 2, 256).astype(np.float32), 20000
    keys = noise_keys([noise_origin(1) + i for i in range(draws)])
    drawn, _ = sample(mx.tile(mx.array(logits), (draws, 1)), keys, Sampling(**filters))
    counts = np.bincount(np.array(drawn), minlength=256)
    assert fits(counts, distribution(logits.astype(float), **filters))
    if not filters:  # the test has the power to see a small bias
        assert not fits(counts, distribution(logits.astype(float), temperature=1.1))


def test_speculation_is_unbiased(tiny, naive):
    """The third token is the first that can be a draft; its marginal is a sum over the first two."""
    prompt, filters = tokens(5), {"top_k": 3, "top_p": 1.0}

    def marginal(text, steps):
        p = distribution(naive.logits(text)[-1], **filters)
        return p if steps == 1 else sum(p[t] * marginal([*text, t], steps - 1) for t in np.flatnonzero(p))

    requests = [tiny.prepare(prompt, max_tokens=4, num_draft_tokens=1, seed=seed, **filters) for seed in range(640)]
    results = Stream(tiny, requests).results()
    assert 20 < sum(result.stats.accepted for result in results) < 540
    assert fits(np.bincount([result.tokens[2] for result in results], minlength=2048), marginal(prompt, 3))


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("spread", [0.3, 8])
@pytest.mark.parametrize(("rows", "vocabulary"), [(40, 9600), (2, 153600)])
def test_the_shortlist_gives_what_a_full_sort_gives(filters, spread, rows, vocabulary):
    logits = np.random.default_rng(1).normal(0, spread, (rows, vocabulary)).astype(np.float32)
    drawn, _ = sample(mx.array(logits), noise_keys([noise_origin(2) + i for i in range(rows)]), Sampling(**filters))
    assert drawn.tolist() == [draw(row.astype(float), 2, i, **filters) for i, row in enumerate(logits)]


@pytest.mark.parametrize(("size", "count"), [(153600, 8), (9600, 50), (49155, 3), (64, 63), (2048, 1)])
def test_largest(size, count):
    values = np.random.default_rng(size).normal(size=(3, size)).astype(np.float32)
    values[0] = np.sort(values[0])  # all in the same blocks
    assert np.array_equal(np.sort(np.array(largest(mx.array(values), count))), np.sort(np.argsort(-values)[:, :count]))
