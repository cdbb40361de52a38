"""Rounds weights onto MLX's affine grid so that a layer's outputs, not its weights, change least."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx

from ..model.linear import Format, Linear

RANGE_TRIALS = (0.0, 0.35, 0.7, 1.1, 1.7)  # steps clipped from each end of a group's range
DAMPING = 0.01


class Inputs(NamedTuple):
    """What rounding needs to know of the inputs of a batch of matrices."""

    importance: mx.array  # [batch, in]: mean squares
    order: mx.array  # [batch, in]: columns from least to most important
    feedback: mx.array  # [batch, in, in], in that order: [j, k] is how much of column j's error column k can undo

    @classmethod
    def from_moments(cls, moments: mx.array, samples: list[int]) -> "Inputs":
        """`moments` is the mean of x x^T. The fewer samples there were, the less its correlations are believed."""
        size = moments.shape[-1]
        diagonal = mx.diagonal(moments, axis1=-2, axis2=-1)
        importance = (
            diagonal + DAMPING * mx.median(diagonal, axis=-1, keepdims=True) + 1e-6 * diagonal.mean(-1, keepdims=True)
        )
        importance = mx.where(importance > 0, importance, 1)
        order = mx.argsort(importance, axis=-1)
        spread = mx.take_along_axis(mx.sqrt(importance), order, -1)
        trust = mx.array([0.97 * n / (n + 0.25 * size) for n in samples])[:, None, None]
        # These matrices reach 1.4 GB. One name for them all lets each go as soon as the next exists.
        matrix = _take_rows(_take_rows(moments, order).swapaxes(-1, -2), order)
        matrix = mx.where(mx.eye(size, dtype=mx.bool_), 1, matrix * (trust / spread[:, :, None]) / spread[:, None])
        mx.eval(matrix)
        # This takes seconds on the CPU. It is evaluated alone, because macOS kills GPU work that waits that long.
        matrix = mx.linalg.cholesky(matrix, stream=mx.cpu)
        mx.eval(matrix)
        matrix = matrix * spread[:, :, None]
        matrix = matrix / mx.contiguous(mx.diagonal(matrix, axis1=-2, axis2=-1))[:, None]
        mx.eval(importance, order, matrix)
        return cls(importance, order, matrix)


def _take_rows(matrices: mx.array, rows: mx.array) -> mx.array:
    batch, count, width = matrices.shape
    return matrices.reshape(-1, width)[rows + count * mx.arange(batch)[:, None]]


def round_to_nearest(weights: mx.array, format: Format, dtype: mx.Dtype) -> Linear:
    """Without data this beats any fitted grid."""
    return Linear(mx.quantize(weights.astype(dtype), **format._asdict()), format)


@partial(mx.compile, shapeless=True)
def _nearest(values: mx.array, scale: mx.array, bias: mx.array, top: mx.array) -> mx.array:
    return mx.clip(mx.round((values - bias) / scale), 0, top)


@partial(mx.compile, shapeless=True)
def _round(target: mx.array, value: mx.array, scale: mx.array, bias: mx.array, top: mx.array) -> list[mx.array]:
    code = _nearest(target, scale, bias, top)
    return [code.astype(mx.uint8), value - (code * scale + bias)]


def fit_grid(groups: mx.array, importance: mx.array, top: mx.array) -> tuple[mx.array, mx.array]:
    """The scale and bias [..., 1, out] with the least weighted error for each of the groups [..., size, out]."""
    share = (importance / importance.sum(-1, keepdims=True))[..., None, :]
    mean = share @ groups
    centred = groups - mean
    low, high = centred.min(axis=-2, keepdims=True), centred.max(axis=-2, keepdims=True)
    step = mx.maximum((high - low) / top, 1e-30)

    def refit(scale: mx.array, bias: mx.array) -> list[mx.array]:
        """Least squares for the codes that this grid gives. The first result is the variance explained."""
        codes = _nearest(centred, scale, bias, top)
        middle, covariance = share @ codes, share @ (codes * centred)
        variance = share @ (codes * codes) - middle * middle
        usable = (variance > 1e-3) & (covariance > 0)
        fitted = mx.where(usable, covariance / variance, scale)
        return [mx.where(usable, fitted * covariance, 0), fitted, -fitted * middle]

    best: list[mx.array] = []
    for clip in RANGE_TRIALS:
        trial = refit(step * top / (top + 2 * clip), low + step * clip * top / (top + 2 * clip))
        best = [mx.where(trial[0] > best[0], new, old) for new, old in zip(trial, best, strict=True)] if best else trial
        mx.eval(best)
    return best[1], best[2] + mean


def round_with_feedback(weights: mx.array, inputs: Inputs, format: Format, dtype: mx.Dtype) -> Linear:
    """Quantize [batch, out, in]. Columns are rounded most important first, and the rest absorb their error."""
    batch, rows, size = weights.shape
    top = mx.array(2.0**format.bits - 1)
    columns = mx.contiguous(weights.astype(mx.float32).swapaxes(1, 2))
    grid = fit_grid(
        columns.reshape(batch, -1, format.group_size, rows),
        inputs.importance.reshape(batch, -1, format.group_size),
        top,
    )
    stored = [part.squeeze(2).astype(dtype) for part in grid]
    scales, biases = (_take_rows(part.astype(mx.float32), inputs.order // format.group_size) for part in stored)
    scales = mx.where(scales == 0, 1, scales)
    columns = _take_rows(columns, inputs.order)
    codes: list[mx.array] = []
    _solve(0, size, columns, (columns, scales, biases), inputs.feedback, top, codes)
    unordered = _take_rows(mx.concatenate(codes[::-1], axis=1), mx.argsort(inputs.order, axis=-1))
    packed = Linear([mx.contiguous(a.swapaxes(1, 2)) for a in (_pack(unordered, format.bits), *stored)], format)
    mx.eval(packed.arrays)
    return packed


def _solve(
    first: int,
    end: int,
    target: mx.array,
    grid: tuple[mx.array, ...],  # each column's values, scales and biases
    feedback: mx.array,
    top: mx.array,
    codes: list[mx.array],
) -> mx.array:
    """Round columns first..end, last to first. Appends their codes, and returns their errors."""
    if end - first == 1:
        code, error = _round(target, *(array[:, first:end] for array in grid), top)
        codes.append(code)
        return error
    middle = (first + end) // 2
    earlier, later = mx.split(target, [middle - first], axis=1)
    later = _solve(middle, end, later, grid, feedback, top, codes)
    earlier = earlier + feedback[:, middle:end, first:middle].swapaxes(1, 2) @ later
    errors = mx.concatenate([_solve(first, middle, earlier, grid, feedback, top, codes), later], axis=1)
    if 64 <= end - first < 128:
        mx.async_eval(errors, codes[first - end :])
    return errors


def _pack(codes: mx.array, bits: int) -> mx.array:
    """[batch, in, out] to [batch, words, out]. MLX packs codes as one little-endian run of bits."""
    batch, _, rows = codes.shape
    runs = mx.split(codes.reshape(batch, -1, 32, rows).astype(mx.uint32), 32, axis=2)
    words = [mx.zeros_like(runs[0]) for _ in range(bits)]
    for i, code in enumerate(runs):
        word, shift = divmod(i * bits, 32)
        words[word] |= code << shift
        if shift + bits > 32:
            words[word + 1] |= code >> (32 - shift)
    return mx.concatenate(words, axis=2).reshape(batch, -1, rows)
