"""Quantized experts in two kernels, which read each chosen expert once however many rows chose it."""

import math

import mlx.core as mx
import numpy as np

from ..model.linear import Linear
from ..model.moe import StockExperts
from .language import LANES, Fused, Kernel, Output, number, random_rows

GATE_UP, DOWN = Kernel("gate_up", ("experts.h",)), Kernel("down", ("experts.h",))
GATE_UP_THREADS, DOWN_THREADS = 64, 128
OUTPUTS = 4  # as in experts.h
# Kernels are compiled for these numbers of rows. Each one costs time at the first load, and a larger one, registers.
ROW_CAPACITIES = (1, 4, 8)
NEIGHBOUR_OVERLAP = 0.35  # the share of its experts that a token has in common with the one before


class FusedExperts(Fused):
    name = "experts"
    replaces = StockExperts
    chain_length = 12
    stock: StockExperts

    @property
    def is_supported(self) -> bool:
        matrices = (self.stock.gate_up, self.stock.down)
        return all(isinstance(each, Linear) and each.packing.get("mode") == "affine" for each in matrices)

    @property
    def variant(self) -> tuple[object, ...]:
        stock, config = self.stock, self.stock.config
        sizes = (stock.held, config.experts_per_token, config.hidden_size, config.expert_width)
        return (*sizes, config.shared_experts, stock.gate_up.format, stock.down.format, stock.clamp)

    def launch(
        self,
        x: mx.array,
        chosen: mx.array,
        scores: mx.array,
        shared: mx.array | None = None,
        slots: mx.array | None = None,
    ) -> mx.array:
        stock = self.stock
        rows, hidden = x.shape
        width = stock.config.expert_width
        routing = {"chosen": chosen if slots is None else slots, "row_count": number(rows)}
        constants = {
            "T": x.dtype,
            "HIDDEN": hidden,
            "WIDTH": width,
            "TOP_K": chosen.shape[1],
            "MAX_ROWS": next(capacity for capacity in ROW_CAPACITIES if capacity >= rows),
        }
        matrix_rows_per_group = OUTPUTS * GATE_UP_THREADS // LANES
        (inner,) = GATE_UP(
            inputs={"x": x, **_arrays(stock.gate_up), **routing, "clamp_limit": number(stock.clamp or math.inf)},
            outputs={"inner": Output((chosen.size, width), x.dtype)},
            constants=constants | _format(stock.gate_up),
            groups=(2 * width // matrix_rows_per_group, chosen.size),
            threads=GATE_UP_THREADS,
        )
        (y,) = DOWN(
            inputs={
                "inner": inner,
                **_arrays(stock.down),
                **routing,
                "scores": scores,
                "shared": x if shared is None else shared,  # unread if there is none
            },
            outputs={"y": Output(x.shape, x.dtype)},
            constants=constants | _format(stock.down) | {"HAS_SHARED": shared is not None},
            groups=(hidden // OUTPUTS, 1),
            threads=DOWN_THREADS,
        )
        return y

    def example(self, rows: int, dtype: mx.Dtype, rng: np.random.Generator) -> list[mx.array]:
        config = self.stock.config
        x = random_rows(rows, config.hidden_size, dtype, rng)
        chosen = example_routing(self.stock.held, config.experts_per_token, rows, rng)
        scores = mx.array(rng.uniform(0.1, 0.5, chosen.shape).astype(np.float32))
        if not config.shared_experts:
            return [x, chosen, scores]
        # An output of this layer, so that it is of the size of the routed sum and cannot hide an error in that.
        shared = self.stock(-x, chosen, scores)
        return [x, chosen, scores, shared]


def example_routing(experts: int, per_token: int, rows: int, rng: np.random.Generator) -> mx.array:
    """Each row keeps some experts of the row before, as a token does among its drafts."""
    per_token = min(per_token, experts)  # the smallest pools of streamed experts hold fewer
    kept_count = round(NEIGHBOUR_OVERLAP * per_token)
    chosen = [rng.choice(experts, per_token, replace=False)]
    while len(chosen) < rows:
        kept = rng.choice(chosen[-1], kept_count, replace=False)
        others = np.setdiff1d(np.arange(experts), kept)
        added = rng.choice(others, per_token - kept_count, replace=False)
        chosen.append(rng.permutation(np.concatenate([kept, added])))
    return mx.array(np.array(chosen, np.uint32))


def _arrays(stack: Linear) -> dict[str, mx.array]:
    return dict(zip(("weights", "scales", "biases"), stack.arrays, strict=True))


def _format(stack: Linear) -> dict[str, int]:
    return {"BITS": stack.packing["bits"], "GROUP_SIZE": stack.packing["group_size"]}
