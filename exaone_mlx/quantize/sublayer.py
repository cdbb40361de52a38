"""Attention or a feed-forward network, as calibration sees it: a function of two matrices."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from ..model.attention import Attend, Attention
from ..model.mlp import MLP
from .matrix import Matrix
from .plan import Unit


@dataclass(eq=False)
class Sublayer:
    forward: Callable[[mx.array], mx.array]  # from the normed input to the update of the residual stream
    first: Matrix
    second: Matrix

    @property
    def matrices(self) -> tuple[Matrix, Matrix]:
        return self.first, self.second

    @property
    def units(self) -> tuple[Unit, Unit]:
        return self.first.unit, self.second.unit

    @classmethod
    def of_attention(cls, attention: Attention, attend: Attend, qkv: Matrix, out: Matrix) -> "Sublayer":
        """Put the matrices into `attention`."""
        attention.qkv = qkv
        attention.out = out

        def forward(x: mx.array) -> mx.array:
            return attention.output(attend(attention.project(x, mx.arange(len(x)))))

        return cls(forward, qkv, out)

    @classmethod
    def of_mlp(cls, mlp: MLP, gate_up: Matrix, down: Matrix) -> "Sublayer":
        """Put the matrices into `mlp`."""
        mlp.gate_up = gate_up
        mlp.down = down
        return cls(mlp, gate_up, down)
