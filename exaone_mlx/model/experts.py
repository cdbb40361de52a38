"""A layer's routed experts: what any implementation does, and the reference one, in stock MLX operations."""

from typing import Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config import Config
from .linear import Pairs, Weights, base_of, fuse
from .mlp import swiglu

# Sorting keeps a repeated expert in the cache, and costs eight kernels a layer. On a GPU, a trial at load finds
# where it begins to pay. Until then it is done from this many (token, expert) pairs for each expert.
UNTIMED_SORTING = 0.5
SURE_SORTING = 4  # from here, Metal reads a sorted expert once for all its tokens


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
