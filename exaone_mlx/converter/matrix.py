"""What calibration works on: hidden states, and matrices that record their inputs and measure their rounding error."""

from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..checkpoint.layout import ALL
from ..checkpoint.writer import Shard
from ..model.attention import Attend, Attention
from ..model.linear import Linear
from ..model.moe import MLP
from .plan import PROBE, Plan, Unit, fitted
from .rounding import Inputs, evaluated
from .tensors import FinishedShard, Source, quantize, restored, write_unit

# The share of the median importance that every input is given. Without that, rounding suits only the calibration text.
DAMPING = 0.25
DOWN_DAMPING = 0.75  # a network's hidden units are sparse, so some text says less about them

TINY = 1e-30  # keeps a divisor above zero


def damping(unit: Unit) -> float:
    return DOWN_DAMPING if unit.name.endswith("down_proj") else DAMPING


@dataclass
class HiddenStates:
    """One array of hidden states for each document. The journal stores these fields by name.

    At real width they take 1.7 GB, so a layer replaces each document in place.
    """

    original: list[mx.array]  # through the original weights: the calibration text, then the held-out text
    quantized: list[mx.array]  # through the quantized weights: the held-out text

    @property
    def calibration(self) -> list[mx.array]:
        return self.original[: self.calibration_count]

    @property
    def held_out(self) -> list[mx.array]:
        """What `quantized` would be with no rounding."""
        return self.original[self.calibration_count :]

    @property
    def calibration_count(self) -> int:
        return len(self.original) - len(self.quantized)

    def map(self, change: Callable[[mx.array], mx.array]) -> "HiddenStates":
        original = [evaluated(change(x)) for x in self.original]
        quantized = [evaluated(change(x)) for x in self.quantized]
        return HiddenStates(original, quantized)


def split_by_document(rows: mx.array, documents: Sequence[Sized]) -> list[mx.array]:
    ends = np.cumsum([len(document) for document in documents])
    return list(mx.split(rows, ends[:-1].tolist()))


class Moments:
    """The mean of x x^T over the rows of the documents added."""

    def __init__(self, documents: Iterable[mx.array] = ()) -> None:
        self.mean = mx.zeros(())
        self.count = 0
        for x in documents:
            self.add(x)

    def add(self, x: mx.array) -> None:
        count = self.count + len(x)
        self.mean = (self.count * self.mean + x.T @ x) / count
        self.count = count
        mx.eval(self.mean)

    def inputs(self, unit: Unit) -> Inputs:
        return Inputs.from_moments(self.mean, self.count, damping(unit))


class ObservedLinear(Linear):
    """A float32 `Linear` whose weights can be swapped, and that keeps its last input and output for the calibrator."""

    last_input: mx.array
    last_output: mx.array

    def __init__(self, unit: Unit, experts: slice, weights: mx.array) -> None:
        super().__init__([weights])
        self.unit = unit
        self.experts = experts  # which one it is, if the unit is a stack
        self.moments = Moments()

    def __call__(self, x: mx.array) -> mx.array:
        self.last_input = x
        self.last_output = super().__call__(x)
        return self.last_output

    @property
    def weights(self) -> mx.array:
        return self.arrays[0]

    def swap(self, weights: mx.array) -> None:
        self.arrays = [weights]

    def observe(self) -> None:
        """Count the last input among those that rounding must suit."""
        self.moments.add(self.last_input)


@dataclass(frozen=True)
class Quantizer:
    """Reads units from the source, and writes them to one shard in the formats that the plan decides."""

    source: Source
    plan: Plan
    shard: Shard

    def matrix(self, unit: Unit, expert: int | None = None) -> ObservedLinear:
        """Read a matrix in float32. It is evaluated, because GPU work that waits for a disk can time out."""
        experts = ALL if expert is None else slice(expert, expert + 1)
        return ObservedLinear(unit, experts, evaluated(self.source.unit(unit, experts)[0].astype(mx.float32)))

    def write(self, unit: Unit, weights: mx.array, inputs: Inputs, experts: slice = ALL) -> Linear:
        if isinstance(self.shard, FinishedShard):  # an earlier run has rounded these weights
            return self.shard.take(unit, experts=len(weights))
        format = self.plan.decide(unit)
        if self.source.is_stored_as(unit, format):
            packed = self.source.packed_unit(unit, experts)
        else:
            packed = quantize(weights, format, self.source.dtype, inputs)
        write_unit(self.shard, unit, packed)
        return packed

    def round(self, matrix: ObservedLinear) -> None:
        """Round the matrix to suit the inputs that it has observed."""
        inputs = matrix.moments.inputs(matrix.unit)
        matrix.moments = Moments()  # frees up to 1.4 GB
        self.round_for(matrix, inputs)

    def round_for(self, matrix: ObservedLinear, inputs: Inputs) -> None:
        """Write the matrix, and give it the weights that were written."""
        packed = self.write(matrix.unit, matrix.weights[None], inputs, matrix.experts)
        matrix.swap(evaluated(restored(packed))[0])


@dataclass(eq=False)
class Sublayer:
    """Attention, a feed-forward network or one expert, with its two matrices."""

    forward: Callable[[mx.array], mx.array]  # from the normed input to the update of the residual stream
    first: ObservedLinear
    second: ObservedLinear

    @property
    def matrices(self) -> tuple[ObservedLinear, ObservedLinear]:
        return self.first, self.second

    @classmethod
    def of_attention(cls, attention: Attention, attend: Attend, qkv: ObservedLinear, out: ObservedLinear) -> "Sublayer":
        """Put the matrices into `attention`."""
        attention.qkv = qkv
        attention.out = out

        def forward(x: mx.array) -> mx.array:
            return attention.output(attend(attention.project(x, mx.arange(len(x)))))

        return cls(forward, qkv, out)

    @classmethod
    def of_mlp(cls, mlp: MLP, gate_up: ObservedLinear, down: ObservedLinear) -> "Sublayer":
        """Put the matrices into `mlp`."""
        mlp.gate_up = gate_up
        mlp.down = down
        return cls(mlp, gate_up, down)


class ProbeSample(NamedTuple):
    """What a sublayer with its original weights took and gave for some tokens."""

    input: mx.array
    output: mx.array
    residual: mx.array  # what the output is added to


def probe_error(sublayer: Sublayer, matrix: ObservedLinear, samples: list[ProbeSample]) -> float:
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


def _energy(x: mx.array) -> mx.array:
    return mx.maximum(mx.square(x).sum(axis=-1), TINY)
