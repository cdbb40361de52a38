"""The router in two kernels. One threadgroup for both the product and the choice is known to be slower."""

import mlx.core as mx
import numpy as np

from ..model.moe import Router
from .language import Fused, Kernel, Output, number, random_rows, threads_for

LOGITS, SELECT = Kernel("router_logits"), Kernel("router_select")
THREADS = 256


class FusedRouter(Fused):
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
        (logits,) = LOGITS(
            inputs={"x": x, "weight": self.stock.weight},
            outputs={"logits": Output((rows, config.experts), mx.float32)},
            constants={"HIDDEN": hidden, "EXPERTS": config.experts},
            groups=(config.experts, rows),
            threads=threads_for(hidden, THREADS),
        )
        pairs = (rows, config.experts_per_token)
        return SELECT(
            inputs={"logits": logits, "bias": self.stock.bias, "routing_scale": number(config.routing_scale)},
            outputs={"chosen": Output(pairs, mx.uint32), "scores": Output(pairs, mx.float32)},
            constants={
                "EXPERTS": config.experts,
                "TOP_K": config.experts_per_token,
                "NORMALIZE": config.normalize_routing,
            },
            groups=(1, rows),
            threads=threads_for(config.experts, THREADS),
        )

    def example(self, rows: int, dtype: mx.Dtype, rng: np.random.Generator) -> list[mx.array]:
        return [random_rows(rows, self.stock.config.hidden_size, dtype, rng)]

    def comparable(self, inputs: list[mx.array], outputs: list[mx.array]) -> list[mx.array]:
        """Experts may come in any order, and either of two that tie may come. So compare their ranking, not ids."""
        (x,), (chosen, scores) = inputs, outputs
        ranking = mx.take_along_axis(self.stock.ranking(self.stock.logits(x)), chosen, axis=1)
        order = mx.argsort(ranking, axis=1)
        return [mx.take_along_axis(values, order, axis=1) for values in (ranking, scores)]
