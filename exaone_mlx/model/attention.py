"""Attention: its norms and projections, and causal attention over keys and values in time order."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config import Config, LayerSpec
from .cache import Arrays
from .linear import PARTS, Format, Weights, fuse

# Metal's vector kernel takes this many query rows times the GQA factor. Between that and
# FULL_KERNEL_ROWS no fused kernel takes a window, so such spans are attended in pieces.
VECTOR_KERNEL_QUERIES = 32
FULL_KERNEL_ROWS = 9
# The full kernel gives each head one threadgroup for a tile of rows, and that threadgroup walks the whole context.
# One tile leaves most of the GPU idle, so its rows go in pieces to the kernel that splits the context between cores.
FULL_KERNEL_TILE = 32
SPLIT_KERNEL_ROWS = FULL_KERNEL_ROWS - 1
MIN_SPLIT_CONTEXT = 1024  # a shorter walk costs less than the pieces' dispatches
# Rows x context of one call. It bounds the time of a command buffer, which Metal's watchdog limits.
ATTENTION_BUDGET = 2**26
NO_WINDOW = -1  # as MLX spells it

# From queries, keys and values, each [rows, heads, 1, width], to the attention output of each row.
# Only an `Attend` knows which rows belong to which sequence, and where earlier keys and values are kept.
Attend = Callable[[Arrays], mx.array]


class AddNorm(nn.Module):
    """Adds the last sublayer's output to the residual stream, and normalises the sum for the next."""

    def __init__(self, config: Config, weights: Weights, path: str) -> None:
        super().__init__()
        self.weight = weights.array(f"{path}.weight", config.hidden_size)
        self.eps = config.norm_eps

    def __call__(self, stream: mx.array, update: mx.array | None) -> Arrays:
        """The new stream, and its norm."""
        if update is not None:
            stream = stream + update
        return [stream, mx.fast.rms_norm(stream, self.weight, self.eps)]


class QKNorm(nn.Module):
    """Splits a projection into heads, normalises queries and keys, and rotates them if the layer has RoPE."""

    def __init__(self, config: Config, spec: LayerSpec, weights: Weights, path: str) -> None:
        super().__init__()
        self.config, self.rope, self.window = config, spec.rope, spec.window
        query_gain = weights.array(f"{path}.q_norm.weight", config.head_dim)
        key_gain = weights.array(f"{path}.k_norm.weight", config.head_dim)
        # One row for each query and key head, so that both are normalised and rotated together.
        self.gains = mx.concatenate(
            [mx.tile(query_gain, (config.heads, 1, 1)), mx.tile(key_gain, (config.kv_heads, 1, 1))]
        )
        # Positions per radian, given to RoPE so that every implementation turns by exactly the same angles.
        # The underscore keeps them out of the parameters, which mlx-lm may cast to 16 bits.
        exponents = np.arange(0, config.head_dim, 2) / config.head_dim
        self._periods = mx.array((config.rope_theta**exponents).astype(np.float32))

    @property
    def periods(self) -> mx.array:
        return self._periods

    def __call__(self, projected: mx.array, positions: mx.array, *past: mx.array) -> Arrays:
        """Queries, keys and values, each [rows, heads, 1, width]: every row has its own position.

        Any `past` keys and values are put before the new ones, so that the same kernel can extend a window.
        """
        config = self.config
        heads = projected.reshape(projected.shape[0], -1, 1, config.head_dim)
        qk, values = mx.split(heads, [config.heads + config.kv_heads], axis=1)
        qk = mx.fast.rms_norm(qk, None, config.norm_eps) * self.gains
        if self.rope:
            qk = mx.fast.rope(
                qk, config.head_dim, traditional=False, base=None, scale=1, offset=positions, freqs=self.periods
            )
        queries, keys = mx.split(qk, [config.heads], axis=1)
        if past:
            keys, values = (mx.concatenate([old, new]) for old, new in zip(past, (keys, values), strict=True))
        return [queries, keys, values]


class Attention(nn.Module):
    def __init__(self, config: Config, spec: LayerSpec, weights: Weights, path: str) -> None:
        super().__init__()
        query_width = config.heads * config.head_dim
        key_width = config.kv_heads * config.head_dim
        self.qkv = fuse(
            weights.linear(f"{path}.q_proj", query_width, config.hidden_size),
            weights.linear(f"{path}.k_proj", key_width, config.hidden_size),
            weights.linear(f"{path}.v_proj", key_width, config.hidden_size),
        )
        self.out = weights.linear(f"{path}.o_proj", config.hidden_size, query_width)
        self.qk_norm = QKNorm(config, spec, weights, path)

    def project(self, x: mx.array, positions: mx.array, *past: mx.array) -> Arrays:
        return self.qk_norm(self.qkv(x), positions, *past)

    def output(self, attended: mx.array) -> mx.array:
        return self.out(attended.flatten(1))


def swap_rows_and_time(x: mx.array) -> mx.array:
    """[rows, heads, 1, width] to [1, heads, rows, width], and back."""
    return x if x.shape[0] == x.shape[2] else x.swapaxes(0, 2)


def causal_attention(queries: mx.array, seen: Arrays, window: int | None) -> mx.array:
    """The last query lines up with the last key. Each piece of the queries is given only the keys that it can see."""
    keys, values = seen
    _, heads, rows, width = queries.shape
    _, kv_heads, length, _ = keys.shape
    if window and length > window:
        piece = _window_piece(rows, window, heads // kv_heads)
    else:
        piece, window = _global_piece(rows, length), None

    if rows <= piece:
        mask = "causal" if rows > 1 or window else None
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=width**-0.5, mask=mask, window_size=window or NO_WINDOW
        )

    past = length - rows
    outputs = []
    for start in range(0, rows, piece):
        oldest = max(0, past + start - window + 1) if window else 0
        visible = [array[:, :, oldest : past + start + piece] for array in seen]
        outputs.append(causal_attention(queries[:, :, start : start + piece], visible, window))
    return mx.concatenate(outputs, axis=2)


def _window_piece(rows: int, window: int, gqa_factor: int) -> int:
    """The most query rows for one call in a sliding layer."""
    if rows < FULL_KERNEL_ROWS:
        return max(1, VECTOR_KERNEL_QUERIES // gqa_factor)
    return 2 * window  # so a long span's cost is linear, whether or not the kernel is fused


def _global_piece(rows: int, length: int) -> int:
    """The most query rows for one call that sees the whole context."""
    if rows <= FULL_KERNEL_TILE and length >= MIN_SPLIT_CONTEXT:
        return SPLIT_KERNEL_ROWS
    return FULL_KERNEL_TILE * max(1, ATTENTION_BUDGET // length // FULL_KERNEL_TILE)


def sliding_attention(queries: mx.array, seen: Arrays, window: int) -> mx.array:
    """All are [rows, heads, 1, width], and `seen` begins with the `window - 1` rows before the queries' own.

    Each row is one item of a batch, whose keys are a view of its own window. That takes one kernel with no mask for
    any number of rows, and the output needs no copy to be in the order of the rows.
    """
    rows = len(queries)
    _, kv_heads, _, width = seen[0].shape
    row_size = kv_heads * width
    shape, strides = (rows, kv_heads, window, width), (row_size, width, row_size, 1)
    return causal_attention(queries, [mx.as_strided(array, shape, strides) for array in seen], None)


def padded_attention(queries: mx.array, seen: Arrays, positions: Sequence[int]) -> mx.array:
    """One query for each item of a batch, at its position. The keys before position 0 are padding."""
    keys, values = seen
    ages = np.arange(keys.shape[2])[::-1]
    mask = mx.array(ages <= np.reshape(positions, (-1, 1, 1, 1)))
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=queries.shape[-1] ** -0.5, mask=mask)


def quantized_attention(queries: mx.array, seen: Arrays, format: Format) -> mx.array:
    """`causal_attention` with no window, where keys and values are three arrays apiece."""
    keys, values = seen[: len(PARTS)], seen[len(PARTS) :]
    packing = format._asdict()
    _, heads, rows, width = queries.shape
    _, kv_heads, length, _ = keys[0].shape
    if rows >= FULL_KERNEL_ROWS:
        # The products below read the values once for each row and head. Unpacking them for fused attention costs less.
        unpacked = [mx.dequantize(*keys, **packing), mx.dequantize(*values, **packing)]
        return causal_attention(queries, unpacked, None)

    grouped = (queries * width**-0.5).reshape(1, kv_heads, -1, width)
    scores = mx.quantized_matmul(grouped, *keys, **packing)
    if rows > 1:
        last_seen = mx.tile(mx.arange(length - rows, length), heads // kv_heads)
        scores = mx.where(mx.arange(length) <= last_seen[:, None], scores, -mx.inf)
    weights = mx.softmax(scores, axis=-1, precise=True)
    # One row for each product. Metal then splits the long sum between threadgroups;
    # from four rows it takes a matrix kernel, which runs only 32 threadgroups in all.
    values = [array[:, :, None] for array in values]
    weights = weights.reshape(1, kv_heads, -1, 1, length)
    return mx.quantized_matmul(weights, *values, transpose=False, **packing).reshape(queries.shape)
