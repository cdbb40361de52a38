"""Calibrates a layer's routed experts.

They do not fit in memory together. So the block runs without them, and their output is added afterwards,
a few experts at a time.
"""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config import Config
from ..model.mlp import MLP
from .grid import Inputs
from .matrix import Matrix, Moments, Quantizer
from .plan import Unit
from .probe import TINY, Sample, needs_probe, probe_error, record_sensitivity
from .streams import Streams, evaluated, split_by_document
from .sublayer import Sublayer
from .tensors import pieces, restored

PROBE_EXPERTS = 6
BORROWED_TOKENS = 256  # every expert is also shown this many of its layer's tokens, so a rare one has statistics


class Routing(NamedTuple):
    """The arguments of `Experts`, for one document."""

    x: mx.array
    chosen: mx.array
    scores: mx.array


class Assignment(NamedTuple):
    """The rows that go to one expert, in order."""

    rows: mx.array
    scores: mx.array  # [rows, 1]


class RoutedRows:
    """The rows of a whole stream, the experts that each goes to, and the sum of those experts' outputs so far."""

    def __init__(self, documents: list[Routing]) -> None:
        self.x = evaluated(mx.concatenate([document.x for document in documents]))
        self.chosen = np.concatenate([np.array(document.chosen) for document in documents])
        self.scores = np.concatenate([np.array(document.scores) for document in documents])
        self.output = mx.zeros_like(self.x)

    def assigned_to(self, expert: int, before_row: int | None = None) -> Assignment:
        rows, slots = np.nonzero(self.chosen[:before_row] == expert)
        return Assignment(mx.array(rows), mx.array(self.scores[rows, slots, None]))

    def run(self, expert: int, network: Sublayer) -> None:
        rows, scores = self.assigned_to(expert)
        if rows.size:
            self.output = self.output.at[rows].add(scores * network.forward(self.x[rows]))
            mx.eval(self.output)

    def add_output_to(self, documents: list[mx.array]) -> None:
        for i, output in enumerate(split_by_document(self.output, documents)):
            documents[i] = evaluated(documents[i] + output)


class DeferredExperts:
    """An `Experts` that notes the routing of each document, and returns only the shared expert's output."""

    def __init__(self) -> None:
        self._documents: list[Routing] = []

    def __call__(self, x: mx.array, chosen: mx.array, scores: mx.array, shared: mx.array | None) -> mx.array:
        mx.eval(x, chosen, scores)
        self._documents.append(Routing(x, chosen, scores))
        return mx.zeros_like(x) if shared is None else shared

    def take(self, count: int) -> RoutedRows:
        """Hand over the first `count` documents. They are not kept, as they are as large as a stream."""
        rows = RoutedRows(self._documents[:count])
        del self._documents[:count]
        return rows


class ExpertUnits(NamedTuple):
    gate_up: Unit
    down: Unit


class ExpertMoments(NamedTuple):
    """The mean of x x^T over the inputs of each of an expert's matrices."""

    gate_up: mx.array
    down: mx.array
    tokens: int


class ExpertsCalibration:
    """`streams` have been through the block, the original first, with `deferred` in place of the experts."""

    def __init__(
        self,
        config: Config,
        quantizer: Quantizer,
        units: ExpertUnits,
        clamp: float,
        streams: Streams,
        deferred: DeferredExperts,
    ) -> None:
        self.config = config
        self.quantizer = quantizer
        self.units = units
        self.clamp = clamp
        self.streams = streams
        self.original = deferred.take(len(streams.original))
        self.quantized = deferred.take(len(streams.quantized))

        # The calibration text is the first `tokens` rows of `original`. The held-out text must not affect rounding.
        documents = split_by_document(self.original.x, streams.original)
        self.layer_moments = Moments(documents[: streams.calibration_count])
        self.tokens = self.layer_moments.count
        stride = max(1, self.tokens // BORROWED_TOKENS)
        self.borrowed = self.original.x[: self.tokens : stride]

    def run(self) -> None:
        """Write the experts, and add their output to the streams."""
        config = self.config
        if needs_probe(self.quantizer.plan, self.units):
            self._probe()
        # An expert's largest array is either its moments or its gate and up matrices.
        largest_array = config.hidden_size * max(config.hidden_size, 2 * config.expert_width)
        for piece in pieces(config.experts, largest_array):
            self._convert(piece)
        self.original.add_output_to(self.streams.original)
        self.quantized.add_output_to(self.streams.quantized)

    def _network(self, gate_up: mx.array, down: mx.array) -> Sublayer:
        """One expert, as the model's own feed-forward network. The source gives it placeholders, whatever its path."""
        mlp = MLP(self.config, self.quantizer.source, "expert", self.config.expert_width, self.clamp)
        return Sublayer.of_mlp(mlp, Matrix(self.units.gate_up, gate_up), Matrix(self.units.down, down))

    def _experts_to_probe(self) -> list[int]:
        """Evenly spaced, from the busiest to the idlest."""
        loads = np.bincount(self.original.chosen[: self.tokens].ravel(), minlength=self.config.experts)
        busiest_first = np.argsort(loads)[::-1]
        stride = max(1, self.config.experts // PROBE_EXPERTS)
        return [int(expert) for expert in busiest_first[::stride] if loads[expert]]

    def _probe(self) -> None:
        residual = mx.concatenate(self.streams.calibration)
        errors = dict.fromkeys(self.units, 0.0)
        probed_weight = TINY
        for expert in self._experts_to_probe():
            gate_up, down = (self.quantizer.read(unit, slice(expert, expert + 1))[0] for unit in self.units)
            network = self._network(gate_up, down)
            rows, scores = self.original.assigned_to(expert, before_row=self.tokens)
            x = self.original.x[rows]
            # The error is relative, so dividing the residual by the score is the same as scaling the output by it.
            sample = Sample(x, network.forward(x), residual[rows] / scores)
            for matrix in network.matrices:
                errors[matrix.unit] += probe_error(network, matrix, [sample])
            probed_weight += float(mx.square(scores).sum())

        # An expert's error grows with the square of its scores, so those scale the probed experts up to all.
        total_weight = np.square(self.original.scores[: self.tokens]).sum()
        for unit, error in errors.items():
            record_sensitivity(self.quantizer.plan, unit, error / probed_weight * float(total_weight) / self.tokens)

    def _convert(self, piece: slice) -> None:
        experts = range(piece.start, piece.stop)
        gate_ups = self.quantizer.read(self.units.gate_up, piece)
        downs = self.quantizer.read(self.units.down, piece)

        # 1. The original stream goes through the original experts, which shows each one's inputs.
        seen = []
        for i, expert in enumerate(experts):
            network = self._network(gate_ups[i], downs[i])
            self.original.run(expert, network)
            seen.append(self._moments(expert, network))

        # 2. The experts of a piece are rounded together, to share the cost of the loop over columns.
        counts = [moments.tokens for moments in seen]
        gate_ups = self._round(self.units.gate_up, gate_ups, [moments.gate_up for moments in seen], counts)
        downs = self._round(self.units.down, downs, [moments.down for moments in seen], counts)

        # 3. The quantized stream goes through the rounded experts.
        for i, expert in enumerate(experts):
            self.quantized.run(expert, self._network(gate_ups[i], downs[i]))

    def _moments(self, expert: int, network: Sublayer) -> ExpertMoments:
        """Those of the expert's own tokens, which `network` has just run, blended with those of borrowed ones."""
        _, scores = self.original.assigned_to(expert, before_row=self.tokens)
        own_count = len(scores)
        own_inputs = [matrix.last_input[:own_count] for matrix in network.matrices] if own_count else None

        network.forward(self.borrowed)  # MLX is lazy, so nothing is computed beyond the down matrix's input
        gate_up = self.layer_moments.mean
        down = Moments([network.second.last_input]).mean
        if own_inputs:
            gate_up_input, down_input = own_inputs
            gate_up = _blend(gate_up, gate_up_input, scores)
            down = _blend(down, down_input, scores)
        return ExpertMoments(gate_up, down, own_count + BORROWED_TOKENS)

    def _round(self, unit: Unit, weights: mx.array, moments: list[mx.array], counts: list[int]) -> mx.array:
        """Write a stack of matrices, and return the weights that were written."""
        packed = self.quantizer.write(unit, weights, Inputs.from_moments(mx.stack(moments), counts))
        return evaluated(restored(packed))


def _blend(borrowed: mx.array, x: mx.array, scores: mx.array) -> mx.array:
    """The mean of x x^T, in which a token matters as the square of its score, moved towards the `borrowed` mean."""
    weighted = x * scores
    own = weighted.T @ weighted / mx.maximum(mx.square(scores).sum(), TINY)
    return evaluated((len(x) * own + BORROWED_TOKENS * borrowed) / (len(x) + BORROWED_TOKENS))
