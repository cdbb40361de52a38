"""SwiGLU feed-forward layers: dense, and routed experts beside a shared one."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config import Config
from .linear import Weights, fuse

# From this many (token, expert) pairs per expert, enough tokens share experts for sorting to pay:
# a repeated expert is still in the cache, and from four pairs Metal reads it once for all its tokens.
SORTED_PAIRS_PER_EXPERT = 0.25


@partial(mx.compile, shapeless=True)
def swiglu(gate: mx.array, up: mx.array, clamp: float) -> mx.array:
    if clamp:
        gate, up = mx.minimum(gate, clamp), mx.clip(up, -clamp, clamp)
    return gate * mx.sigmoid(gate) * up


class MLP(nn.Module):
    """One SwiGLU network, or a stack of them if `stack` gives their number."""

    def __init__(self, config: Config, weights: Weights, path: str, width: int, clamp: float, *stack: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.gate_up = fuse(*(weights.linear(f"{path}.{n}_proj", *stack, width, hidden) for n in ("gate", "up")))
        self.down = weights.linear(f"{path}.down_proj", *stack, hidden, width)
        self.clamp = clamp

    def activate(self, x: mx.array, **experts: mx.array | bool) -> mx.array:
        return swiglu(*mx.split(self.gate_up(x, **experts), 2, axis=-1), self.clamp)

    def __call__(self, x: mx.array, **experts: mx.array | bool) -> mx.array:
        return self.down(self.activate(x, **experts), **experts)


class Router(nn.Module):
    """Always float32: in bfloat16 about 3% of tokens would get other experts in each layer."""

    def __init__(self, config: Config, weights: Weights, path: str) -> None:
        super().__init__()
        self.config = config
        self.weight = weights.array(f"{path}.weight", config.experts, config.hidden_size, dtype=mx.float32).T
        self.bias = weights.array(f"{path}.e_score_correction_bias", config.experts, dtype=mx.float32)

    def __call__(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """The experts of each row and their weights, both [rows, experts per token]."""
        config = self.config
        logits = x.astype(mx.float32) @ self.weight
        ranking = mx.sigmoid(logits) + self.bias
        if config.groups_per_token < config.expert_groups:
            groups = ranking.reshape(x.shape[0], config.expert_groups, -1)
            merit = mx.topk(groups, 2, axis=-1).sum(axis=-1, keepdims=True)
            losers = mx.argsort(merit, axis=1)[:, : -config.groups_per_token]
            ranking = mx.put_along_axis(groups, losers, mx.array(-mx.inf), axis=1).flatten(1)
        chosen = mx.argpartition(ranking, -config.experts_per_token, axis=-1)[:, -config.experts_per_token :]
        scores = mx.sigmoid(mx.take_along_axis(logits, chosen, axis=-1))
        if config.normalize_routing:
            scores = scores / (scores.sum(axis=-1, keepdims=True) + 1e-20)
        return chosen, scores * config.routing_scale


class MoE(nn.Module):
    def __init__(self, config: Config, weights: Weights, path: str, clamp: float) -> None:
        super().__init__()
        width = config.expert_width
        self.router = Router(config, weights, f"{path}.gate")
        self.experts = MLP(config, weights, f"{path}.switch_mlp", width, clamp, config.experts)
        shared_width = width * config.shared_experts
        self.shared = MLP(config, weights, f"{path}.shared_experts", shared_width, clamp) if shared_width else None

    def __call__(self, x: mx.array) -> mx.array:
        chosen, scores = self.router(x)
        rows, per_token = chosen.shape
        # Not `x[:, None]`: its new axis has a stride of 1, which kernels take for a transposed matrix.
        vectors = x.reshape(rows, 1, -1)
        if rows > 1 and chosen.size >= SORTED_PAIRS_PER_EXPERT * self.router.config.experts:
            order = mx.argsort(chosen.flatten())
            outputs = self.experts(
                vectors[order // per_token], rhs_indices=chosen.flatten()[order], sorted_indices=True
            )
            outputs = outputs[mx.argsort(order)]
        else:
            # Indices made on the host become constants of a compiled graph, and cost no kernel.
            pairs = np.arange(chosen.size, dtype=np.uint32).reshape(rows, per_token)
            inner = self.experts.activate(vectors, lhs_indices=mx.array(pairs // per_token), rhs_indices=chosen)
            outputs = self.experts.down(inner, lhs_indices=mx.array(pairs), rhs_indices=chosen)
        routed = (scores.astype(x.dtype).reshape(rows, 1, -1) @ outputs.reshape(rows, per_token, -1)).squeeze(1)
        return routed if self.shared is None else routed + self.shared(x)
