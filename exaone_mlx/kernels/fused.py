"""What a fused module is: a stock one, with a kernel for some lengths of pass, and a way to try that kernel."""

from collections.abc import Collection
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..model.runner import MAX_COMPILED_ROWS

ROW_COUNTS = tuple(range(1, MAX_COMPILED_ROWS + 1))


class Fused(nn.Module):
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
        """Inputs to check and time it on."""
        raise NotImplementedError

    def comparable(self, inputs: list[mx.array], outputs: list[mx.array]) -> list[mx.array]:
        """The outputs in a form that every correct implementation agrees on."""
        return outputs


def random_rows(rows: int, width: int, dtype: mx.Dtype, rng: np.random.Generator) -> mx.array:
    return mx.array(rng.standard_normal((rows, width), np.float32)).astype(dtype)
