"""Rounds weights onto MLX's affine grid so that a layer's outputs, not its weights, change least.

As in GPTQ, H is the mean of x x^T over a matrix's inputs x, and the columns that remain absorb each rounding error.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import mlx.core as mx

from ..model.linear import Format, Linear

# The columns of a block are rounded at once, so they cannot undo each other's error. That costs about 2% while
# a block is small beside the columns that remain after it, and it takes under twenty steps at any width.
BLOCK_SHARE = 1 / 3  # of the columns that remain
SMALLEST_BLOCK = 1 / 192  # of all the columns

LOW_RANK = 1 / 4  # with fewer samples than this for each column, H is cheaper not to form

Result = TypeVar("Result")

# The grids that each group tries: how many steps its lowest and its highest weight lie beyond the ends.
CLIPS = ((0.1, 0.1), (0.1, 0.7), (0.7, 0.1), (0.6, 0.6), (0.6, 1.6), (1.6, 0.6), (1.5, 1.5))


def evaluated(array: mx.array) -> mx.array:
    """Compute the array now, so that what it was made from can be freed."""
    mx.eval(array)
    return array


def blocks(columns: int) -> list[slice]:
    """The blocks of columns that are rounded at once, from the first columns to the last."""
    smallest = max(1, int(columns * SMALLEST_BLOCK))
    found = []
    start = 0
    while start < columns:
        stop = min(columns, start + max(smallest, int(start * BLOCK_SHARE)))
        found.append(slice(start, stop))
        start = stop
    return found


class Feedback(Protocol):
    """The errors so far are summed up in a `carried` array. Both have a column for each row of the matrix."""

    def start(self, rows: int) -> mx.array:
        """What is carried before anything has been rounded."""

    def shift(self, carried: mx.array, block: slice) -> mx.array:
        """What to add to the block's weights before they are rounded."""

    def carry(self, carried: mx.array, block: slice, errors: mx.array) -> mx.array:
        """Take in the block's errors: its original weights, less its rounded ones."""


class FullFeedback:
    """Feedback from the Cholesky factor of H. It carries the shift of each column that remains."""

    def __init__(self, factor: mx.array) -> None:
        self.factor = factor  # [j, k]: how much of column j's error column k can undo

    @classmethod
    def of(cls, moments: mx.array, diagonal: mx.array) -> "FullFeedback":
        """H is `moments`, with `diagonal` in place of its own. A constructor's call would keep `moments` alive."""
        spread = mx.sqrt(diagonal)
        # These matrices reach 1.4 GB. One name for them all lets each go as soon as the next exists.
        moments = mx.where(mx.eye(len(spread), dtype=mx.bool_), 1, moments / spread[:, None] / spread)
        moments = on_cpu(mx.linalg.cholesky, moments)
        pivots = mx.diagonal(moments) * spread
        return cls(evaluated(moments * spread[:, None] / pivots))

    def start(self, rows: int) -> mx.array:
        return mx.zeros((len(self.factor), rows))

    def shift(self, carried: mx.array, block: slice) -> mx.array:
        return carried[block]

    def carry(self, carried: mx.array, block: slice, errors: mx.array) -> mx.array:
        remaining = slice(0, block.start)
        return mx.addmm(carried[remaining], self.factor[block, remaining].T, errors)


class LowRankFeedback:
    """Feedback from the samples themselves. It carries the error of each sample's output."""

    def __init__(self, samples: mx.array, diagonal: mx.array) -> None:
        """H is S S^T for the `samples` S [columns, count], with `diagonal` in place of its own."""
        self.samples = samples
        unexplained = diagonal - mx.square(samples).sum(axis=1)
        scaled = samples / unexplained[:, None]

        # With H = D + S S^T, the best shift of the columns F that remain is D^-1 S_F (I + S_F^T D^-1 S_F)^-1 times
        # what is carried (Woodbury's identity). So each block needs the inverse of a matrix of count x count.
        all_blocks = blocks(len(samples))
        grams = [mx.eye(samples.shape[1])]
        for block in all_blocks:
            grams.append(mx.addmm(grams[-1], samples[block].T, scaled[block]))
        roots = on_cpu(mx.linalg.cholesky, mx.stack(grams[1:]))
        inverse_roots = on_cpu(mx.linalg.tri_inv, roots)
        gains = [scaled[block] @ root.T @ root for block, root in zip(all_blocks, inverse_roots, strict=True)]
        self.gains = evaluated(mx.concatenate(gains))

    def start(self, rows: int) -> mx.array:
        return mx.zeros((self.samples.shape[1], rows))

    def shift(self, carried: mx.array, block: slice) -> mx.array:
        return self.gains[block] @ carried

    def carry(self, carried: mx.array, block: slice, errors: mx.array) -> mx.array:
        return mx.addmm(carried, self.samples[block].T, errors)


class Inputs(NamedTuple):
    """What rounding needs to know of a matrix's inputs."""

    importance: mx.array  # of each column
    order: mx.array  # the columns, from least to most important
    feedback: Feedback  # for columns in that order

    @classmethod
    def from_moments(cls, moments: mx.array, tokens: int, damping: float) -> "Inputs":
        """`moments` is the mean of x x^T."""
        importance = _importance(mx.diagonal(moments), damping)
        order = mx.argsort(importance)
        trust = _trust(tokens, len(order))
        return cls(importance, order, FullFeedback.of(trust * moments[order].T[order], importance[order]))

    @classmethod
    def from_samples(cls, samples: mx.array, mean_squares: mx.array, tokens: int, damping: float) -> "Inputs":
        """The mean of x x^T is samples^T samples, but for its diagonal, `mean_squares`, which may be larger."""
        count, columns = samples.shape
        importance = _importance(mean_squares, damping)
        order = mx.argsort(importance)
        ordered = _trust(tokens, columns) ** 0.5 * mx.contiguous(samples.T)[order]
        if count < LOW_RANK * columns:
            return cls(importance, order, LowRankFeedback(ordered, importance[order]))
        return cls(importance, order, FullFeedback.of(ordered @ ordered.T, importance[order]))


def _importance(mean_squares: mx.array, damping: float) -> mx.array:
    """An input that the calibration text leaves idle may be busy on other text, so each gets a share of the median."""
    importance = mean_squares + damping * mx.median(mean_squares) + 1e-6 * mean_squares.mean()
    return mx.where(importance > 0, importance, 1)


def _trust(tokens: int, columns: int) -> float:
    """The fewer tokens there were, the less their correlations are believed."""
    return 0.97 * tokens / (tokens + 0.25 * columns)


def on_cpu(factorise: Callable[..., Result], matrix: mx.array) -> Result:
    """MLX factorises only on the CPU. That is evaluated alone, since macOS kills GPU work that waits for seconds."""
    mx.eval(matrix)
    result = factorise(matrix, stream=mx.cpu)
    mx.eval(result)
    return result


class Grid(NamedTuple):
    """A code from 0 to `top` stands for code * scale + bias."""

    scale: mx.array
    bias: mx.array


def round_to_nearest(weights: mx.array, format: Format, dtype: mx.Dtype) -> Linear:
    """Without calibration text, MLX's own rounding beats any fitted grid."""
    return Linear(mx.quantize(weights.astype(dtype), **format._asdict()), format)


def _code(steps: mx.array, top: mx.array) -> mx.array:
    """The code nearest to a value that is `steps` scales above the bias."""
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
