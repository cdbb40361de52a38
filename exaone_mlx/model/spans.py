"""Attention over a pass whose rows belong to several sequences, each with its own caches."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np

from .attention import FULL_KERNEL_ROWS, causal_attention, quantized_attention, swap_rows_and_time
from .cache import Arrays, LayerCache, WindowCache, extend_full_windows


class Span(NamedTuple):
    """Consecutive rows of a pass that belong to one sequence."""

    caches: Sequence[LayerCache]
    position: int
    rows: int


def positions_of(spans: Sequence[Span]) -> mx.array:
    ranges = [np.arange(span.position, span.position + span.rows, dtype=np.int32) for span in spans]
    return mx.array(np.concatenate(ranges))


def split_rows(arrays: Arrays, counts: Sequence[int]) -> list[Arrays]:
    """For each count, that many rows of every array."""
    if len(counts) == 1:
        return [arrays]
    edges = list(accumulate(counts[:-1]))
    pieces = [mx.split(array, edges) for array in arrays]
    return [list(parts) for parts in zip(*pieces, strict=True)]


def attend(spans: Sequence[Span], layer: int, qkv: Arrays) -> mx.array:
    """Store each span's keys and values in its cache, and return the attention output of every row."""
    if len(spans) == 1:
        return _attend_alone(spans[0], layer, qkv)
    groups = _groups(spans, layer)
    parts = split_rows(qkv, [len(group) * group[0].rows for group in groups])
    outputs = []
    for group, part in zip(groups, parts, strict=True):
        if len(group) == 1:
            outputs.append(_attend_alone(group[0], layer, part))
        else:
            outputs.append(_attend_together(group, layer, part))
    return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)


def store_kv(spans: Sequence[Span], layer: int, kv: Arrays) -> None:
    """`attend` for rows whose output nobody needs."""
    parts = split_rows(kv, [span.rows for span in spans])
    for span, part in zip(spans, parts, strict=True):
        span.caches[layer].extend([swap_rows_and_time(array) for array in part], span.position)


def _groups(spans: Sequence[Span], layer: int) -> list[list[Span]]:
    """Short spans of one length, each after a full window, all have one shape, so one call can serve them."""

    def shape(span: Span) -> object:
        cache = span.caches[layer]
        full = isinstance(cache, WindowCache) and span.position >= cache.window
        return span.rows if full and span.rows < FULL_KERNEL_ROWS else cache

    return [list(group) for _, group in groupby(spans, shape)]


def _attend_alone(span: Span, layer: int, qkv: Arrays) -> mx.array:
    queries, *new = map(swap_rows_and_time, qkv)
    cache = span.caches[layer]
    seen = cache.extend(new, span.position)
    if isinstance(cache, WindowCache):
        output = causal_attention(queries, seen, cache.window)
    elif cache.format:
        output = quantized_attention(queries, seen, cache.format)
    else:
        output = causal_attention(queries, seen, None)
    return swap_rows_and_time(output)


def _attend_together(spans: Sequence[Span], layer: int, qkv: Arrays) -> mx.array:
    caches = [cast(WindowCache, span.caches[layer]) for span in spans]
    rows = spans[0].rows
    output_shape = qkv[0].shape
    if rows > 1:  # to [spans, heads, rows, width], which single rows already are
        qkv = [x.reshape(len(spans), rows, x.shape[1], -1).swapaxes(1, 2) for x in qkv]
    queries, *new = qkv
    seen = extend_full_windows(caches, new, [span.position for span in spans])
    output = causal_attention(queries, seen, caches[0].window)
    return output if rows == 1 else output.swapaxes(1, 2).reshape(output_shape)
