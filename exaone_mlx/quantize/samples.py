"""An expert's inputs. They are far fewer than its columns, so they are kept as rows and not as a square of moments."""

from typing import NamedTuple

import mlx.core as mx

from .feedback import on_cpu
from .probe import TINY
from .streams import evaluated

POWER_STEPS = 2


class Samples(NamedTuple):
    rows: mx.array  # rows^T rows is the mean of x x^T, or its largest part
    mean_squares: mx.array  # the diagonal of the whole

    @classmethod
    def of(cls, x: mx.array, scores: mx.array | None = None) -> "Samples":
        """A token matters as the square of its score [tokens, 1]."""
        if scores is None:
            scores = mx.ones((len(x), 1))
        total = mx.maximum(mx.square(scores).sum(), TINY)
        rows = x * (scores * mx.rsqrt(total))
        return cls(rows, mx.square(rows).sum(axis=0))

    @classmethod
    def principal(cls, x: mx.array, guess: mx.array) -> "Samples":
        """As many rows as `guess` has, along which `x` varies most. They are found by subspace iteration."""
        rows = guess
        for _ in range(POWER_STEPS):
            basis, _ = on_cpu(mx.linalg.qr, x @ rows.T)
            rows = basis.T @ x
        return cls(evaluated(rows / len(x) ** 0.5), evaluated(mx.square(x).mean(axis=0)))

    def blend(self, other: "Samples", share: float) -> "Samples":
        """A mixture, of which `other` is that share."""
        rows = mx.concatenate([(1 - share) ** 0.5 * self.rows, share**0.5 * other.rows])
        return Samples(rows, (1 - share) * self.mean_squares + share * other.mean_squares)
