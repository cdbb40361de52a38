"""How the columns of a matrix that are still to be rounded can undo the error of those that have been.

A row's error e costs e^T H e, where H is the mean of x x^T over the matrix's inputs (as in GPTQ). Columns are put in
order of importance, and rounded a block at a time, from the last to the first.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import mlx.core as mx

from .streams import evaluated

# The columns of a block are rounded at once, so they cannot undo each other's error. That costs about 2% while
# a block is small beside the columns that remain after it, and it takes under twenty steps at any width.
BLOCK_SHARE = 1 / 3  # of the columns that remain
SMALLEST_BLOCK = 1 / 192  # of all the columns

LOW_RANK = 1 / 4  # with fewer samples than this for each column, H is cheaper not to form

Result = TypeVar("Result")


def blocks(columns: int) -> list[slice]:
    """From the first columns to the last."""
    smallest = max(1, int(columns * SMALLEST_BLOCK))
    found = []
    start = 0
    while start < columns:
        stop = min(columns, start + max(smallest, int(start * BLOCK_SHARE)))
        found.append(slice(start, stop))
        start = stop
    return found


class Feedback(Protocol):
    """The errors so far are summed up in a `carried` array. It and they have a column for each row of the matrix."""

    def start(self, rows: int) -> mx.array:
        """What is carried before anything has been rounded."""

    def shift(self, carried: mx.array, block: slice) -> mx.array:
        """What to add to the block's weights before they are rounded."""

    def carry(self, carried: mx.array, block: slice, errors: mx.array) -> mx.array:
        """Take in the block's errors: its original weights, less its rounded ones."""


class FullFeedback:
    """From the Cholesky factor of H. It carries the shift of each column that remains."""

    def __init__(self, factor: mx.array) -> None:
        self.factor = factor  # [j, k]: how much of j's error k can undo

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
    """From the samples themselves. It carries the error of each sample's output."""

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
    """MLX factorises only on the CPU. It is evaluated alone, because macOS kills GPU work that waits for seconds."""
    mx.eval(matrix)
    result = factorise(matrix, stream=mx.cpu)
    mx.eval(result)
    return result
