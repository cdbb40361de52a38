"""Runs passes over streamed experts, so that the device does not wait for the host while the experts are in memory."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from ..machine.plan import MAX_SAMPLED_ROWS
from ..model.network import Model, Residual
from ..model.runner import Runner, Span, attend, command_buffers_for, past_rows, positions_of
from .pool import Check, Pool

# A miss wastes the layer that was queued after it. Above this share of layers that miss, the host does not run ahead.
MOST_MISSING_LAYERS = 0.75


class StreamedRunner(Runner):
    def __init__(self, model: Model, pool: Pool) -> None:
        super().__init__(model)
        self._pool = pool

    def trunk(self, tokens: mx.array, spans: Sequence[Span], wanted: mx.array | None = None) -> mx.array:
        pool, rows = self._pool, len(tokens)
        pool.leave_room_for_pass(rows)
        # Drafts never take a pass beyond MAX_SAMPLED_ROWS, but a large batch has a row for each of its replies.
        pool.is_prefill = rows > max(MAX_SAMPLED_ROWS, len(spans))
        mostly_missed = sum(pool.missed) > MOST_MISSING_LAYERS * len(pool.missed)
        with command_buffers_for(spans):
            if pool.is_prefill or mostly_missed:
                return super().trunk(tokens, spans, wanted)
            return self._trunk_running_ahead(tokens, spans, wanted)

    def _trunk_running_ahead(self, tokens: mx.array, spans: Sequence[Span], wanted: mx.array | None) -> mx.array:
        """The model's forward pass, in which a layer's routing is checked only once the next layer has been queued."""
        model, positions = self._model, positions_of(spans)

        def queue(layer: int, x: Residual) -> tuple[Residual, Check]:
            kept_rows = wanted if layer == len(model.blocks) - 1 else None
            past = past_rows(spans, layer)
            with self._pool.deferring_checks() as checks:
                output = model.blocks[layer](x, positions, partial(attend, spans, layer), kept_rows, past)
            return output, checks[0] if checks else lambda: None  # a dense layer has nothing to check

        x, check = queue(0, Residual(model.embedding.rows(tokens)))
        for layer in range(1, len(model.blocks)):
            output, next_check = queue(layer, x)
            if (corrected := check()) is not None:
                # The layer had a wrong input. Running it again also overwrites the keys and values that it stored.
                output, next_check = queue(layer, Residual(x.stream, corrected))
            x, check = output, next_check
        corrected = check()
        _, normed = model.norm(x.stream, x.update if corrected is None else corrected)
        return normed
