"""Tensor parallelism, applied from outside: each rank builds a narrower model from its slice of the weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..config import Config
from ..errors import require
from .linear import INPUTS, OUTPUTS, Matrix, Weights, base_of
from .network import Model

SPLIT_SIZES = ("heads", "kv_heads", "dense_width", "expert_width")
SPLIT_AXIS = {
    "q_proj": OUTPUTS,
    "k_proj": OUTPUTS,
    "v_proj": OUTPUTS,
    "o_proj": INPUTS,
    "gate_proj": OUTPUTS,
    "up_proj": OUTPUTS,
    "down_proj": INPUTS,
}


def group_counts(model: Model) -> list[int]:
    """How many quantization groups lie along each axis that is split. A rank must get whole ones."""
    split = [base_of(module) for name, module in model.named_modules() if name.endswith((".out", ".down"))]
    return [matrix.groups for matrix in split if matrix.format]


def narrowed(config: Config, ranks: int, groups: Sequence[int] = ()) -> Config:
    common = math.gcd(*(getattr(config, name) for name in SPLIT_SIZES), *groups)
    counts = [n for n in range(1, common + 1) if common % n == 0]
    message = f"this model cannot be split over {ranks} ranks; the counts that work are {', '.join(map(str, counts))}"
    require(ranks in counts, message)
    return replace(config, **{name: getattr(config, name) // ranks for name in SPLIT_SIZES})


class Slice:
    """The `Weights` of one rank."""

    def __init__(self, whole: Weights, rank: int, ranks: int) -> None:
        self.whole, self.rank, self.ranks = whole, rank, ranks
        self.array, self.materialize = whole.array, whole.materialize

    def __contains__(self, name: str) -> bool:
        return name in self.whole

    def linear(self, path: str, *shape: int) -> Matrix:
        axis = SPLIT_AXIS.get(path.rpartition(".")[2])
        if axis is None:
            return self.whole.linear(path, *shape)
        full = list(shape)
        full[axis] *= self.ranks
        return self.whole.linear(path, *full).shard(axis, self.rank, self.ranks)


class Summed(nn.Module):
    def __init__(self, part: Callable[[mx.array], mx.array], group: Any) -> None:
        super().__init__()
        self.part, self.group = part, group

    def __call__(self, x: mx.array) -> mx.array:
        return mx.distributed.all_sum(self.part(x), group=self.group)


def sharded_model(config: Config, weights: Weights, group: Any, groups: Sequence[int]) -> Model:
    """Two reductions a layer: after attention, and after routed and shared experts together."""
    model = Model(narrowed(config, group.size(), groups), Slice(weights, group.rank(), group.size()))
    for block in model.blocks + ([model.mtp.block] if model.mtp else []):
        block.attention.out = Summed(block.attention.out, group)
        block.mlp = Summed(block.mlp, group)
    return model
