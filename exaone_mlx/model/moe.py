"""The sparse feed-forward layer: a router, routed experts, and a shared one."""

import mlx.core as mx
import mlx.nn as nn

from ..config import Config
from .experts import Experts, StockExperts
from .linear import Weights
from .mlp import MLP

MATVEC_ROWS = 8


class Router(nn.Module):
    """Always float32: in bfloat16 about 3% of tokens would get other experts in each layer."""

    def __init__(self, config: Config, weights: Weights, path: str) -> None:
        super().__init__()
        self.config = config
        self.weight = weights.array(f"{path}.weight", config.experts, config.hidden_size, dtype=mx.float32)
        self.bias = weights.array(f"{path}.e_score_correction_bias", config.experts, dtype=mx.float32)

    def __call__(self, x: mx.array) -> list[mx.array]:
        """The experts of each row and their scores, both [rows, experts per token]."""
        config = self.config
        logits = self.logits(x)
        ranking = self.ranking(logits)
        if config.groups_per_token < config.expert_groups:
            ranking = self._within_best_groups(ranking)
        chosen = mx.argpartition(ranking, -config.experts_per_token, axis=-1)[:, -config.experts_per_token :]
        scores = mx.sigmoid(mx.take_along_axis(logits, chosen, axis=-1))
        if config.normalize_routing:
            scores = scores / (scores.sum(axis=-1, keepdims=True) + 1e-20)
        return [chosen, scores * config.routing_scale]

    def ranking(self, logits: mx.array) -> mx.array:
        return mx.sigmoid(logits) + self.bias

    def logits(self, x: mx.array) -> mx.array:
        x = x.astype(mx.float32)
        rows = x.shape[0]
        if rows == 1 or rows > MATVEC_ROWS:
            return x @ self.weight.T
        # A batch of matrix-vector products: from two float32 rows, Metal would take a padded matrix kernel.
        return (self.weight @ x.reshape(rows, -1, 1)).squeeze(-1)

    def _within_best_groups(self, ranking: mx.array) -> mx.array:
        groups = ranking.reshape(ranking.shape[0], self.config.expert_groups, -1)
        merit = mx.topk(groups, 2, axis=-1).sum(axis=-1, keepdims=True)
        losers = mx.argsort(merit, axis=1)[:, : -self.config.groups_per_token]
        return mx.put_along_axis(groups, losers, mx.array(-mx.inf), axis=1).flatten(1)


class MoE(nn.Module):
    def __init__(self, config: Config, weights: Weights, path: str, clamp: float) -> None:
        super().__init__()
        self.router = Router(config, weights, f"{path}.gate")
        self.experts: Experts = StockExperts(config, weights, f"{path}.switch_mlp", clamp)
        shared_width = config.expert_width * config.shared_experts
        self.shared = MLP(config, weights, f"{path}.shared_experts", shared_width, clamp) if shared_width else None

    def __call__(self, x: mx.array) -> mx.array:
        chosen, scores = self.router(x)
        shared = None if self.shared is None else self.shared(x)
        return self.experts(x, chosen, scores, shared)
