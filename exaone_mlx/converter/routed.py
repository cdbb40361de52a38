"""Calibrates a layer's routed experts."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config import Config
from ..model.moe import MLP
from .matrix import TINY, HiddenStates, ProbeSample, Quantizer, Sublayer, damping, probe_error, split_by_document
from .plan import Unit
from .rounding import Inputs, evaluated, on_cpu

POWER_STEPS = 2  # of subspace iteration
PROBE_EXPERTS = 6
BORROWED_TOKENS = 128  # every expert is also shown this many of its layer's tokens, so a rare one has statistics


class InputSamples(NamedTuple):
    """A matrix's inputs x, in a form that is smaller than their moments."""

    rows: mx.array  # rows^T rows is the mean of x x^T, or its largest part
    mean_squares: mx.array  # the diagonal of the whole mean

    @classmethod
    def of(cls, x: mx.array, scores: mx.array | None = None) -> "InputSamples":
        """A token matters as the square of its router score [tokens, 1]."""
        if scores is None:
            scores = mx.ones((len(x), 1))
        total = mx.maximum(mx.square(scores).sum(), TINY)
        rows = x * (scores * mx.rsqrt(total))
        return cls(rows, mx.square(rows).sum(axis=0))

    @classmethod
    def principal(cls, x: mx.array, start: mx.array) -> "InputSamples":
        """As many rows as `start` has, along which `x` varies most. They are found by subspace iteration."""
        rows = start
        for _ in range(POWER_STEPS):
            basis, _ = on_cpu(mx.linalg.qr, x @ rows.T)
            rows = basis.T @ x
        return cls(evaluated(rows / len(x) ** 0.5), evaluated(mx.square(x).mean(axis=0)))

    def blend(self, other: "InputSamples", share: float) -> "InputSamples":
        """A mixture, of which `other` is that share."""
        rows = mx.concatenate([(1 - share) ** 0.5 * self.rows, share**0.5 * other.rows])
        return InputSamples(rows, (1 - share) * self.mean_squares + share * other.mean_squares)


class Routing(NamedTuple):
    """The arguments of `Experts`, for one document."""

    x: mx.array
    chosen: mx.array
    scores: mx.array


class RoutedRows:
    """The rows of many documents, the experts that each row goes to, and the sum of those experts' outputs so far."""

    def __init__(self, documents: list[Routing]) -> None:
        self.x = evaluated(mx.concatenate([document.x for document in documents]))
        self.chosen = np.concatenate([np.array(document.chosen) for document in documents])
        self.scores = np.concatenate([np.array(document.scores) for document in documents])
        self.output = mx.zeros_like(self.x)

    def assigned_to(self, expert: int, before_row: int | None = None) -> tuple[mx.array, mx.array]:
        """The rows that go to one expert, in order, and their router scores [rows, 1]."""
        rows, slots = np.nonzero(self.chosen[:before_row] == expert)
        return mx.array(rows), mx.array(self.scores[rows, slots, None])

    def run(self, expert: int, network: Sublayer) -> None:
        rows, scores = self.assigned_to(expert)
        output = network.forward(self.x[rows])  # even with no rows, so that its matrices have a last input
        if rows.size:
            self.output = self.output.at[rows].add(scores * output)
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
        """Hand over the first `count` documents. They are not kept, as they are as large as the hidden states."""
        rows = RoutedRows(self._documents[:count])
        del self._documents[:count]
        return rows


class ExpertsCalibration:
    """`hidden` has been through the block, its original side first, with `deferred` in place of the experts."""

    def __init__(
        self,
        config: Config,
        quantizer: Quantizer,
        units: list[Unit],
        clamp: float,
        hidden: HiddenStates,
        deferred: DeferredExperts,
    ) -> None:
        self.config = config
        self.quantizer = quantizer
        self.units = units
        self.clamp = clamp
        self.hidden = hidden
        self.original = deferred.take(len(hidden.original))
        self.quantized = deferred.take(len(hidden.quantized))

        # The calibration text is the first `tokens` rows of `original`. The held-out text must not affect rounding.
        self.tokens = sum(len(document) for document in hidden.calibration)
        x = self.original.x[: self.tokens]
        stride = max(1, self.tokens // BORROWED_TOKENS)
        self.borrowed_tokens = x[::stride][:BORROWED_TOKENS]
        self.layer_inputs = InputSamples.principal(x, start=self.borrowed_tokens)

    def run(self) -> None:
        """Write the experts, and add their output to the hidden states."""
        if any(map(self.quantizer.plan.has_choice, self.units)):
            self._probe()
        for expert in range(self.config.experts):
            self._convert(expert)
        self.original.add_output_to(self.hidden.original)
        self.quantized.add_output_to(self.hidden.quantized)

    def _network(self, expert: int) -> Sublayer:
        """One expert, as the model's own feed-forward network. The source gives it placeholders, whatever its path."""
        mlp = MLP(self.config, self.quantizer.source, "expert", self.config.expert_width, self.clamp)
        gate_up, down = (self.quantizer.matrix(unit, expert) for unit in self.units)
        return Sublayer.of_mlp(mlp, gate_up, down)

    def _experts_to_probe(self) -> list[int]:
        """A few experts, evenly spaced from the busiest to the idlest."""
        loads = np.bincount(self.original.chosen[: self.tokens].ravel(), minlength=self.config.experts)
        busiest_first = np.argsort(loads)[::-1]
        stride = max(1, self.config.experts // PROBE_EXPERTS)
        return [int(expert) for expert in busiest_first[::stride] if loads[expert]]

    def _probe(self) -> None:
        residual = mx.concatenate(self.hidden.calibration)
        errors = dict.fromkeys(self.units, 0.0)
        probed_weight = TINY
        for expert in self._experts_to_probe():
            network = self._network(expert)
            rows, scores = self.original.assigned_to(expert, before_row=self.tokens)
            x = self.original.x[rows]
            # The error is relative, so dividing the residual by the score is the same as scaling the output by it.
            sample = ProbeSample(x, network.forward(x), residual[rows] / scores)
            for matrix in network.matrices:
                errors[matrix.unit] += probe_error(network, matrix, [sample])
            probed_weight += float(mx.square(scores).sum())

        # An expert's error grows with the square of its scores, so those scale the probed experts up to all.
        total_weight = np.square(self.original.scores[: self.tokens]).sum()
        for unit, error in errors.items():
            self.quantizer.plan.record_sensitivity(unit, error / probed_weight * float(total_weight) / self.tokens)

    def _convert(self, expert: int) -> None:
        network = self._network(expert)

        # 1. The original hidden states go through the original expert, which shows its inputs.
        self.original.run(expert, network)
        _, scores = self.original.assigned_to(expert, before_row=self.tokens)
        own = [InputSamples.of(matrix.last_input[: len(scores)], scores) for matrix in network.matrices]

        # 2. The expert borrows some of the layer's inputs. MLX is lazy, so the down matrix itself is never run.
        network.forward(self.borrowed_tokens)
        borrowed = [self.layer_inputs, InputSamples.of(network.second.last_input)]

        # 3. The expert's matrices are rounded to suit both sets of inputs.
        tokens = len(scores) + BORROWED_TOKENS
        for matrix, own_inputs, borrowed_inputs in zip(network.matrices, own, borrowed, strict=True):
            seen = own_inputs.blend(borrowed_inputs, BORROWED_TOKENS / tokens)
            inputs = Inputs.from_samples(seen.rows, seen.mean_squares, tokens, damping(matrix.unit))
            self.quantizer.round_for(matrix, inputs)

        # 4. The quantized hidden states go through the rounded expert.
        self.quantized.run(expert, network)
