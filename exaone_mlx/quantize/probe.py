"""Measures a matrix's sensitivity: the error that rounding it to the PROBE format adds to the hidden state."""

from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx

from .matrix import Matrix
from .plan import PROBE, Plan, Unit, fitted
from .sublayer import Sublayer
from .tensors import quantize, restored

TINY = 1e-30  # keeps a divisor above zero


class Sample(NamedTuple):
    """Some tokens' way through a sublayer that has its original weights."""

    input: mx.array
    output: mx.array
    residual: mx.array  # what the output is added to


def needs_probe(plan: Plan, units: Iterable[Unit]) -> bool:
    return any(plan.is_open(unit) for unit in units)


def probe_error(sublayer: Sublayer, matrix: Matrix, samples: list[Sample]) -> float:
    """With only `matrix` rounded, each token's squared error relative to its hidden state, summed over the tokens."""
    original = matrix.weights
    matrix.swap(restored(quantize(original, fitted(matrix.unit, PROBE), mx.float32)))
    total = 0.0
    for sample in samples:
        error = sublayer.forward(sample.input) - sample.output
        hidden_energy = _energy(sample.residual) + _energy(sample.output)
        total += float((_energy(error) / hidden_energy).sum())
    matrix.swap(original)
    return total


def record_sensitivity(plan: Plan, unit: Unit, error_per_token: float) -> None:
    # Four digits, so that noise in the last bits of a sum seldom reaches the plan.
    plan.measured[unit.name] = float(f"{error_per_token:.4g}")


def _energy(x: mx.array) -> mx.array:
    return mx.maximum(mx.square(x).sum(axis=-1), TINY)
