"""Rounds weights onto MLX's affine grid so that a layer's outputs, not its weights, change least."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx

from ..model.linear import Format, Linear
from .feedback import Inputs, blocks

# The grids that each group tries: how many steps its lowest and its highest weight lie beyond the ends.
CLIPS = ((0.1, 0.1), (0.1, 0.7), (0.7, 0.1), (0.6, 0.6), (0.6, 1.6), (1.6, 0.6), (1.5, 1.5))


class Grid(NamedTuple):
    """A code from 0 to `top` stands for code * scale + bias."""

    scale: mx.array
    bias: mx.array


def round_to_nearest(weights: mx.array, format: Format, dtype: mx.Dtype) -> Linear:
    """Without data this beats any fitted grid."""
    return Linear(mx.quantize(weights.astype(dtype), **format._asdict()), format)


def _code(steps: mx.array, top: mx.array) -> mx.array:
    """The nearest to a value that is `steps` scales above the bias."""
    return mx.clip(steps + 0.5, 0, top).astype(mx.uint8)


@partial(mx.compile, shapeless=True)
def _nearest(values: mx.array, scale: mx.array, bias: mx.array, top: mx.array) -> mx.array:
    return _code((values - bias) / scale, top).astype(mx.float32)


@partial(mx.compile, shapeless=True)
def _squared_steps_off(values: mx.array, scale: mx.array, bias: mx.array, top: mx.array) -> mx.array:
    steps = (values - bias) / scale
    return mx.square(steps - _code(steps, top))


@partial(mx.compile, shapeless=True)
def _round(values: mx.array, shift: mx.array, scale: mx.array, bias: mx.array, top: mx.array) -> list[mx.array]:
    codes = _code((values + shift - bias) / scale, top)
    return [codes, values - (codes * scale + bias)]


def fit_grid(groups: mx.array, importance: mx.array, top: mx.array) -> Grid:
    """For `groups` [count, size, out], grids [count, 1, out] with a small error, weighted by `importance`."""
    share = (importance / importance.sum(axis=1, keepdims=True))[:, None]  # `share @` takes a weighted mean
    low = groups.min(axis=1, keepdims=True)
    span = mx.maximum(groups.max(axis=1, keepdims=True) - low, 1e-30)

    best = Grid(span / top, low)
    least_error = mx.array(mx.inf)
    for below, above in CLIPS:
        scale = span / (top + below + above)
        trial = Grid(scale, low + below * scale)
        error = mx.square(scale) * (share @ _squared_steps_off(groups, *trial, top))
        better = error < least_error
        best = Grid(mx.where(better, trial.scale, best.scale), mx.where(better, trial.bias, best.bias))
        least_error = mx.minimum(error, least_error)
        mx.eval(best, least_error)  # so that only one trial's errors are held

    # Least squares, for the codes that the best trial gives.
    codes = _nearest(groups, *best, top)
    mean = share @ groups
    mean_code = share @ codes
    covariance = share @ (codes * groups) - mean_code * mean
    variance = share @ mx.square(codes) - mx.square(mean_code)
    scale = mx.where((variance > 1e-3) & (covariance > 0), covariance / variance, best.scale)
    return Grid(scale, mean - scale * mean_code)


def round_with_feedback(weights: mx.array, inputs: Inputs, format: Format, dtype: mx.Dtype) -> Linear:
    """Quantize [..., out, in]. Columns are rounded most important first, and the rest absorb their error."""
    *leading, size = weights.shape
    columns = mx.contiguous(weights.reshape(-1, size).astype(mx.float32).T)
    top = mx.array(2.0**format.bits - 1)
    groups = (size // format.group_size, format.group_size)
    fitted = fit_grid(columns.reshape(*groups, -1), inputs.importance.reshape(groups), top)
    stored = Grid(fitted.scale[:, 0].astype(dtype), fitted.bias[:, 0].astype(dtype))

    codes = _round_columns(columns, stored, inputs, format.group_size, top)
    arrays = [mx.contiguous(array.T).reshape(*leading, -1) for array in (_pack(codes, format.bits), *stored)]
    mx.eval(arrays)
    return Linear(arrays, format)


def _round_columns(columns: mx.array, grid: Grid, inputs: Inputs, group_size: int, top: mx.array) -> mx.array:
    """The codes of `columns` [in, out], on a grid [groups, out]."""
    size, rows = columns.shape
    scales = mx.where(grid.scale == 0, 1, grid.scale).astype(mx.float32)
    biases = grid.bias.astype(mx.float32)
    feedback = inputs.feedback

    carried = feedback.start(rows)
    rounded: list[mx.array] = []
    for block in reversed(blocks(size)):
        chosen = inputs.order[block]
        groups = chosen // group_size
        shift = feedback.shift(carried, block) if rounded else mx.array(0.0)
        codes, errors = _round(columns[chosen], shift, scales[groups], biases[groups], top)
        carried = feedback.carry(carried, block, errors)
        rounded.append(codes)
    in_order = mx.concatenate(rounded[::-1])
    return in_order[mx.argsort(inputs.order)]


def _pack(codes: mx.array, bits: int) -> mx.array:
    """[in, out] to [words, out]. MLX packs codes as one little-endian run of bits."""
    _, rows = codes.shape
    runs = mx.split(codes.reshape(-1, 32, rows).astype(mx.uint32), 32, axis=1)
    words = [mx.zeros_like(runs[0]) for _ in range(bits)]
    for i, code in enumerate(runs):
        word, shift = divmod(i * bits, 32)
        words[word] |= code << shift
        if shift + bits > 32:
            words[word + 1] |= code >> (32 - shift)
    return mx.concatenate(words, axis=1).reshape(-1, rows)
