"""The SwiGLU feed-forward network."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn

from ..config import Config
from .linear import Weights, fuse


@partial(mx.compile, shapeless=True)
def _gated(gate: mx.array, up: mx.array, clamp: float) -> mx.array:
    if clamp:
        gate = mx.minimum(gate, clamp)
        up = mx.clip(up, -clamp, clamp)
    return gate * mx.sigmoid(gate) * up


def swiglu(gate_up: mx.array, clamp: float) -> mx.array:
    gate, up = mx.split(gate_up, 2, axis=-1)
    return _gated(gate, up, clamp)


class MLP(nn.Module):
    def __init__(self, config: Config, weights: Weights, path: str, width: int, clamp: float) -> None:
        super().__init__()
        self.gate_up = fuse(
            weights.linear(f"{path}.gate_proj", width, config.hidden_size),
            weights.linear(f"{path}.up_proj", width, config.hidden_size),
        )
        self.down = weights.linear(f"{path}.down_proj", config.hidden_size, width)
        self.clamp = clamp

    def __call__(self, x: mx.array) -> mx.array:
        return self.down(swiglu(self.gate_up(x), self.clamp))
