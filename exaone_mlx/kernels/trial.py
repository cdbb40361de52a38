"""Tries kernels on this device: do they agree with the stock operations, and do they beat them?"""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..model.moe import StockExperts
from ..model.runner import MAX_SHORT_ROWS
from .fused import Fused, FusedExperts

# The largest error allowed in a row of output, over that row's largest value: a few roundings.
TOLERANCE = {mx.float32: 1e-4, mx.float16: 3e-3, mx.bfloat16: 2e-2}
# The lengths of pass that are tried. They cover each build of each kernel, so any other length runs tried code.
TRIED_ROW_COUNTS = (1, 2, 3, 4, 6, 8, 16, MAX_SHORT_ROWS)
WHOLE_CHAIN_ROWS = 8  # a longer pass is timed on fewer layers, so that it takes no longer
REPEATS = 5
MIN_GAIN = 1.01  # a tie goes to the stock operations
SORTING_CHAIN_LENGTH = 4
MAX_REASON_LENGTH = 200

Layer = Callable[..., Any]


class Timing(NamedTuple):
    """Seconds per layer, in a pass of `rows`."""

    rows: int
    stock: float
    challenger: float

    @property
    def won(self) -> bool:
        return self.challenger * MIN_GAIN < self.stock


@dataclass
class Outcome:
    timings: list[Timing] = field(default_factory=list)
    fault: str | None = None  # why the kernel cannot be used at all

    @property
    def row_counts(self) -> list[int]:
        """The lengths of pass at which the kernel is used: where it won, and between two neighbouring wins."""
        lengths = [timing.rows for timing in self.timings if timing.won]
        for shorter, longer in pairwise(self.timings):
            if shorter.won and longer.won:
                lengths += range(shorter.rows + 1, longer.rows)
        return sorted(lengths)


def try_kernel(layers: Sequence[Fused], dtype: mx.Dtype) -> Outcome:
    """`layers` are a model's modules of one kind. Each variant is checked at every length of pass that is timed."""
    try:
        for layer in {layer.variant: layer for layer in layers}.values():
            for rows in TRIED_ROW_COUNTS:
                if fault := check(layer, layer.example(rows, dtype, np.random.default_rng(rows)), dtype):
                    return Outcome(fault=fault)
        return Outcome([_time_kernel(layers, rows, dtype) for rows in TRIED_ROW_COUNTS])
    except Exception as error:  # MLX raises several kinds for a kernel that does not compile or launch
        return Outcome(fault=f"it failed to run: {_gist(error)}")


def _time_kernel(layers: Sequence[Fused], rows: int, dtype: mx.Dtype) -> Timing:
    share = min(1.0, WHOLE_CHAIN_ROWS / rows)
    chain = _spread(layers, math.ceil(share * layers[0].chain_length))
    return race([layer.stock for layer in chain], chain, _examples(chain, rows, dtype))


def try_sorting(layers: Sequence[FusedExperts], dtype: mx.Dtype) -> Outcome:
    """Times the stock experts sorted against unsorted, in passes so short that either could win."""
    chain = _spread(layers, SORTING_CHAIN_LENGTH)
    limit = chain[0].stock.sorting_surely_pays_from
    unsorted = [_sorting_from(limit, layer.stock) for layer in chain]
    sorted_ = [_sorting_from(0, layer.stock) for layer in chain]
    timings = []
    rows = 2
    while rows < limit:
        timings.append(race(unsorted, sorted_, _examples(chain, rows, dtype)))
        rows *= 2
    return Outcome(timings)


def check(layer: Fused, inputs: list[mx.array], dtype: mx.Dtype) -> str | None:
    """The kernel's fault, if any. The stock module runs in true float32, so its own rounding excuses nothing."""
    widened = [x.astype(mx.float32) if x.dtype == dtype else x for x in inputs]
    with mx.config.scoped_update(MLX_ENABLE_TF32=0):
        expected = layer.comparable(widened, _listed(layer.stock(*widened)))
        actual = layer.comparable(widened, _listed(layer.launch(*inputs)))
        mx.eval(expected, actual)
    for ours, reference in zip(actual, expected, strict=True):
        size = mx.maximum(mx.abs(reference).max(axis=-1), 1e-30)
        errors = mx.abs(ours.astype(mx.float32) - reference).max(axis=-1) / size
        if not mx.all(errors <= TOLERANCE[ours.dtype]):  # also if there is a NaN
            worst = errors.max().item()
            return f"it differs from the stock operations by {worst:.2%} in a pass of {len(inputs[0])}"
    return None


def race(stock: Sequence[Layer], challenger: Sequence[Layer], examples: Sequence[list[mx.array]]) -> Timing:
    """Each side takes its best of several turns, so that a busy moment or a warming chip favours neither."""
    chains = [_chained(stock), _chained(challenger)]
    best = [float("inf")] * 2
    for _ in range(1 + REPEATS):  # the first turn compiles
        for side, chain in enumerate(chains):
            result = chain(examples)
            started = time.perf_counter()
            mx.eval(result)
            best[side] = min(best[side], time.perf_counter() - started)
    stock_seconds, challenger_seconds = (seconds / len(examples) for seconds in best)
    return Timing(len(examples[0][0]), stock_seconds, challenger_seconds)


def _chained(layers: Sequence[Layer]) -> Callable[..., mx.array]:
    """Compiled, and each layer waits for the one before, as in a pass. A GPU overlaps independent kernels."""

    def chain(examples: Sequence[list[mx.array]]) -> mx.array:
        link = mx.array(0.0)
        for layer, (x, *rest) in zip(layers, examples, strict=True):
            # `contiguous` costs no kernel, and keeps this addition from being fused into a stock one for free.
            linked = mx.contiguous(x + link.astype(x.dtype))
            outputs = _listed(layer(linked, *rest))
            link = 0.0 * sum(output[(0,) * output.ndim].astype(mx.float32) for output in outputs)
        return link

    return mx.compile(chain)


def _examples(layers: Sequence[Fused], rows: int, dtype: mx.Dtype) -> list[list[mx.array]]:
    rng = np.random.default_rng(rows)
    examples = []
    for layer in layers:
        examples.append(layer.example(rows, dtype, rng))
        mx.eval(examples[-1])
    return examples


def _spread(layers: Sequence[Any], count: int) -> list[Any]:
    """Layers from all through the model, so that none finds its weights in a cache. A short model's are repeated."""
    stride = max(1, len(layers) // count)
    return [layers[i * stride % len(layers)] for i in range(count)]


def _sorting_from(rows: int, stock: StockExperts) -> StockExperts:
    twin = copy.copy(stock)
    twin.sort_from_rows = rows
    return twin


def _listed(outputs: mx.array | list[mx.array]) -> list[mx.array]:
    return outputs if isinstance(outputs, list) else [outputs]


def _gist(error: Exception) -> str:
    """A compiler's log is long, and names the fault at its first "error"."""
    lines = str(error).splitlines() or [type(error).__name__]
    return next((line for line in lines if "error" in line), lines[0]).strip()[:MAX_REASON_LENGTH]
