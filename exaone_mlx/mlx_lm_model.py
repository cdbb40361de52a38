"""Our modules behind mlx-lm's model interface, with its caches.

A conversion that mlx-lm's own exaone_moe would compute wrongly names this in its `model_file`.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.base import create_attention_mask, scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, RotatingKVCache

from .checkpoint.files import TYPE_NAMES, Entry
from .checkpoint.layout import Layout
from .checkpoint.loader import StoredWeights, build_model, stored_dtype
from .config import Config, Json


@dataclass
class ModelArgs:
    config: Config

    @classmethod
    def from_dict(cls, raw: Json) -> "ModelArgs":
        return cls(Config.parse(raw))


class Model(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args, self.model_type = args, "exaone_moe"

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Our modules are built from their weights, and this is where mlx-lm first shows them."""
        entries = {
            n: Entry("", TYPE_NAMES[str(a.dtype)], a.shape, 0) for n, a in weights.items() if not n.startswith("mtp.")
        }
        layout = Layout(entries, lambda name, rows: weights[name], {})
        self.network = build_model(self.args.config, StoredWeights(layout, stored_dtype(layout), lazy=True))
        return dict(tree_flatten(self.parameters()))

    @property
    def layers(self) -> list[Any]:
        return self.network.blocks

    def make_cache(self) -> list[Any]:
        return [RotatingKVCache(spec.window, keep=0) if spec.window else KVCache() for spec in self.args.config.layers]

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        network, config, (batch, length) = self.network, self.args.config, inputs.shape
        caches = cache or [None] * len(config.layers)
        first_of_kind = {spec.window: own for spec, own in reversed(list(zip(config.layers, caches, strict=True)))}
        masks = {
            window: create_attention_mask(inputs, own, window_size=window) for window, own in first_of_kind.items()
        }
        offsets = mx.array(caches[0].offset if cache else 0).reshape(-1, 1)
        positions = mx.broadcast_to(offsets + mx.arange(length), inputs.shape).flatten()
        x = network.embedding.rows(inputs.flatten())
        for block, spec, own in zip(network.blocks, config.layers, caches, strict=True):
            heads = (array.reshape(batch, length, -1, config.head_dim) for array in block.begin(x, positions))
            queries, keys, values = (array.swapaxes(1, 2) for array in heads)
            if own is not None:
                keys, values = own.update_and_fetch(keys, values)
            attended = scaled_dot_product_attention(
                queries, keys, values, own, config.head_dim**-0.5, masks[spec.window]
            )
            x = block.finish(x, attended.swapaxes(1, 2))
        return network.head(mx.fast.rms_norm(x, network.norm, config.norm_eps)).reshape(batch, length, -1)
