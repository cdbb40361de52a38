"""Runs text through the model one layer at a time, quantizing each layer with what it sees.

Two streams of hidden states go through: all the text through the original weights, and the
held-out text through the quantized ones, for the report.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..checkpoint.writer import Shard
from ..config import Config, LayerSpec
from ..model.attention import Attention, causal_attention, swap_rows_and_time
from ..model.linear import Linear
from ..model.mlp import swiglu
from ..model.moe import Router
from .corpus import Documents
from .grid import Inputs
from .plan import PROBE, Plan, Unit, attention_units, fitted, mlp_units, mtp_units, table_units
from .report import Report, compare
from .tensors import Source, convert_without_data, pieces, quantize, restored, write_unit

Inner = Callable[[mx.array, mx.array], mx.array]  # (first matrix, input) to the second matrix's input
PROBE_DOCUMENTS = 8
PROBE_EXPERTS = 6
BORROWED_TOKENS = 256  # every expert is also shown this many of its layer's tokens, so a rare one has statistics


@dataclass
class Streams:
    """One array of hidden states for each document."""

    original: list[mx.array]  # the calibration text, then the held-out text
    quantized: list[mx.array]  # the held-out text

    @property
    def calibration(self) -> list[mx.array]:
        return self.original[: -len(self.quantized)]

    def map(
        self, change: Callable[..., mx.array], *others: "Streams", quantized: Callable[..., mx.array] | None = None
    ) -> "Streams":
        """`change` each document, along with that of the `others`. The quantized stream may have its own change."""
        return Streams(
            [_evaluated(change(*arrays)) for arrays in zip(self.original, *(o.original for o in others), strict=True)],
            [
                _evaluated((quantized or change)(*a))
                for a in zip(self.quantized, *(o.quantized for o in others), strict=True)
            ],
        )


def _evaluated(array: mx.array) -> mx.array:
    mx.eval(array)
    return array


class Moments:
    """The mean of x x^T over the rows of the documents added."""

    def __init__(self, documents: Iterable[mx.array] = ()) -> None:
        self.mean, self.count = mx.zeros(()), 0
        for x in documents:
            self.add(x)

    def add(self, x: mx.array) -> None:
        earlier, self.count = self.count, self.count + len(x)
        self.mean = (earlier * self.mean + x.T @ x) / self.count
        mx.eval(self.mean)

    def inputs(self) -> Inputs:
        return Inputs.from_moments(self.mean[None], [self.count])


def _energy(x: mx.array) -> mx.array:
    return mx.maximum(mx.square(x).sum(axis=-1), 1e-30)


class Calibrator:
    def __init__(self, config: Config, source: Source, plan: Plan, calibration: Documents, held_out: Documents) -> None:
        self.config, self.source, self.plan = config, source, plan
        self.documents, self.held_out = calibration + held_out, held_out
        self.streams: dict[str, Streams] = {}

    def embedding(self, shard: Shard) -> None:
        unit = table_units(self.config)[0]
        convert_without_data(self.source, shard, unit, self.plan.decide(unit))
        self.streams["trunk"] = self._embed(shift=0)

    def layer(self, shard: Shard, index: int) -> None:
        path, spec = f"model.layers.{index}", self.config.layers[index]
        pairs = [attention_units(self.config, path), *mlp_units(self.config, spec, path)]
        self.streams["trunk"] = self._block(shard, self.streams.pop("trunk"), spec, path, pairs)

    def mtp(self, shard: Shard) -> None:
        fc, qkv, out, gate_up, down = mtp_units(self.config)
        pairs = [(qkv, out), (gate_up, down)]
        # A stream can reach 1.7 GB, so none gets a name that would keep it while the block runs.
        x = self._block(shard, self._project(shard, fc, self._mtp_inputs()), self.config.mtp, "mtp.layers.0", pairs)
        self.streams["mtp"] = self._norm(x, "mtp.norm")

    def head(self, shard: Shard, end_of_thinking: int | None) -> Report:
        unit, hidden = table_units(self.config)[1], self._norm(self.streams["trunk"], "model.norm")
        original = self.source.unit(unit)
        if self.config.tied_head:
            rounded = quantize(original, self.plan.decide(unit), self.source.dtype)
        else:
            rounded = self._store(shard, unit, original, Moments(hidden.calibration).inputs())
        pairs = [
            (stream.original[-len(self.held_out) :], stream.quantized)
            for stream in (hidden, self.streams.get("mtp"))
            if stream
        ]
        heads = (Linear([original[0]]), rounded.map(lambda array: array[0]))
        return compare(self.held_out, heads, pairs, end_of_thinking)

    def _mtp_inputs(self) -> Streams:
        embedded = self._norm(self._embed(shift=1), "mtp.pre_fc_norm_embedding")
        hidden = self._norm(self._norm(self.streams["trunk"], "model.norm"), "mtp.pre_fc_norm_hidden")
        return embedded.map(lambda *pair: mx.concatenate(list(pair), axis=-1), hidden)

    def _embed(self, shift: int) -> Streams:
        unit = table_units(self.config)[0]
        tokens = np.concatenate([np.roll(document, -shift) for document in self.documents])
        wanted, places = np.unique(tokens, return_inverse=True)
        found = []
        for piece in pieces(self.config.vocab_size, unit.columns):
            rows = wanted[(wanted >= piece.start) & (wanted < piece.stop)] - piece.start
            if rows.size:
                found.append(_evaluated(self.source.read(f"{unit.name}.weight", piece)[mx.array(rows)]))
        table = mx.concatenate(found)
        rounded = restored(quantize(table, self.plan.decide(unit), self.source.dtype))
        indices = _like(mx.array(places), self.documents)
        return Streams(
            [table[p].astype(mx.float32) for p in indices], [rounded[p] for p in indices[-len(self.held_out) :]]
        )

    def _norm(self, streams: Streams, path: str) -> Streams:
        weight = self.source.array(f"{path}.weight")
        return streams.map(lambda x: mx.fast.rms_norm(x, weight, self.config.norm_eps))

    def _block(self, shard: Shard, x: Streams, spec: LayerSpec, path: str, pairs: list[tuple[Unit, Unit]]) -> Streams:
        attention = Attention(self.config, spec, self.source, f"{path}.self_attn")

        def attend(qkv: mx.array, inputs: mx.array) -> mx.array:
            attention.qkv = Linear([qkv])
            queries, *seen = map(swap_rows_and_time, attention.project(inputs, mx.arange(len(inputs))))
            return swap_rows_and_time(causal_attention(queries, seen, spec.window)).reshape(len(inputs), -1)

        def activate(gate_up: mx.array, inputs: mx.array) -> mx.array:
            return swiglu(inputs @ gate_up.T, spec.clamp)

        x = x.map(mx.add, self._pair(shard, pairs[0], attend, self._norm(x, f"{path}.input_layernorm"), x))
        inputs = self._norm(x, f"{path}.post_attention_layernorm")
        for pair in pairs[1:]:
            if pair[0].stack:
                router = Router(self.config, self.source, f"{path}.mlp.gate")
                x = x.map(mx.add, self._experts(shard, pair, activate, router, inputs, x))
            else:
                x = x.map(mx.add, self._pair(shard, pair, activate, inputs, x))
        return x

    def _round(self, shard: Shard, unit: Unit, weights: mx.array, seen: Moments) -> mx.array:
        return _evaluated(restored(self._store(shard, unit, weights, seen.inputs())))[0]

    def _store(self, shard: Shard, unit: Unit, weights: mx.array, inputs: Inputs) -> Linear:
        packed = quantize(weights, self.plan.decide(unit), self.source.dtype, inputs)
        write_unit(shard, unit, packed)
        return packed

    def _project(self, shard: Shard, unit: Unit, inputs: Streams) -> Streams:
        weights = self.source.unit(unit).astype(mx.float32)
        exact, rounded = weights[0], self._round(shard, unit, weights, Moments(inputs.calibration))
        return inputs.map(lambda x: x @ exact.T, quantized=lambda x: x @ rounded.T)

    def _pair(
        self, shard: Shard, units: tuple[Unit, Unit], inner: Inner, inputs: Streams, residual: Streams
    ) -> Streams:
        """The output of attention or of a dense network: two matrices with `inner` between them."""
        first, second = (self.source.unit(unit).astype(mx.float32) for unit in units)
        if any(map(self.plan.is_open, units)):
            chosen = slice(None, None, max(1, len(inputs.calibration) // PROBE_DOCUMENTS))
            samples = list(zip(inputs.calibration[chosen], residual.calibration[chosen], strict=True))
            errors = _probe(units, inner, first[0], second[0], samples)
            self._record(units, errors / sum(len(x) for x, _ in samples))
        # What lies between the matrices is up to three times as wide as a stream, so it is never held whole.
        outputs, seen = [], Moments()
        for i, x in enumerate(inputs.original):
            between = inner(first[0], x)
            outputs.append(_evaluated(between @ second[0].T))
            if i < len(inputs.calibration):
                seen.add(between)
        first = self._round(shard, units[0], first, Moments(inputs.calibration))
        second = self._round(shard, units[1], second, seen)
        return Streams(outputs, [_evaluated(inner(first, x) @ second.T) for x in inputs.quantized])

    def _record(self, units: tuple[Unit, Unit], errors: np.ndarray) -> None:
        self.plan.measured |= {unit.name: float(f"{error:.4g}") for unit, error in zip(units, errors, strict=True)}

    def _experts(
        self, shard: Shard, units: tuple[Unit, Unit], inner: Inner, router: Router, inputs: Streams, residual: Streams
    ) -> Streams:
        """The routed experts' output. Only a few experts are in memory at a time."""
        original, quantized = (Routed(router, mx.concatenate(stream)) for stream in (inputs.original, inputs.quantized))
        layer = Moments(inputs.calibration)
        count = layer.count
        borrowed = original.x[: count : max(1, count // BORROWED_TOKENS)]
        experts = self.config.experts
        if any(map(self.plan.is_open, units)):
            hidden, errors, weight = mx.concatenate(residual.calibration), np.zeros(2), 1e-30
            for e in np.argsort([len(original.of(e, count)[0]) for e in range(experts)])[
                :: -max(1, experts // PROBE_EXPERTS)
            ]:
                rows, scores = original.of(e, count)
                if rows.size:
                    first, second = (self.source.unit(unit, slice(e, e + 1))[0].astype(mx.float32) for unit in units)
                    errors += _probe(units, inner, first, second, [(original.x[rows], hidden[rows] / scores)])
                    weight += float(mx.square(scores).sum())
            self._record(units, errors / weight * np.square(original.scores[:count]).sum() / count)

        for piece in pieces(
            experts, self.config.hidden_size * max(self.config.hidden_size, 2 * self.config.expert_width)
        ):
            firsts, seconds = (self.source.unit(unit, piece).astype(mx.float32) for unit in units)
            moments: tuple[list[mx.array], list[mx.array]] = ([], [])
            counts = []
            for e, first, second in zip(range(experts)[piece], firsts, seconds, strict=True):
                rows, scores = original.of(e)
                x = original.x[rows]
                between = inner(first, x) if rows.size else mx.zeros((0, second.shape[1]))
                original.add(rows, scores * (between @ second.T))
                own = len(original.of(e, count)[0])
                stand_in = inner(first, borrowed)
                for kept, seen, prior in zip(
                    moments, (x, between), (layer.mean, stand_in.T @ stand_in / len(borrowed)), strict=True
                ):
                    weighted = seen[:own] * scores[:own]
                    mine = weighted.T @ weighted / mx.maximum(mx.square(scores[:own]).sum(), 1e-30)
                    kept.append(_evaluated((own * mine + BORROWED_TOKENS * prior) / (own + BORROWED_TOKENS)))
                counts.append(own + BORROWED_TOKENS)
            firsts, seconds = (
                _evaluated(restored(self._store(shard, unit, weights, Inputs.from_moments(mx.stack(kept), counts))))
                for unit, weights, kept in zip(units, (firsts, seconds), moments, strict=True)
            )
            for e, first, second in zip(range(experts)[piece], firsts, seconds, strict=True):
                rows, scores = quantized.of(e)
                if rows.size:
                    quantized.add(rows, scores * (inner(first, quantized.x[rows]) @ second.T))
        return Streams(_like(original.output, inputs.original), _like(quantized.output, inputs.quantized))


class Routed:
    """Rows, the experts that each goes to, and the sum of those experts' outputs so far."""

    def __init__(self, router: Router, x: mx.array) -> None:
        self.x, self.output = x, mx.zeros_like(x)
        self.chosen, self.scores = map(np.array, router(x))

    def of(self, expert: int, limit: int | None = None) -> tuple[mx.array, mx.array]:
        rows, slots = np.nonzero(self.chosen[:limit] == expert)
        return mx.array(rows), mx.array(self.scores[rows, slots, None])

    def add(self, rows: mx.array, values: mx.array) -> None:
        if rows.size:
            self.output = self.output.at[rows].add(values)
            mx.eval(self.output)


def _like(rows: mx.array, documents: list[mx.array] | Documents) -> list[mx.array]:
    return list(mx.split(rows, np.cumsum([len(document) for document in documents[:-1]]).tolist()))


def _probe(
    units: tuple[Unit, Unit], inner: Inner, first: mx.array, second: mx.array, samples: list[tuple[mx.array, mx.array]]
) -> np.ndarray:
    """For each matrix, the squared error that rounding it adds to each token's hidden state, relative and summed."""
    noisy = [
        restored(quantize(w, fitted(unit, PROBE), mx.float32)) for unit, w in zip(units, (first, second), strict=True)
    ]
    errors = np.zeros(2)
    for x, hidden in samples:
        between = inner(first, x)
        scale = _energy(hidden) + _energy(between @ second.T)
        changes = ((inner(noisy[0], x) - between) @ second.T, between @ (noisy[1] - second).T)
        errors += [float((_energy(change) / scale).sum()) for change in changes]
    return errors
