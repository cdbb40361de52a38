"""The residual add with RMSNorm, and QK-norm with RoPE, as one kernel each."""

import mlx.core as mx
import numpy as np

from ..model.attention import AddNorm, QKNorm
from .language import LANES, Fused, Kernel, Output, number, random_rows, threads_for

ADD_NORM, QK_NORM = Kernel("add_norm"), Kernel("qk_norm")
ADD_NORM_THREADS = 512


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
        return [random_rows(rows, self.stock.weight.size, dtype, rng) for _ in range(2)]


class FusedQKNorm(Fused):
    name = "QK-norm and RoPE"
    replaces = QKNorm
    stock: QKNorm

    @property
    def variant(self) -> tuple[object, ...]:
        config = self.stock.config
        return (config.heads, config.kv_heads, config.head_dim, self.stock.rope)

    def launch(self, projected: mx.array, positions: mx.array) -> list[mx.array]:
        stock, config = self.stock, self.stock.config
        rows, dtype = projected.shape[0], projected.dtype
        like_keys = Output((rows, config.kv_heads, 1, config.head_dim), dtype)
        return QK_NORM(
            inputs={
                "projected": projected,
                "positions": positions,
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
            groups=(config.heads + 2 * config.kv_heads, rows),
            threads=LANES,
        )

    def example(self, rows: int, dtype: mx.Dtype, rng: np.random.Generator) -> list[mx.array]:
        config = self.stock.config
        width = (config.heads + 2 * config.kv_heads) * config.head_dim
        positions = rng.integers(config.context_length, size=rows, dtype=np.int32)
        return [random_rows(rows, width, dtype, rng), mx.array(positions)]
