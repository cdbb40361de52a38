"""The two kinds of RMSNorm, each with the small operations around it, so that one kernel can replace them."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config import Config, LayerSpec
from .cache import Arrays
from .linear import Weights


class AddNorm(nn.Module):
    """Adds the last sublayer's output to the residual stream, and normalises the sum for the next."""

    def __init__(self, config: Config, weights: Weights, path: str) -> None:
        super().__init__()
        self.weight = weights.array(f"{path}.weight", config.hidden_size)
        self.eps = config.norm_eps

    def __call__(self, stream: mx.array, update: mx.array | None) -> Arrays:
        """The new stream, and its norm."""
        if update is not None:
            stream = stream + update
        return [stream, mx.fast.rms_norm(stream, self.weight, self.eps)]


class QKNorm(nn.Module):
    """Splits a projection into heads, normalises queries and keys, and rotates them if the layer has RoPE."""

    def __init__(self, config: Config, spec: LayerSpec, weights: Weights, path: str) -> None:
        super().__init__()
        self.config, self.rope = config, spec.rope
        query_gain = weights.array(f"{path}.q_norm.weight", config.head_dim)
        key_gain = weights.array(f"{path}.k_norm.weight", config.head_dim)
        # One row for each query and key head, so that both are normalised and rotated together.
        self.gains = mx.concatenate(
            [mx.tile(query_gain, (config.heads, 1, 1)), mx.tile(key_gain, (config.kv_heads, 1, 1))]
        )
        # Positions a radian, given to RoPE so that every implementation turns by exactly the same angles.
        # The underscore keeps them out of the parameters, which mlx-lm may cast to 16 bits.
        exponents = np.arange(0, config.head_dim, 2) / config.head_dim
        self._periods = mx.array((config.rope_theta**exponents).astype(np.float32))

    @property
    def periods(self) -> mx.array:
        return self._periods

    def __call__(self, projected: mx.array, positions: mx.array) -> Arrays:
        """Queries, keys and values, each [rows, heads, 1, width]: every row has its own position."""
        config = self.config
        heads = projected.reshape(projected.shape[0], -1, 1, config.head_dim)
        qk, values = mx.split(heads, [config.heads + config.kv_heads], axis=1)
        qk = mx.fast.rms_norm(qk, None, config.norm_eps) * self.gains
        if self.rope:
            qk = mx.fast.rope(
                qk, config.head_dim, traditional=False, base=None, scale=1, offset=positions, freqs=self.periods
            )
        queries, keys = mx.split(qk, [config.heads], axis=1)
        return [queries, keys, values]
