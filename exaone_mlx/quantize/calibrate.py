"""Runs text through the model one layer at a time, quantizing each layer with what it sees.

Two streams of hidden states go through: all the text through the original weights, and the
held-out text through the quantized ones, for the report.
"""

import mlx.core as mx
import numpy as np

from ..checkpoint.writer import Shard
from ..config import Config
from ..model.linear import Linear
from ..model.network import MTP, Block
from ..model.norms import AddNorm
from .block import BlockCalibration
from .corpus import Documents
from .matrix import Moments, Quantizer
from .plan import Plan, Unit, block_units, mtp_units, table_units
from .report import Report, compare
from .streams import Streams, evaluated, split_by_document
from .tensors import Source, convert_without_data, pieces, quantize, restored


class Calibrator:
    """Each public method writes one shard. Between them, all that it has learnt is in `streams` and the plan."""

    def __init__(self, config: Config, source: Source, plan: Plan, calibration: Documents, held_out: Documents) -> None:
        self.config = config
        self.source = source
        self.plan = plan
        self.documents = calibration + held_out
        self.held_out = held_out
        self.streams: dict[str, Streams] = {}  # "trunk" is before the final norm; "mtp" is after its own

    def embedding(self, shard: Shard) -> None:
        unit, _ = table_units(self.config)
        convert_without_data(self.source, shard, unit, self.plan.decide(unit))
        self.streams["trunk"] = self._embed(shift=0)

    def layer(self, shard: Shard, index: int) -> None:
        path = f"model.layers.{index}"
        spec = self.config.layers[index]
        block = Block(self.config, spec, self.source, path)
        units = block_units(self.config, spec, path)
        quantizer = self._quantizer(shard)
        BlockCalibration(self.config, spec, block, units, quantizer).run(self.streams["trunk"])

    def mtp(self, shard: Shard) -> None:
        mtp = MTP(self.config, self.source)
        fc_unit, *units = mtp_units(self.config)
        quantizer = self._quantizer(shard)
        streams = self._combine(mtp, fc_unit, quantizer)
        BlockCalibration(self.config, self.config.mtp, mtp.block, units, quantizer).run(streams)
        self.streams["mtp"] = _normed(mtp.norm, streams)

    def head(self, shard: Shard, end_of_thinking: int | None) -> Report:
        _, unit = table_units(self.config)
        hidden = self._trunk_output()
        original = evaluated(self.source.unit(unit))
        if self.config.tied_head:  # it was written as the embedding
            rounded = quantize(original, self.plan.decide(unit), self.source.dtype)
        else:
            inputs = Moments(hidden.calibration).inputs(unit)
            rounded = self._quantizer(shard).write(unit, original, inputs)

        heads = (Linear([original[0]]), rounded.map(lambda array: array[0]))
        outputs = [hidden]
        if "mtp" in self.streams:
            outputs.append(self.streams["mtp"])
        pairs = [(streams.held_out, streams.quantized) for streams in outputs]
        return compare(self.held_out, heads, pairs, end_of_thinking)

    def _quantizer(self, shard: Shard) -> Quantizer:
        return Quantizer(self.source, self.plan, shard)

    def _trunk_output(self) -> Streams:
        return _normed(AddNorm(self.config, self.source, "model.norm"), self.streams["trunk"])

    def _combine(self, mtp: MTP, fc_unit: Unit, quantizer: Quantizer) -> Streams:
        """Write the MTP layer's projection, and return the input of its block."""
        embedded = self._embed(shift=1)
        streams = self._trunk_output()
        mtp.fc = fc = quantizer.matrix(fc_unit)
        for i, hidden in enumerate(streams.original):
            streams.original[i] = evaluated(mtp.combine(embedded.original[i], hidden))
            if i < streams.calibration_count:
                fc.observe()
        quantizer.round(fc)
        for i, hidden in enumerate(streams.quantized):
            streams.quantized[i] = evaluated(mtp.combine(embedded.quantized[i], hidden))
        return streams

    def _embed(self, shift: int) -> Streams:
        """For each position, the embedding of the token `shift` places later."""
        unit, _ = table_units(self.config)
        tokens = np.concatenate([np.roll(document, -shift) for document in self.documents])
        distinct, places = np.unique(tokens, return_inverse=True)
        table = self._read_rows(unit, distinct)
        rounded = restored(quantize(table, self.plan.decide(unit), self.source.dtype))

        documents = split_by_document(mx.array(places), self.documents)
        held_out = documents[-len(self.held_out) :]
        return Streams(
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


def _normed(norm: AddNorm, streams: Streams) -> Streams:
    def normalize(x: mx.array) -> mx.array:
        _, normed = norm(x, None)
        return normed

    return streams.map(normalize)
