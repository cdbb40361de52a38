"""Runs text through the model one layer at a time, and quantizes each layer to suit its inputs.

Two sets of hidden states go through: all the text through the original weights, and the
held-out text through the quantized ones, for the report.
"""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from ..chat.template import Template
from ..chat.tokenizer import END_THINK
from ..checkpoint.layout import ALL
from ..checkpoint.writer import Shard
from ..config import Config, LayerSpec
from ..model.attention import AddNorm, causal_attention, swap_rows_and_time
from ..model.cache import Arrays
from ..model.linear import Linear
from ..model.moe import MLP, MoE
from ..model.network import MTP, Block, Residual
from . import corpus
from .matrix import HiddenStates, Moments, ProbeSample, Quantizer, Sublayer, probe_error, split_by_document
from .plan import Plan, Unit, block_units, mtp_units, table_units
from .report import Predictions, QualityReport, compare, describe_source
from .rounding import evaluated
from .routed import DeferredExperts, ExpertsCalibration
from .tensors import Source, convert_without_data, pieces, quantize, restored

PROBE_DOCUMENTS = 8  # about how many documents a sublayer's sensitivity is measured on


class Calibrator:
    """Each public method writes one shard. Between two shards, the journal saves the attributes and the plan."""

    def __init__(
        self, config: Config, source: Source, plan: Plan, template: Template, own_text: corpus.OwnText | None
    ) -> None:
        self.config = config
        self.source = source
        self.plan = plan
        self.template = template
        self.held_out = corpus.bundled(template, held_out=True)
        self.documents = corpus.calibration(template, own_text) + self.held_out
        self.end_of_thinking = template.tokenizer.control.get(END_THINK)
        self.hidden: dict[str, HiddenStates] = {}  # "trunk" is before the final norm; "mtp" is after its own
        self.report: QualityReport | None = None

    def embedding(self, shard: Shard) -> None:
        unit, _ = table_units(self.config)
        convert_without_data(self.source, shard, unit, self.plan.decide(unit))
        self.hidden["trunk"] = self._embed(shift=0)

    def layer(self, shard: Shard, index: int) -> None:
        path = f"model.layers.{index}"
        spec = self.config.layers[index]
        block = Block(self.config, spec, self.source, path)
        units = block_units(self.config, spec, path)
        quantizer = Quantizer(self.source, self.plan, shard)
        BlockCalibration(self.config, spec, block, units, quantizer).run(self.hidden["trunk"])

    def mtp(self, shard: Shard) -> None:
        mtp = MTP(self.config, self.source)
        fc_unit, *units = mtp_units(self.config)
        quantizer = Quantizer(self.source, self.plan, shard)
        hidden = self._combine(mtp, fc_unit, quantizer)
        BlockCalibration(self.config, self.config.mtp, mtp.block, units, quantizer).run(hidden)
        self.hidden["mtp"] = _normed(mtp.norm, hidden)

    def head(self, shard: Shard) -> None:
        _, unit = table_units(self.config)
        trunk = self._trunk_output()
        weights = evaluated(self.source.unit(unit))
        if self.config.tied_head:  # the head was written as the embedding
            head = self.source.nearest(unit.name, ALL, self.plan.decide(unit))
        else:
            inputs = Moments(trunk.calibration).inputs(unit)
            head = Quantizer(self.source, self.plan, shard).write(unit, weights, inputs).map(lambda array: array[0])

        mtp = self.hidden.get("mtp", HiddenStates([], []))
        original = Predictions(Linear([weights[0]]), trunk.held_out, mtp.held_out, self.end_of_thinking)
        converted = Predictions(head, trunk.quantized, mtp.quantized, self.end_of_thinking)
        report = compare(self.held_out, corpus.in_replies(self.template, self.held_out), original, converted)
        self.report = replace(report, compared_with=describe_source(self.source.formats))

    def _trunk_output(self) -> HiddenStates:
        return _normed(AddNorm(self.config, self.source, "model.norm"), self.hidden["trunk"])

    def _combine(self, mtp: MTP, fc_unit: Unit, quantizer: Quantizer) -> HiddenStates:
        """Write the MTP layer's projection, and return the input of its block."""
        embedded = self._embed(shift=1)
        hidden = self._trunk_output()
        mtp.fc = fc = quantizer.matrix(fc_unit)
        for i, x in enumerate(hidden.original):
            hidden.original[i] = evaluated(mtp.combine(embedded.original[i], x))
            if i < hidden.calibration_count:
                fc.observe()
        quantizer.round(fc)
        for i, x in enumerate(hidden.quantized):
            hidden.quantized[i] = evaluated(mtp.combine(embedded.quantized[i], x))
        return hidden

    def _embed(self, shift: int) -> HiddenStates:
        """For each position, the embedding of the token `shift` places later."""
        unit, _ = table_units(self.config)
        tokens = np.concatenate([np.roll(document, -shift) for document in self.documents])
        distinct, places = np.unique(tokens, return_inverse=True)
        table = self._read_rows(unit, distinct)
        format = self.plan.decide(unit)
        is_copied = self.source.is_stored_as(unit, format)
        rounded = restored(quantize(table, None if is_copied else format, self.source.dtype))

        documents = split_by_document(mx.array(places), self.documents)
        held_out = documents[-len(self.held_out) :]
        return HiddenStates(
            original=[evaluated(table[rows].astype(mx.float32)) for rows in documents],
            quantized=[evaluated(rounded[rows]) for rows in held_out],
        )

    def _read_rows(self, unit: Unit, tokens: np.ndarray) -> mx.array:
        """The table's rows for `tokens`, which are sorted. The whole table is never held."""
        found = []
        for piece in pieces(self.config.vocab_size, unit.columns):
            rows = tokens[(tokens >= piece.start) & (tokens < piece.stop)] - piece.start
            if rows.size:
                band = self.source.read(f"{unit.name}.weight", piece)
                found.append(evaluated(band[mx.array(rows)]))
        return mx.concatenate(found)


def _normed(norm: AddNorm, hidden: HiddenStates) -> HiddenStates:
    return hidden.map(lambda x: norm(x, None)[1])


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
        self.samples: dict[Sublayer, list[ProbeSample]] = {}
        for sublayer in self.sublayers:
            if any(quantizer.plan.has_choice(matrix.unit) for matrix in sublayer.matrices):
                self.samples[sublayer] = []

    def run(self, hidden: HiddenStates) -> None:
        """Write the block's matrices, and replace each document of `hidden` with the block's output."""
        # 1. All the text goes through the original weights.
        self._run_original(hidden)

        # 2. A sublayer is probed just before its formats are decided, so each decision knows only what came before.
        for sublayer in self.sublayers:
            if sublayer in self.samples:
                self._probe(sublayer, self.samples.pop(sublayer))
            for matrix in sublayer.matrices:
                self.quantizer.round(matrix)

        # 3. The held-out text goes through the rounded weights.
        for i, x in enumerate(hidden.quantized):
            hidden.quantized[i] = _total(self._forward(x))

        # 4. The routed experts, which were left out so far, go through the same three steps one by one.
        if self.spec.sparse:
            units, clamp = self.expert_units, self.spec.clamp
            ExpertsCalibration(self.config, self.quantizer, units, clamp, hidden, self.experts).run()

    def _run_original(self, hidden: HiddenStates) -> None:
        stride = max(1, hidden.calibration_count // PROBE_DOCUMENTS)
        for i, x in enumerate(hidden.original):
            output = self._forward(x)
            hidden.original[i] = _total(output)
            if i >= hidden.calibration_count:
                continue  # the held-out text must not affect rounding
            # A matrix's input is up to three times as wide as a hidden state, so only its moments are kept.
            for sublayer in self.sublayers:
                for matrix in sublayer.matrices:
                    matrix.observe()
            if i % stride == 0:
                self._keep_samples(x, output)

    def _keep_samples(self, x: mx.array, output: Residual) -> None:
        for sublayer, samples in self.samples.items():
            residual = x if sublayer is self.attention else output.stream
            samples.append(ProbeSample(sublayer.first.last_input, sublayer.second.last_output, residual))

    def _probe(self, sublayer: Sublayer, samples: list[ProbeSample]) -> None:
        tokens = sum(len(sample.input) for sample in samples)
        for matrix in sublayer.matrices:
            self.quantizer.plan.record_sensitivity(matrix.unit, probe_error(sublayer, matrix, samples) / tokens)

    def _forward(self, x: mx.array) -> Residual:
        return self.block(Residual(x), mx.arange(len(x)), self.attend)


def _attend_within_document(window: int | None, qkv: Arrays) -> mx.array:
    """The rows are one whole document, so there is no cache."""
    queries, keys, values = map(swap_rows_and_time, qkv)
    return swap_rows_and_time(causal_attention(queries, [keys, values], window))


def _total(x: Residual) -> mx.array:
    return evaluated(x.stream + x.update)
