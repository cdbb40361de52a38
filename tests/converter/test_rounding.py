"""Rounding with error feedback, against numpy."""

import io
import re

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx.converter.matrix import DAMPING, DOWN_DAMPING
from exaone_mlx.converter.rounding import (
    FullFeedback,
    Inputs,
    LowRankFeedback,
    blocks,
    fit_grid,
    round_to_nearest,
    round_with_feedback,
)
from exaone_mlx.converter.routed import InputSamples
from exaone_mlx.converter.tensors import restored
from exaone_mlx.model.linear import Format


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(tokens, columns, seed=0):
    """Inputs that vary mostly along a few directions. Those are the same for every seed."""
    mixing = normal(columns, columns, seed=100) * 0.9 ** np.arange(columns)[:, None] * np.exp(normal(columns) / 2)
    return (normal(tokens, columns, seed=seed) @ mixing).astype(np.float32)


def inputs_of(x, damping=DAMPING):
    return Inputs.from_samples(*InputSamples.of(mx.array(x)), len(x), damping)


def output_error(packed, weights, x):
    return np.square(x @ (np.array(restored(packed)) - weights).T).mean()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("tokens, limit", [(500, 0.3), (60, 0.4)])
def test_error_feedback_beats_rounding_on_unseen_inputs(bits, tokens, limit):
    weights, format = normal(48, 256, seed=bits), Format(bits, 64)
    seen, unseen = correlated(tokens, 256, seed=1), correlated(500, 256, seed=2)
    ours = round_with_feedback(mx.array(weights), inputs_of(seen), format, mx.float32)
    plain = round_to_nearest(mx.array(weights), format, mx.float32)
    assert output_error(ours, weights, unseen) < limit * output_error(plain, weights, unseen)


def test_samples_round_as_well_as_their_moments():
    weights, samples = normal(512, 256), correlated(60, 256).T
    moments = samples @ samples.T + 1000 * np.eye(256, dtype=np.float32)
    diagonal = mx.array(np.diag(moments))

    def cost(feedback):
        inputs = Inputs(diagonal, mx.arange(256), feedback)
        errors = np.array(restored(round_with_feedback(mx.array(weights), inputs, Format(4, 64), mx.float32))) - weights
        return (errors @ moments * errors).sum()

    full = cost(FullFeedback.of(mx.array(moments), diagonal))
    assert 0.9 * full < cost(LowRankFeedback(mx.array(samples), diagonal)) < 1.01 * full


def test_each_low_rank_shift_is_the_least_squares_one():
    samples, errors = correlated(20, 128).T, normal(128, 5)
    moments = (samples @ samples.T).astype(np.float64) + np.diag(50 + 50 * np.abs(normal(128)))
    feedback = LowRankFeedback(mx.array(samples), mx.array(np.diag(moments).astype(np.float32)))
    carried = feedback.start(5)
    for block in reversed(blocks(128)):
        free, rounded = slice(0, block.stop), slice(block.stop, None)
        best = np.linalg.solve(moments[free, free], moments[free, rounded] @ errors[rounded])
        np.testing.assert_allclose(feedback.shift(carried, block), best[block], atol=2e-3)
        carried = feedback.carry(carried, block, mx.array(errors[block]))


@pytest.mark.parametrize("columns", [32, 2048, 6144, 18432])
def test_the_loop_is_short_at_any_width(columns):
    found = blocks(columns)
    assert len(found) <= 20
    assert [column for block in found for column in range(columns)[block]] == list(range(columns))


def test_inputs_that_calibration_left_idle_are_not_sacrificed():
    weights, format = normal(64, 128), Format(4, 64)
    unseen = correlated(500, 128, seed=1) + normal(500, 128, seed=2)
    seen = correlated(500, 128) * np.where(np.arange(128) % 4, 1, 0.01).astype(np.float32)
    damped, undamped = (
        output_error(round_with_feedback(mx.array(weights), inputs, format, mx.float32), weights, unseen)
        for inputs in (inputs_of(seen, DOWN_DAMPING), inputs_of(seen, 0.01))
    )
    assert damped < 0.7 * undamped


@pytest.mark.parametrize("tokens", [8, 200])
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_constant_weights_and_silent_inputs(tokens, dtype):
    weights = np.repeat(np.array([[0], [0.5], [-3]], np.float32), 64, axis=1)
    packed = round_with_feedback(mx.array(weights), inputs_of(np.zeros((tokens, 64), np.float32)), Format(4, 32), dtype)
    np.testing.assert_allclose(restored(packed), weights, atol=1e-6)


def test_a_grid_spares_the_weight_that_matters():
    groups, importance = normal(1, 64, 200), np.ones((1, 64), np.float32)
    groups[0, 0], importance[0, 0] = 4, 1e4
    scale, bias = map(np.array, fit_grid(mx.array(groups), mx.array(importance), mx.array(15.0)))
    errors = np.clip(np.round((groups - bias) / scale), 0, 15) * scale + bias - groups
    assert np.abs(errors[0, 0]).mean() < 0.05 * np.abs(errors[0, 1:]).mean()


def test_principal_samples_are_nearly_the_best_of_their_rank():
    x = correlated(400, 96)
    moments = x.T @ x / 400
    samples = InputSamples.principal(mx.array(x), start=mx.array(x[:16]))
    left_out = np.linalg.eigvalsh(moments - np.array(samples.rows.T @ samples.rows))
    assert left_out.min() > -1e-3 and left_out.sum() < 1.1 * np.linalg.eigvalsh(moments)[:-16].sum()
    np.testing.assert_allclose(samples.mean_squares, np.diag(moments), rtol=1e-4)


def test_no_operation_is_queued_behind_the_cpus_factorisations(monkeypatch):
    """On a Mac every other operation runs on the GPU, whose watchdog would not let it wait."""
    evaluate, graphs = mx.eval, []

    def record(*arrays):
        dot = io.StringIO()
        mx.export_to_dot(dot, *arrays)
        graphs.append(re.findall(r'label ="(\w+)"', dot.getvalue()))
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", record)
    x = correlated(100, 64)
    inputs_of(x)
    inputs_of(x[:8])
    InputSamples.principal(mx.array(x), start=mx.array(x[:8]))
    factorisations = [graph for graph in graphs if {"Cholesky", "Inverse", "QRF"} & set(graph)]
    assert factorisations == [["Cholesky"], ["Cholesky"], ["Inverse"], ["QRF"], ["QRF"]]
