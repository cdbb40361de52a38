"""Attention in pieces, against numpy, and the shapes that Metal is asked for."""

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx.model.attention import causal_attention, quantized_attention
from exaone_mlx.model.linear import Format


def by_numpy(queries, keys, values, window):
    queries, keys, values = (np.array(array, np.float64) for array in (queries, keys, values))
    keys, values = (array.repeat(queries.shape[1] // array.shape[1], axis=1) for array in (keys, values))
    rows, length = queries.shape[2], keys.shape[2]
    distance = np.arange(length - rows, length)[:, None] - np.arange(length)
    is_visible = (distance >= 0) & (distance < (window or length))
    weights = np.exp(queries @ keys.swapaxes(2, 3) / np.sqrt(queries.shape[3])) * is_visible
    return weights / weights.sum(-1, keepdims=True) @ values


def random_span(rows, length):
    """The span's own keys are the largest, so a mask that is one key off changes the result."""
    rng = np.random.default_rng(rows)
    queries, keys, values = (rng.normal(size=(1, *shape, 16)) for shape in [(16, rows), (2, length), (2, length)])
    keys[:, :, -rows:] *= 3
    return [mx.array(array, mx.float32) for array in (queries, keys, values)]


def calls_at_real_width(monkeypatch, rows, length, format=None):
    """The rows and the context of each call of MLX's attention. Nothing is evaluated."""
    calls, attention = [], mx.fast.scaled_dot_product_attention

    def recorded(queries, keys, values, **options):
        calls.append((queries.shape[2], keys.shape[2]))
        return attention(queries, keys, values, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", recorded)
    queries, keys = mx.zeros((1, 64, rows, 128)), mx.zeros((1, 8, length, 128))
    if format:
        quantized_attention(queries, 2 * list(mx.quantize(keys, format.group_size, format.bits)), format)
    else:
        causal_attention(queries, [keys, keys], None)
    return calls


@pytest.mark.parametrize("window", [None, 8, 2000])
@pytest.mark.parametrize("rows", [1, 5, 8, 9, 16, 21, 32, 33])
def test_a_span_after_a_long_context_follows_numpy(rows, window):
    queries, *seen = random_span(rows, 1100)
    np.testing.assert_allclose(causal_attention(queries, seen, window), by_numpy(queries, *seen, window), atol=1e-4)


@pytest.mark.parametrize("format", [None, Format(8, 64)])
@pytest.mark.parametrize(
    ("rows", "length", "calls"),
    [
        (9, 5009, [(8, 5008), (1, 5009)]),
        (32, 5032, [(8, 5008), (8, 5016), (8, 5024), (8, 5032)]),
        (33, 5033, [(33, 5033)]),
        (16, 1000, [(16, 1000)]),
    ],
)
def test_up_to_32_rows_after_a_long_context_go_in_pieces_for_the_split_kernel(monkeypatch, format, rows, length, calls):
    assert calls_at_real_width(monkeypatch, rows, length, format) == calls


@pytest.mark.parametrize(("length", "pieces"), [(2**15, 1), (100_000, 4), (2**17, 4), (2**18, 8)])
def test_no_call_of_a_whole_chunk_passes_the_attention_budget(monkeypatch, length, pieces):
    calls = calls_at_real_width(monkeypatch, 2048, length)
    assert len(calls) == pieces and sum(rows for rows, _ in calls) == 2048
    assert max(rows * context for rows, context in calls) <= 2**26


@pytest.mark.parametrize("rows", [100, 131, 200])
def test_a_chunk_in_pieces_follows_numpy(monkeypatch, rows):
    monkeypatch.setattr("exaone_mlx.model.attention.ATTENTION_BUDGET", 64 * 1100)
    queries, *seen = random_span(rows, 1100)
    np.testing.assert_allclose(causal_attention(queries, seen, None), by_numpy(queries, *seen, None), atol=1e-4)
