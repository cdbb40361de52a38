"""Sliding and global attention over the spans of a pass."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, cast

import mlx.core as mx
import mlx.nn as nn

from ..config import Config, LayerSpec
from .cache import Arrays, GlobalCache, LayerCache, WindowCache, extend_full_windows
from .linear import Format, Weights, fuse

# Metal's vector kernel takes this many query rows times the GQA factor. Between that and
# FULL_KERNEL_ROWS no fused kernel takes a window, so such spans are attended in pieces.
VECTOR_KERNEL_QUERIES = 32
FULL_KERNEL_ROWS = 9


class Span(NamedTuple):
    """Consecutive rows of a pass that belong to one sequence."""

    caches: Sequence[LayerCache]
    position: int
    rows: int


class Attention(nn.Module):
    def __init__(self, config: Config, spec: LayerSpec, weights: Weights, path: str) -> None:
        super().__init__()
        self.config, self.spec = config, spec
        width, heads = config.head_dim, {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        self.qkv = fuse(*(weights.linear(f"{path}.{n}_proj", heads[n] * width, config.hidden_size) for n in "qkv"))
        self.out = weights.linear(f"{path}.o_proj", config.hidden_size, config.heads * width)
        # One row for each query and key head, so that both are normalised and rotated together.
        gains = [mx.tile(weights.array(f"{path}.{n}_norm.weight", width), (heads[n], 1, 1)) for n in "qk"]
        self.gains = mx.concatenate(gains)

    def project(self, x: mx.array, positions: mx.array) -> Arrays:
        """Queries, keys and values, each [rows, heads, 1, width]: every row has its own position."""
        config = self.config
        heads = self.qkv(x).reshape(x.shape[0], -1, 1, config.head_dim)
        qk, values = mx.split(heads, [config.heads + config.kv_heads], axis=1)
        qk = mx.fast.rms_norm(qk, None, config.norm_eps) * self.gains
        if self.spec.rope:
            qk = mx.fast.rope(qk, config.head_dim, traditional=False, base=config.rope_theta, scale=1, offset=positions)
        return [*mx.split(qk, [config.heads], axis=1), values]


def swap_rows_and_time(x: mx.array) -> mx.array:
    """[rows, heads, 1, width] to [1, heads, rows, width], and back."""
    return x if x.shape[0] == x.shape[2] else x.swapaxes(0, 2)


def split_rows(arrays: Arrays, counts: Sequence[int]) -> list[Arrays]:
    if len(counts) == 1:
        return [arrays]
    edges = [sum(counts[:i]) for i in range(1, len(counts))]
    return [list(parts) for parts in zip(*(mx.split(array, edges) for array in arrays), strict=True)]


def attend(qkv: Arrays, spans: Sequence[Span], layer: int) -> mx.array:
    """Store each span's keys and values in its cache, and return the attention output of every row."""
    if len(spans) == 1:
        return _attend_alone(qkv, spans[0], layer)
    groups = _groups(spans, layer)
    parts = split_rows(qkv, [len(group) * group[0].rows for group in groups])
    outputs = [
        _attend_together(part, group, layer) if len(group) > 1 else _attend_alone(part, group[0], layer)
        for group, part in zip(groups, parts, strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)


def remember(qkv: Arrays, spans: Sequence[Span], layer: int) -> None:
    """`attend` for rows whose output nobody needs."""
    for span, part in zip(spans, split_rows(qkv[1:], [span.rows for span in spans]), strict=True):
        span.caches[layer].extend([swap_rows_and_time(array) for array in part], span.position)


def causal_attention(queries: mx.array, seen: Arrays, window: int | None) -> mx.array:
    """The last query lines up with the last key.

    A long span goes through a window in pieces, so that its cost is linear whether or not the kernel is fused.
    """
    keys, values = seen
    _, heads, rows, width = queries.shape
    if window is None or keys.shape[2] <= window:
        mask = "causal" if rows > 1 else None
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=width**-0.5, mask=mask)
    piece = max(1, VECTOR_KERNEL_QUERIES * keys.shape[1] // heads) if rows < FULL_KERNEL_ROWS else 2 * window
    if rows <= piece:
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=width**-0.5, mask="causal", window_size=window
        )
    past, outputs = keys.shape[2] - rows, []
    for start in range(0, rows, piece):
        visible = [array[:, :, max(0, past + start - window + 1) : past + start + piece] for array in seen]
        outputs.append(causal_attention(queries[:, :, start : start + piece], visible, window))
    return mx.concatenate(outputs, axis=2)


def _groups(spans: Sequence[Span], layer: int) -> list[list[Span]]:
    """Short spans of one length, each after a full window, all have one shape, so one call can serve them."""

    def shape(span: Span) -> object:
        cache = span.caches[layer]
        full = isinstance(cache, WindowCache) and span.position >= cache.window
        return span.rows if full and span.rows < FULL_KERNEL_ROWS else cache

    return [list(group) for _, group in groupby(spans, shape)]


def _attend_alone(qkv: Arrays, span: Span, layer: int) -> mx.array:
    queries, *new = map(swap_rows_and_time, qkv)
    cache = span.caches[layer]
    seen = cache.extend(new, span.position)
    if isinstance(cache, GlobalCache) and cache.format:
        return swap_rows_and_time(_attend_quantized(queries, seen, cache.format))
    return swap_rows_and_time(causal_attention(queries, seen, cache.window if isinstance(cache, WindowCache) else None))


def _attend_together(qkv: Arrays, spans: Sequence[Span], layer: int) -> mx.array:
    caches, rows = [cast(WindowCache, span.caches[layer]) for span in spans], spans[0].rows
    queries, *new = (x if rows == 1 else x.reshape(len(spans), rows, x.shape[1], -1).swapaxes(1, 2) for x in qkv)
    seen = extend_full_windows(caches, new, [span.position for span in spans])
    output = causal_attention(queries, seen, caches[0].window)
    return output if rows == 1 else output.swapaxes(1, 2).reshape(qkv[0].shape)


def _attend_quantized(queries: mx.array, seen: Arrays, format: Format) -> mx.array:
    keys, values, packing = seen[:3], seen[3:], format._asdict()
    _, heads, rows, width = queries.shape
    if rows >= FULL_KERNEL_ROWS:
        # Unfused attention would hold every score; one layer's unpacked cache is far smaller.
        return causal_attention(queries, [mx.dequantize(*parts, **packing) for parts in (keys, values)], None)
    _, kv_heads, length, _ = keys[0].shape
    grouped = (queries * width**-0.5).reshape(1, kv_heads, -1, width)
    scores = mx.quantized_matmul(grouped, *keys, **packing)
    if rows > 1:
        last_seen = mx.tile(mx.arange(length - rows, length), heads // kv_heads)
        scores = mx.where(mx.arange(length) <= last_seen[:, None], scores, -mx.inf)
    weights = mx.softmax(scores, axis=-1, precise=True)
    return mx.quantized_matmul(weights, *values, transpose=False, **packing).reshape(queries.shape)
