"""Models that need no checkpoint: the real shape, and random weights in any format."""

import math
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config import Json
from .linear import Format, Linear

REAL_WIDTH = {
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "moe_intermediate_size": 2048,
    "intermediate_size": 18432,
    "vocab_size": 153600,
}


def raw_config(changes: Json, layers: int = 48) -> Json:
    """K-EXAONE-236B's config.json, with any `changes`."""
    layout = {
        "model_type": "exaone_moe",
        "num_hidden_layers": layers,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_shared_experts": 1,
        "is_moe_layer": [i > 0 for i in range(layers)],
        "layer_types": ["full_attention" if i % 4 == 3 else "sliding_attention" for i in range(layers)],
        "sliding_window": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
        "eos_token_id": 53,
    }
    return REAL_WIDTH | layout | changes


def default_format(path: str) -> Format:
    """The formats of a default conversion, before calibration moves bits about."""
    if path.startswith("mtp."):
        return Format(4, 64)
    return Format(5, 64) if ".switch_mlp." in path else Format(6, 64)


class RandomWeights:
    """`Weights` whose matrices keep their input's magnitude. `branch_gain` scales those that add to the residual."""

    def __init__(
        self,
        dtype: mx.Dtype,
        format_of: Callable[[str], Format] = default_format,
        branch_gain: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.dtype, self.format_of, self.branch_gain = dtype, format_of, branch_gain
        self._rng = np.random.default_rng(seed)

    def __contains__(self, name: str) -> bool:
        return True

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        if "norm" in name:
            values = self._uniform(0.8, 1.2, shape)
        elif name.endswith("bias"):
            values = self._uniform(-0.02, 0.02, shape)
        else:
            values = self._uniform(-1, 1, shape) * math.sqrt(3 / shape[-1])
        return mx.array(values).astype(dtype or self.dtype)

    def linear(self, path: str, *shape: int) -> Linear:
        """The quantized codes are themselves random, which is much faster than quantizing a random matrix."""
        format = self.format_of(path)
        *leading, columns = shape
        words = self._rng.integers(2**32, size=(*leading, columns * format.bits // 32), dtype=np.uint32)
        gain = self.branch_gain if path.endswith(("o_proj", "down_proj")) else 1.0
        bounds = self._uniform(0.5, 1.5, (*leading, columns // format.group_size)) * (gain * math.sqrt(3 / columns))
        scales = mx.array(2 * bounds / (2**format.bits - 1)).astype(self.dtype)
        biases = mx.array(-bounds).astype(self.dtype)
        return Linear([mx.array(words), scales, biases], format)

    def materialize(self, module: nn.Module) -> None:
        mx.eval(module.parameters())

    def _uniform(self, low: float, high: float, shape: tuple[int, ...]) -> np.ndarray:
        return low + (high - low) * self._rng.random(shape, np.float32)
