"""Our modules behind mlx-lm's model interface, with its caches.

A conversion that mlx-lm's own exaone_moe would compute wrongly names this in its `model_file`.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.base import create_attention_mask, scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, RotatingKVCache

from .checkpoint.files import TYPE_NAMES, Entry
from .checkpoint.layout import Layout
from .checkpoint.loader import StoredWeights, build_model, start_reading, stored_dtype
from .config import Config, Json
from .errors import ExaoneError
from .model.cache import Arrays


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
        entries = {}
        for name, array in weights.items():
            if not name.startswith("mtp."):
                entries[name] = Entry("", TYPE_NAMES[str(array.dtype)], array.shape, 0)
        # Read now, a layer at a time. Left lazy, the GPU would wait for the disk until its watchdog fired.
        layout = Layout(entries, lambda name, rows: start_reading(weights, name), {})
        self.network = build_model(self.args.config, StoredWeights(layout, stored_dtype(layout)))
        return dict(tree_flatten(self.parameters()))

    @property
    def layers(self) -> list[Any]:
        return self.network.blocks

    def freeze(self, **options: Any) -> NoReturn:
        """mlx-lm's trainers begin with this. They would find no module of theirs to train, and not say so."""
        raise ExaoneError("mlx-lm can generate with this conversion, but cannot train it")

    def make_cache(self) -> list[Any]:
        return [RotatingKVCache(spec.window, keep=0) if spec.window else KVCache() for spec in self.args.config.layers]

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        config = self.args.config
        batch, length = inputs.shape
        caches = cache or [None] * len(config.layers)
        masks: dict[int | None, Any] = {}  # by window
        for spec, layer_cache in zip(config.layers, caches, strict=True):
            if spec.window not in masks:
                masks[spec.window] = create_attention_mask(inputs, layer_cache, window_size=spec.window)

        def attend(layer: int, qkv: Arrays) -> mx.array:
            queries, keys, values = (x.reshape(batch, length, -1, config.head_dim).swapaxes(1, 2) for x in qkv)
            layer_cache = caches[layer]
            if layer_cache is not None:
                keys, values = layer_cache.update_and_fetch(keys, values)
            mask = masks[config.layers[layer].window]
            attended = scaled_dot_product_attention(queries, keys, values, layer_cache, config.head_dim**-0.5, mask)
            return attended.swapaxes(1, 2).reshape(batch * length, -1)

        offsets = mx.array(caches[0].offset if cache else 0).reshape(-1, 1)
        positions = mx.broadcast_to(offsets + mx.arange(length), inputs.shape)
        hidden = self.network(inputs.flatten(), positions.flatten(), attend)
        return self.network.head(hidden).reshape(batch, length, -1)
