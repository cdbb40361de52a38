"""Decoder blocks, the trunk that stacks them, and the MTP layer that drafts."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config import Config, LayerSpec
from .attention import Attention, Span, attend, remember
from .cache import Arrays, CacheLayout
from .linear import Weights
from .moe import MLP, MoE

# Compiling saves Python the work of rebuilding a graph, but each row count must be traced first.
# A longer pass keeps the device busy while Python builds it, so tracing it would never pay.
MAX_COMPILED_ROWS = 8
LAYERS_PER_SUBMISSION = 4


class Block(nn.Module):
    """A decoder layer, in two halves: before attention and after it. Neither half knows of sequences."""

    def __init__(self, config: Config, spec: LayerSpec, weights: Weights, path: str) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.attention_norm = weights.array(f"{path}.input_layernorm.weight", config.hidden_size)
        self.attention = Attention(config, spec, weights, f"{path}.self_attn")
        self.mlp_norm = weights.array(f"{path}.post_attention_layernorm.weight", config.hidden_size)
        self.mlp: Callable[[mx.array], mx.array] = (
            MoE(config, weights, f"{path}.mlp", spec.clamp)
            if spec.sparse
            else MLP(config, weights, f"{path}.mlp", config.dense_width, spec.clamp)
        )
        weights.settle(self)

    def begin(self, x: mx.array, positions: mx.array) -> Arrays:
        return self.attention.project(mx.fast.rms_norm(x, self.attention_norm, self.eps), positions)

    def finish(self, x: mx.array, attended: mx.array) -> mx.array:
        x = x + self.attention.out(attended.reshape(x.shape[0], -1))
        return x + self.mlp(mx.fast.rms_norm(x, self.mlp_norm, self.eps))


class MTP(nn.Module):
    """From the trunk's output at p and the token at p + 1, a hidden state that predicts token p + 2."""

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        width = config.hidden_size
        self.embedding_norm = weights.array("mtp.pre_fc_norm_embedding.weight", width)
        self.hidden_norm = weights.array("mtp.pre_fc_norm_hidden.weight", width)
        self.fc = weights.linear("mtp.fc", width, 2 * width)
        self.block = Block(config, config.mtp, weights, "mtp.layers.0")
        self.norm = weights.array("mtp.norm.weight", width)

    def begin(self, embedded: mx.array, hidden: mx.array, positions: mx.array) -> Arrays:
        eps = self.block.eps
        pair = [mx.fast.rms_norm(embedded, self.embedding_norm, eps), mx.fast.rms_norm(hidden, self.hidden_norm, eps)]
        x = self.fc(mx.concatenate(pair, axis=-1))
        return [x, *self.block.begin(x, positions)]

    def finish(self, x: mx.array, attended: mx.array) -> mx.array:
        return mx.fast.rms_norm(self.block.finish(x, attended), self.norm, self.block.eps)


def compiled_when_short(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = mx.compile(function)
    return lambda x, *rest: (compiled if x.shape[0] <= MAX_COMPILED_ROWS else function)(x, *rest)


def pick(rows: mx.array, wanted: mx.array | None) -> mx.array:
    return rows if wanted is None else rows[wanted]


def positions_of(spans: Sequence[Span]) -> mx.array:
    return mx.array(np.concatenate([np.arange(s.position, s.position + s.rows, dtype=np.int32) for s in spans]))


class Model(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        self.config = config
        table = (config.vocab_size, config.hidden_size)
        self.embedding = weights.linear("model.embed_tokens", *table)
        self.blocks = [Block(config, spec, weights, f"model.layers.{i}") for i, spec in enumerate(config.layers)]
        self.norm = weights.array("model.norm.weight", config.hidden_size)
        self.head = self.embedding if config.tied_head else weights.linear("lm_head", *table)
        self.mtp = MTP(config, weights) if "mtp.norm.weight" in weights else None
        weights.settle(self)

    def cache_layout(self, kv_bits: int | None = None) -> CacheLayout:
        specs = self.config.layers + ((self.config.mtp,) if self.mtp else ())
        return CacheLayout(self.config, specs, self.norm.itemsize, kv_bits)


class Runner:
    """Runs a model over spans. All that lies between two attention calls is one compiled function."""

    def __init__(self, model: Model) -> None:
        self.model = model
        blocks, embedding, mtp = model.blocks, model.embedding, model.mtp

        def enter(tokens: mx.array, positions: mx.array) -> Arrays:
            x = embedding.rows(tokens)
            return [x, *blocks[0].begin(x, positions)]

        def bridge(before: Block, after: Block) -> Callable[..., Arrays]:
            def cross(x: mx.array, attended: mx.array, positions: mx.array) -> Arrays:
                x = before.finish(x, attended)
                return [x, *after.begin(x, positions)]

            return compiled_when_short(cross)

        def leave(x: mx.array, attended: mx.array) -> mx.array:
            return mx.fast.rms_norm(blocks[-1].finish(x, attended), model.norm, model.config.norm_eps)

        self._enter, self._leave = compiled_when_short(enter), compiled_when_short(leave)
        self._bridges = [bridge(before, after) for before, after in zip(blocks, blocks[1:], strict=False)]
        if mtp:
            self._mtp_begin = compiled_when_short(lambda tokens, *rest: mtp.begin(embedding.rows(tokens), *rest))
            self._mtp_finish = compiled_when_short(lambda x, attended: mtp.finish(x, attended))

    def trunk(self, tokens: mx.array, spans: Sequence[Span], wanted: mx.array | None = None) -> mx.array:
        """The final hidden states of all rows, or the `wanted`. The device starts while later layers are built."""
        positions = positions_of(spans)
        x, *qkv = self._enter(tokens, positions)
        for layer, bridge in enumerate(self._bridges):
            x, *qkv = bridge(x, attend(qkv, spans, layer), positions)
            if layer % LAYERS_PER_SUBMISSION == 1:
                mx.async_eval(x)
        return self._leave(*(pick(rows, wanted) for rows in (x, attend(qkv, spans, len(self._bridges)))))

    def mtp(self, next_tokens: mx.array, hidden: mx.array, spans: Sequence[Span]) -> mx.array:
        x, *qkv = self._mtp_begin(next_tokens, hidden, positions_of(spans))
        return self._mtp_finish(x, attend(qkv, spans, -1))

    def fill_mtp_cache(self, next_tokens: mx.array, hidden: mx.array, spans: Sequence[Span]) -> None:
        remember(self._mtp_begin(next_tokens, hidden, positions_of(spans))[1:], spans, -1)
