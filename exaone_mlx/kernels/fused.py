"""The modules that take the place of stock ones in a short pass, and launch the kernels in source/."""

import math
from collections.abc import Collection
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..model.attention import AddNorm, QKNorm
from ..model.linear import Linear
from ..model.moe import Router, StockExperts
from ..model.runner import MAX_SHORT_ROWS
from .language import LANES, Kernel, Output, number, threads_for

ROW_COUNTS = tuple(range(1, MAX_SHORT_ROWS + 1))  # the lengths of pass that a kernel can serve

ADD_NORM, QK_NORM = Kernel("add_norm"), Kernel("qk_norm")
ROUTER_LOGITS, ROUTER_SELECT = Kernel("router_logits"), Kernel("router_select")
GATE_UP, DOWN = Kernel("gate_up", ("experts.h",)), Kernel("down", ("experts.h",))
ADD_NORM_THREADS, ROUTER_THREADS = 512, 256
GATE_UP_THREADS, DOWN_THREADS = 64, 128
OUTPUTS = 4  # as in experts.h
# The experts' kernels are compiled for these row counts. Each costs time at the first load; more rows cost registers.
ROW_CAPACITIES = (1, 2, 4, MAX_SHORT_ROWS)
MAX_EXAMPLE_WINDOW = 128  # a longer window runs the same code, and may be as long as the context
NEIGHBOUR_OVERLAP = 0.35  # the share of its experts that a token has in common with the one before


class Fused(nn.Module):
    """Wraps a stock module. A pass of one of `row_counts` goes to the kernel, and any other to the stock module."""

    name: ClassVar[str]
    replaces: ClassVar[type[nn.Module]]
    chain_length: ClassVar[int] = 48  # how many layers take long enough to time

    def __init__(self, stock: Any, row_counts: Collection[int] = ROW_COUNTS) -> None:
        super().__init__()
        self.stock = stock
        self.row_counts = frozenset(row_counts)

    def __call__(self, x: mx.array, *rest: mx.array | None) -> Any:
        if x.shape[0] in self.row_counts:
            return self.launch(x, *rest)
        return self.stock(x, *rest)

    @property
    def is_supported(self) -> bool:
        return True

    @property
    def variant(self) -> tuple[object, ...]:
        """Modules with equal variants run the same compiled code, so checking one checks them all."""
        raise NotImplementedError

    def launch(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def example(self, rows: int, dtype: mx.Dtype, rng: np.random.Generator) -> list[mx.array]:
        """Inputs on which to check and time the kernel."""
        raise NotImplementedError

    def comparable(self, inputs: list[mx.array], outputs: list[mx.array]) -> list[mx.array]:
        """The outputs in a form that every correct implementation agrees on."""
        return outputs


class FusedAddNorm(Fused):
    name = "add and norm"
    replaces = AddNorm
    stock: AddNorm

    @property
    def variant(self) -> tuple[object, ...]:
        return (self.stock.weight.size,)

    def launch(self, stream: mx.array, update: mx.array | None) -> list[mx.array]:
        if update is None:
            return self.stock(stream, None)  # one kernel already
        rows, hidden = stream.shape
        like_stream = Output(stream.shape, stream.dtype)
        return ADD_NORM(
            inputs={"stream": stream, "update": update, "weight": self.stock.weight, "eps": number(self.stock.eps)},
            outputs={"summed": like_stream, "normed": like_stream},
            constants={"T": stream.dtype, "HIDDEN": hidden},
            groups=(1, rows),
            threads=threads_for(hidden, ADD_NORM_THREADS),
        )

    def example(self, rows: int, dtype: mx.Dtype, rng: np.random.Generator) -> list[mx.array]:
        return [_random_rows(rows, self.stock.weight.size, dtype, rng) for _ in range(2)]


class FusedQKNorm(Fused):
    name = "QK-norm and RoPE"
    replaces = QKNorm
    stock: QKNorm

    @property
    def variant(self) -> tuple[object, ...]:
        config = self.stock.config
        return (config.heads, config.kv_heads, config.head_dim, self.stock.rope, bool(self.stock.window))

    def launch(self, projected: mx.array, positions: mx.array, *past: mx.array) -> list[mx.array]:
        stock, config = self.stock, self.stock.config
        rows, dtype = projected.shape[0], projected.dtype
        past_rows = len(past[0]) if past else 0
        past_keys, past_values = past or (projected, projected)  # unread if there are none
        like_keys = Output((past_rows + rows, config.kv_heads, 1, config.head_dim), dtype)
        return QK_NORM(
            inputs={
                "projected": projected,
                "positions": positions,
                "past_keys": past_keys,
                "past_values": past_values,
                "past_rows": number(past_rows),
                "gains": stock.gains,
                "periods": stock.periods,
                "eps": number(config.norm_eps),
            },
            outputs={
                "queries": Output((rows, config.heads, 1, config.head_dim), dtype),
                "keys": like_keys,
                "values": like_keys,
            },
            constants={
                "T": dtype,
                "HEADS": config.heads,
                "KV_HEADS": config.kv_heads,
                "HEAD_DIM": config.head_dim,
                "ROPE": stock.rope,
            },
            groups=(past_rows * config.kv_heads + rows * (config.heads + 2 * config.kv_heads), 1),
            threads=LANES,
        )

    def example(self, rows: int, dtype: mx.Dtype, rng: np.random.Generator) -> list[mx.array]:
        config = self.stock.config
        width = (config.heads + 2 * config.kv_heads) * config.head_dim
        positions = rng.integers(config.context_length, size=rows, dtype=np.int32)
        inputs = [_random_rows(rows, width, dtype, rng), mx.array(positions)]
        if window := self.stock.window:
            shape = (2, min(window, MAX_EXAMPLE_WINDOW) - 1, config.kv_heads, 1, config.head_dim)
            # Made on the device, since numpy would take longer than the whole trial.
            inputs.extend(mx.random.uniform(-1, 1, shape, dtype, key=mx.random.key(rows)))
        return inputs


class FusedRouter(Fused):
    """Two kernels, since one threadgroup for both the product and the choice is known to be slower."""

    name = "router"
    replaces = Router
    stock: Router

    @property
    def is_supported(self) -> bool:
        config = self.stock.config
        return config.groups_per_token >= config.expert_groups  # K-EXAONE has one group

    @property
    def variant(self) -> tuple[object, ...]:
        config = self.stock.config
        return (config.hidden_size, config.experts, config.experts_per_token, config.normalize_routing)

    def launch(self, x: mx.array) -> list[mx.array]:
        config = self.stock.config
        rows, hidden = x.shape
        (logits,) = ROUTER_LOGITS(
            inputs={"x": x, "weight": self.stock.weight},
            outputs={"logits": Output((rows, config.experts), mx.float32)},
            constants={"HIDDEN": hidden, "EXPERTS": config.experts},
            groups=(config.experts, rows),
            threads=threads_for(hidden, ROUTER_THREADS),
        )
        pairs = (rows, config.experts_per_token)
        return ROUTER_SELECT(
            inputs={"logits": logits, "bias": self.stock.bias, "routing_scale": number(config.routing_scale)},
            outputs={"chosen": Output(pairs, mx.uint32), "scores": Output(pairs, mx.float32)},
            constants={
                "EXPERTS": config.experts,
                "TOP_K": config.experts_per_token,
                "NORMALIZE": config.normalize_routing,
            },
            groups=(1, rows),
            threads=threads_for(config.experts, ROUTER_THREADS),
        )

    def example(self, rows: int, dtype: mx.Dtype, rng: np.random.Generator) -> list[mx.array]:
        return [_random_rows(rows, self.stock.config.hidden_size, dtype, rng)]

    def comparable(self, inputs: list[mx.array], outputs: list[mx.array]) -> list[mx.array]:
        """Experts may come in any order, and either of two that tie may come. So compare their ranking, not ids."""
        (x,), (chosen, scores) = inputs, outputs
        ranking = mx.take_along_axis(self.stock.ranking(self.stock.logits(x)), chosen, axis=1)
        order = mx.argsort(ranking, axis=1)
        return [mx.take_along_axis(values, order, axis=1) for values in (ranking, scores)]


class FusedExperts(Fused):
    """Quantized experts in two kernels, which read each chosen expert once however many rows chose it."""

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
        x = _random_rows(rows, config.hidden_size, dtype, rng)
        chosen = _example_routing(self.stock.held, config.experts_per_token, rows, rng)
        scores = mx.array(rng.uniform(0.1, 0.5, chosen.shape).astype(np.float32))
        if not config.shared_experts:
            return [x, chosen, scores]
        # An output of this layer, so that it is of the size of the routed sum and cannot hide an error in that.
        shared = self.stock(-x, chosen, scores)
        return [x, chosen, scores, shared]


def _random_rows(rows: int, width: int, dtype: mx.Dtype, rng: np.random.Generator) -> mx.array:
    return mx.array(rng.standard_normal((rows, width), np.float32)).astype(dtype)


def _example_routing(experts: int, per_token: int, rows: int, rng: np.random.Generator) -> mx.array:
    """Each row keeps some experts of the row before, as a token does among its drafts.

    Every row keeps the first expert, so that the trial meets one with more sharers than the kernels hold in registers.
    """
    per_token = min(per_token, experts)  # the smallest pools of streamed experts hold fewer
    kept_count = max(1, round(NEIGHBOUR_OVERLAP * per_token))
    chosen = [rng.choice(experts, per_token, replace=False)]
    while len(chosen) < rows:
        kept = [chosen[-1][0], *rng.choice(chosen[-1][1:], kept_count - 1, replace=False)]
        others = np.setdiff1d(np.arange(experts), kept)
        added = rng.choice(others, per_token - kept_count, replace=False)
        chosen.append(np.concatenate([kept, added]))
    return mx.array(rng.permuted(np.array(chosen, np.uint32), axis=1))


def _arrays(stack: Linear) -> dict[str, mx.array]:
    return dict(zip(("weights", "scales", "biases"), stack.arrays, strict=True))


def _format(stack: Linear) -> dict[str, int]:
    return {"BITS": stack.packing["bits"], "GROUP_SIZE": stack.packing["group_size"]}
