"""The feed-forward layers: SwiGLU, and the sparse layer with its router, routed experts and shared expert."""

from functools import partial
from typing import Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config import Config
from .linear import Pairs, Weights, base_of, fuse

# Sorting keeps a repeated expert in the cache, and costs eight kernels a layer. On a GPU, a trial at load finds
# where it begins to pay. With no trial, sorting starts at this many (token, expert) pairs for each expert.
UNTIMED_SORTING = 0.5
SURE_SORTING = 4  # from here, Metal reads a sorted expert once for all its tokens

MATVEC_ROWS = 8  # up to this many rows, the router takes one row at a time


@partial(mx.compile, shapeless=True)
def _gated(gate: mx.array, up: mx.array, clamp: float) -> mx.array:
    if clamp:
        gate = mx.minimum(gate, clamp)
        up = mx.clip(up, -clamp, clamp)
    return gate * mx.sigmoid(gate) * up


def swiglu(gate_up: mx.array, clamp: float) -> mx.array:
    gate, up = mx.split(gate_up, 2, axis=-1)
    gated = _gated(gate, up, clamp)
    if gated.size == gated.shape[-1]:
        # One row inherits the strides of `gate_up`, so Metal would copy it for the next product. A view resets them.
        return gated.flatten().reshape(gated.shape)
    return gated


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


class Experts(Protocol):
    def __call__(self, x: mx.array, chosen: mx.array, scores: mx.array, shared: mx.array | None) -> mx.array:
        """For each row of `x`, the sum of its `chosen` experts' outputs times their `scores`, plus `shared`."""


class StockExperts(nn.Module):
    """Its stacks may hold only some of the layer's experts. A call then says in which `slots` the chosen ones are."""

    def __init__(self, config: Config, weights: Weights, path: str, clamp: float) -> None:
        super().__init__()
        count, width, hidden = config.experts, config.expert_width, config.hidden_size
        self.gate_up = fuse(
            weights.linear(f"{path}.gate_proj", count, width, hidden),
            weights.linear(f"{path}.up_proj", count, width, hidden),
        )
        self.down = weights.linear(f"{path}.down_proj", count, hidden, width)
        self.config, self.clamp = config, clamp
        self.held = len(base_of(self.down).arrays[0])
        rows_per_round = self.held / config.experts_per_token  # that choose each expert once, on average
        self.sort_from_rows = max(2, round(UNTIMED_SORTING * rows_per_round))
        self.sorting_surely_pays_from = max(2, round(SURE_SORTING * rows_per_round))

    def __call__(
        self,
        x: mx.array,
        chosen: mx.array,
        scores: mx.array,
        shared: mx.array | None = None,
        slots: mx.array | None = None,
    ) -> mx.array:
        rows, per_token = chosen.shape
        # Not `x[:, None]`: its new axis has a stride of 1, which kernels take for a transposed matrix.
        vectors = x.reshape(rows, 1, -1)
        gather = self._sorted if rows >= self.sort_from_rows else self._unsorted
        return weighted_sum(gather(vectors, chosen, slots).reshape(rows, per_token, -1), scores, shared)

    def outputs(self, vectors: mx.array, pairs: Pairs) -> mx.array:
        """Each pair's expert on a vector of its own: [pairs, 1, hidden], in and out."""
        inner = swiglu(self.gate_up.gather(vectors, pairs), self.clamp)
        return self.down.gather(inner, pairs)

    def _unsorted(self, vectors: mx.array, chosen: mx.array, slots: mx.array | None) -> mx.array:
        # Indices made on the host become constants of a compiled graph, and cost no kernel.
        pair_ids = np.arange(chosen.size, dtype=np.uint32).reshape(chosen.shape)
        row_ids = pair_ids // chosen.shape[1]
        inner = swiglu(self.gate_up.gather(vectors, Pairs(chosen, mx.array(row_ids), slots=slots)), self.clamp)
        return self.down.gather(inner, Pairs(chosen, mx.array(pair_ids), slots=slots))

    def _sorted(self, vectors: mx.array, chosen: mx.array, slots: mx.array | None) -> mx.array:
        experts = chosen.flatten()
        if slots is None:
            order = mx.argsort(experts)
            pairs = Pairs(experts[order], is_sorted=True)
        else:
            order = mx.argsort(slots.flatten())
            pairs = Pairs(experts[order], is_sorted=True, slots=slots.flatten()[order])
        return self.outputs(vectors[order // chosen.shape[1]], pairs)[mx.argsort(order)]


def weighted_sum(outputs: mx.array, scores: mx.array, shared: mx.array | None) -> mx.array:
    """`outputs` is [rows, experts per token, hidden]."""
    rows = len(outputs)
    weights = scores.astype(outputs.dtype).reshape(rows, 1, -1)
    if shared is None:
        return (weights @ outputs).squeeze(1)
    return mx.addmm(shared.reshape(rows, 1, -1), weights, outputs).squeeze(1)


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
