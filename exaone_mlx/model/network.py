"""The forward pass: decoder blocks, the trunk that stacks them, and the MTP layer that drafts.

A pass is a list of rows, each with its own position. The engine, the mlx-lm model and the
calibrator differ only in the `attend` that they bring.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..config import Config, LayerSpec
from .attention import AddNorm, Attend, Attention
from .cache import Arrays, CacheLayout
from .linear import Weights
from .moe import MLP, MoE


class Residual(NamedTuple):
    """A hidden state, as a sum that is left for the next norm to do."""

    stream: mx.array
    update: mx.array | None = None


class Block(nn.Module):
    reads_back = False  # whether its experts look at the routing on the host, which a compiled function cannot do

    def __init__(self, config: Config, spec: LayerSpec, weights: Weights, path: str) -> None:
        super().__init__()
        self.attention_norm = AddNorm(config, weights, f"{path}.input_layernorm")
        self.attention = Attention(config, spec, weights, f"{path}.self_attn")
        self.mlp_norm = AddNorm(config, weights, f"{path}.post_attention_layernorm")
        self.mlp: Callable[[mx.array], mx.array]
        if spec.sparse:
            self.mlp = MoE(config, weights, f"{path}.mlp", spec.clamp)
        else:
            self.mlp = MLP(config, weights, f"{path}.mlp", config.dense_width, spec.clamp)
        weights.materialize(self)

    def __call__(
        self,
        x: Residual,
        positions: mx.array,
        attend: Attend,
        wanted: mx.array | None = None,
        past: Sequence[mx.array] = (),  # keys and values that `attend` wants in front of the new ones
    ) -> Residual:
        """The output of every row, or only of the `wanted`."""
        stream, *qkv = self.before_attention(x.stream, x.update, positions, *past)
        attended = attend(qkv)
        return Residual(*self.after_attention(pick(stream, wanted), pick(attended, wanted)))

    # The two halves know nothing of sequences or caches, so each can be compiled.

    def before_attention(
        self, stream: mx.array, update: mx.array | None, positions: mx.array, *past: mx.array
    ) -> Arrays:
        stream, normed = self.attention_norm(stream, update)
        return [stream, *self.attention.project(normed, positions, *past)]

    def after_attention(self, stream: mx.array, attended: mx.array) -> Arrays:
        stream, normed = self.mlp_norm(stream, self.attention.output(attended))
        return [stream, self.mlp(normed)]


class MTP(nn.Module):
    """From the trunk's output at p and the token at p + 1, a hidden state that predicts token p + 2."""

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        width = config.hidden_size
        self.eps = config.norm_eps
        self.embedding_norm = weights.array("mtp.pre_fc_norm_embedding.weight", width)
        self.hidden_norm = weights.array("mtp.pre_fc_norm_hidden.weight", width)
        self.fc = weights.linear("mtp.fc", width, 2 * width)
        self.block = Block(config, config.mtp, weights, "mtp.layers.0")
        self.norm = AddNorm(config, weights, "mtp.norm")

    def __call__(self, embedded: mx.array, hidden: mx.array, positions: mx.array, attend: Attend) -> mx.array:
        x = self.block(Residual(self.combine(embedded, hidden)), positions, attend)
        _, normed = self.norm(x.stream, x.update)
        return normed

    def keys_and_values(self, embedded: mx.array, hidden: mx.array, positions: mx.array) -> Arrays:
        """All that later drafts need of these rows."""
        _, _, keys, values = self.block.before_attention(self.combine(embedded, hidden), None, positions)
        return [keys, values]

    def combine(self, embedded: mx.array, hidden: mx.array) -> mx.array:
        embedded = mx.fast.rms_norm(embedded, self.embedding_norm, self.eps)
        hidden = mx.fast.rms_norm(hidden, self.hidden_norm, self.eps)
        return self.fc(mx.concatenate([embedded, hidden], axis=-1))


class Model(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        self.config = config
        table = (config.vocab_size, config.hidden_size)
        self.embedding = weights.linear("model.embed_tokens", *table)
        self.blocks = [Block(config, spec, weights, f"model.layers.{i}") for i, spec in enumerate(config.layers)]
        self.norm = AddNorm(config, weights, "model.norm")
        self.dtype = self.norm.weight.dtype
        self.head = self.embedding if config.tied_head else weights.linear("lm_head", *table)
        self.mtp = MTP(config, weights) if "mtp.norm.weight" in weights else None
        weights.materialize(self)

    def __call__(
        self,
        tokens: mx.array,
        positions: mx.array,
        attend: Callable[[int, Arrays], mx.array],  # an `Attend` that is first told the layer
        wanted: mx.array | None = None,
        past_of: Callable[[int], Arrays] = lambda layer: [],
    ) -> mx.array:
        """The final hidden state of every row, or only of the `wanted`. The head turns it into logits."""
        x = Residual(self.embedding.rows(tokens))
        for layer, block in enumerate(self.blocks):
            # Later layers attend to every row, so only the last can leave some out.
            is_last = block is self.blocks[-1]
            x = block(x, positions, partial(attend, layer), wanted if is_last else None, past_of(layer))
        _, normed = self.norm(x.stream, x.update)
        return normed

    def cache_layout(self, kv_bits: int | None = None) -> CacheLayout:
        specs = self.config.layers
        if self.mtp:
            specs += (self.config.mtp,)
        return CacheLayout(self.config, specs, self.dtype.size, kv_bits)


def pick(rows: mx.array, wanted: mx.array | None) -> mx.array:
    return rows if wanted is None else rows[wanted]
