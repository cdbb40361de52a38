"""Calibrates one decoder block, by running the model's own `Block` with matrices that can be watched and swapped."""

from functools import partial

import mlx.core as mx

from ..config import Config, LayerSpec
from ..model.attention import causal_attention, swap_rows_and_time
from ..model.cache import Arrays
from ..model.mlp import MLP
from ..model.moe import MoE
from ..model.network import Block, Residual
from .matrix import Quantizer
from .plan import Unit
from .probe import Sample, needs_probe, probe_error, record_sensitivity
from .routed import DeferredExperts, ExpertsCalibration, ExpertUnits
from .streams import Streams, evaluated
from .sublayer import Sublayer

PROBE_DOCUMENTS = 8


class BlockCalibration:
    """`block` comes with placeholders for its matrices. `units` are in the order of `plan.block_units`."""

    def __init__(self, config: Config, spec: LayerSpec, block: Block, units: list[Unit], quantizer: Quantizer) -> None:
        self.config = config
        self.spec = spec
        self.block = block
        self.quantizer = quantizer
        # Not a method: a sublayer holds it, and a reference cycle would keep the weights alive into the next layer.
        self.attend = partial(_attend_within_document, spec.window)
        self.expert_units = [unit for unit in units if unit.stack]
        self.experts = DeferredExperts()

        qkv, out, *mlp_matrices = (quantizer.matrix(unit) for unit in units if not unit.stack)
        self.attention = Sublayer.of_attention(block.attention, self.attend, qkv, out)
        self.sublayers = [self.attention]

        mlp: object = block.mlp
        if isinstance(mlp, MoE):
            mlp.experts = self.experts
            mlp = mlp.shared
        if isinstance(mlp, MLP):  # the dense network, or the shared expert if there is one
            self.sublayers.append(Sublayer.of_mlp(mlp, *mlp_matrices))

        # Only the sublayers whose formats are still to be chosen are probed.
        self.samples: dict[Sublayer, list[Sample]] = {
            sublayer: [] for sublayer in self.sublayers if needs_probe(quantizer.plan, sublayer.units)
        }

    def run(self, streams: Streams) -> None:
        """Write the block's matrices, and replace each document of `streams` with the block's output."""
        # 1. All the text goes through the original weights.
        self._run_original(streams)

        # 2. A sublayer is probed just before its formats are decided, so each decision knows only what came before.
        for sublayer in self.sublayers:
            if sublayer in self.samples:
                self._probe(sublayer, self.samples.pop(sublayer))
            for matrix in sublayer.matrices:
                self.quantizer.round(matrix)

        # 3. The held-out text goes through the rounded weights.
        for i, x in enumerate(streams.quantized):
            streams.quantized[i] = _total(self._forward(x))

        # 4. The routed experts, which were left out so far, do the same for themselves.
        if self.spec.sparse:
            units = ExpertUnits(*self.expert_units)
            ExpertsCalibration(self.config, self.quantizer, units, self.spec.clamp, streams, self.experts).run()

    def _run_original(self, streams: Streams) -> None:
        stride = max(1, streams.calibration_count // PROBE_DOCUMENTS)
        for i, x in enumerate(streams.original):
            output = self._forward(x)
            streams.original[i] = _total(output)
            if i >= streams.calibration_count:
                continue  # the held-out text must not affect rounding
            # A matrix's input is up to three times as wide as a stream, so only its moments are kept.
            for sublayer in self.sublayers:
                for matrix in sublayer.matrices:
                    matrix.observe()
            if i % stride == 0:
                self._keep_samples(x, output)

    def _keep_samples(self, x: mx.array, output: Residual) -> None:
        for sublayer, samples in self.samples.items():
            residual = x if sublayer is self.attention else output.stream
            samples.append(Sample(sublayer.first.last_input, sublayer.second.last_output, residual))

    def _probe(self, sublayer: Sublayer, samples: list[Sample]) -> None:
        tokens = sum(len(sample.input) for sample in samples)
        for matrix in sublayer.matrices:
            record_sensitivity(self.quantizer.plan, matrix.unit, probe_error(sublayer, matrix, samples) / tokens)

    def _forward(self, x: mx.array) -> Residual:
        return self.block(Residual(x), mx.arange(len(x)), self.attend)


def _attend_within_document(window: int | None, qkv: Arrays) -> mx.array:
    """The rows are one whole document, so there is no cache."""
    queries, keys, values = map(swap_rows_and_time, qkv)
    return swap_rows_and_time(causal_attention(queries, [keys, values], window))


def _total(x: Residual) -> mx.array:
    return evaluated(x.stream + x.update)
