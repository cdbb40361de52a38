"""A matrix under calibration: it stands in one of the model's modules, sees its inputs, and is rounded to suit them."""

from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx

from ..checkpoint.writer import Shard
from ..model.linear import Linear
from .feedback import Inputs
from .plan import Plan, Unit
from .streams import evaluated
from .tensors import Source, quantize, restored, write_unit

# The share of the median importance that every input is given. Without it, rounding suits only the calibration text.
DAMPING = 0.25
DOWN_DAMPING = 0.75  # a network's hidden units are sparse, so some text says less about them


def damping(unit: Unit) -> float:
    return DOWN_DAMPING if unit.name.endswith("down_proj") else DAMPING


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


class Matrix(Linear):
    """A float32 `Linear` whose weights can be swapped, and that keeps its last input and output for the calibrator."""

    last_input: mx.array
    last_output: mx.array

    def __init__(self, unit: Unit, weights: mx.array) -> None:
        super().__init__([weights])
        self.unit = unit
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

    def matrix(self, unit: Unit, expert: int | None = None) -> Matrix:
        """In float32. Evaluated, because GPU work that waits for a disk can time out."""
        experts = slice(None) if expert is None else slice(expert, expert + 1)
        return Matrix(unit, evaluated(self.source.unit(unit, experts)[0].astype(mx.float32)))

    def write(self, unit: Unit, weights: mx.array, inputs: Inputs) -> Linear:
        packed = quantize(weights, self.plan.decide(unit), self.source.dtype, inputs)
        write_unit(self.shard, unit, packed)
        return packed

    def round(self, matrix: Matrix) -> None:
        """Round it to suit the inputs that it has observed."""
        inputs = matrix.moments.inputs(matrix.unit)
        matrix.moments = Moments()  # frees up to 1.4 GB
        self.round_for(matrix, inputs)

    def round_for(self, matrix: Matrix, inputs: Inputs) -> None:
        """Write the matrix, and give it the weights that were written."""
        packed = self.write(matrix.unit, matrix.weights[None], inputs)
        matrix.swap(evaluated(restored(packed))[0])
