"""Runs the forward pass over the spans of several sequences, each with its own caches, in little Python."""

import copy
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from .attention import (
    FULL_KERNEL_ROWS,
    causal_attention,
    padded_attention,
    quantized_attention,
    sliding_attention,
    swap_rows_and_time,
)
from .cache import Arrays, GlobalCache, LayerCache, WindowCache, extend_full_windows
from .network import Block, Model

# A short pass is compiled, and the fused kernels serve it. That covers decoding, with a batch or the longest draft.
# Each row count must be traced first, which a longer pass would not repay: it keeps the device busy while Python works.
MAX_SHORT_ROWS = 32
LAYERS_PER_SUBMISSION = 4
FIRST_SUBMISSION = 2  # the layer at which the device starts
MTP_LAYER = -1  # the MTP layer's cache comes last

# MLX writes to a KV buffer in place only if no unfinished work reads it, and otherwise copies it whole.
# From this many cached tokens, the host waits for such work and does not risk the copy.
LONG_CONTEXT = 1024
# A layer's activations last until its command buffer is done, so a pass of more rows is queued only a little ahead.
MAX_UNPACED_ROWS = 64
PREFILL_SUBMISSIONS_IN_FLIGHT = 2

# MLX ends a command buffer at either limit. Despite its name, the second counts the inputs' elements, in units of 2^20.
# A layer has up to 2,700 such units (K-EXAONE 2.0 at 8 bits), and a submission has four layers.
WIDE_LIMITS = {"MLX_MAX_OPS_PER_BUFFER": 1000, "MLX_MAX_MB_PER_BUFFER": 16384}
NARROW_LIMIT = 50  # MLX's default for both limits on Max and Ultra chips, which the memory plan assumes
ALWAYS_WIDE_ROWS = 8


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


def past_rows(spans: Sequence[Span], layer: int) -> Arrays:
    """The window before the rows, for QK-norm to extend, if they are one sequence's short span. Otherwise nothing.

    A window that is still filling has a new shape at every step, which a compiled block would trace anew.
    """
    span = spans[0]
    cache = span.caches[layer]
    is_one_short_span = len(spans) == 1 and span.rows <= MAX_SHORT_ROWS
    if is_one_short_span and isinstance(cache, WindowCache) and span.position >= cache.window:
        return [swap_rows_and_time(array) for array in cache.before(span.position)]
    return []


def attend(spans: Sequence[Span], layer: int, qkv: Arrays) -> mx.array:
    """Store each span's keys and values in its cache, and return the attention output of every row."""
    queries, keys, _ = qkv
    if len(keys) > len(queries):  # they begin with `past_rows`
        return _attend_in_extended_window(spans[0], layer, qkv)
    if len(spans) == 1:
        return _attend_alone(spans[0], layer, qkv)
    groups = _groups(spans, layer)
    parts = split_rows(qkv, [len(group) * group[0].rows for group in groups])
    outputs: Arrays = []
    for group, part in zip(groups, parts, strict=True):
        if outputs and _unpacks_cache(group[0], layer):
            part = mx.depends(part, outputs[-1:])  # or MLX unpacks every span's cache before it attends to any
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


def _unpacks_cache(span: Span, layer: int) -> bool:
    cache = span.caches[layer]
    return not isinstance(cache, WindowCache) and cache.format is not None and span.rows >= FULL_KERNEL_ROWS


def _groups(spans: Sequence[Span], layer: int) -> list[list[Span]]:
    """Short spans of one length, each after a full window, all have one shape, so one call can serve them.

    Single rows need no full window, since a simple mask hides the padding.
    """

    def shape(span: Span) -> object:
        cache = span.caches[layer]
        if not isinstance(cache, WindowCache) or span.rows >= FULL_KERNEL_ROWS:
            return cache
        least_position = 1 if span.rows == 1 else cache.window
        return span.rows if span.position >= least_position else cache

    return [list(group) for _, group in groupby(spans, shape)]


def _attend_in_extended_window(span: Span, layer: int, qkv: Arrays) -> mx.array:
    queries, *seen = qkv
    cache = cast(WindowCache, span.caches[layer])
    cache.hold([swap_rows_and_time(array) for array in seen], span.position + span.rows)
    if span.rows == 1:
        return causal_attention(queries, cache.arrays, None)
    return sliding_attention(queries, seen, cache.window)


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
    positions, window = [span.position for span in spans], caches[0].window
    seen = extend_full_windows(caches, new, positions)
    if min(positions) < window - 1:
        return padded_attention(queries, seen, positions)
    output = causal_attention(queries, seen, window)
    return output if rows == 1 else output.swapaxes(1, 2).reshape(output_shape)


class Runner:
    def __init__(self, model: Model) -> None:
        self._model = _compiled_model(model)
        trunk_submissions = len(range(FIRST_SUBMISSION, len(model.blocks), LAYERS_PER_SUBMISSION))
        # The latest submissions: one fewer than a whole pass makes. The next submission writes to KV buffers that were
        # last read one submission before the oldest of these. Once the oldest is done, MLX has let go of those buffers.
        self._recent: deque[mx.array] = deque(maxlen=max(1, trunk_submissions))
        self._token = mx.array(0)

    def trunk(self, tokens: mx.array, spans: Sequence[Span], wanted: mx.array | None = None) -> mx.array:
        """The final hidden states of all rows, or the `wanted`. The device starts while later layers are built."""

        def submit_and_attend(layer: int, qkv: Arrays) -> mx.array:
            if layer % LAYERS_PER_SUBMISSION == FIRST_SUBMISSION:
                self.submit(qkv, spans)
            return attend(spans, layer, qkv)

        return self._model(tokens, positions_of(spans), submit_and_attend, wanted, partial(past_rows, spans))

    def mtp(self, next_tokens: mx.array, hidden: mx.array, spans: Sequence[Span]) -> mx.array:
        assert self._model.mtp
        embedded = self._model.embedding.rows(next_tokens)
        return self._model.mtp(embedded, hidden, positions_of(spans), partial(attend, spans, MTP_LAYER))

    def fill_mtp_cache(self, next_tokens: mx.array, hidden: mx.array, spans: Sequence[Span]) -> None:
        assert self._model.mtp
        embedded = self._model.embedding.rows(next_tokens)
        store_kv(spans, MTP_LAYER, self._model.mtp.keys_and_values(embedded, hidden, positions_of(spans)))

    def submit(self, arrays: Arrays, spans: Sequence[Span]) -> mx.array:
        """Give the device the next part of a pass. Evaluating the result waits for that part, and no later one."""
        if _is_long(spans) and len(self._recent) == self._recent.maxlen:
            mx.eval(self._recent[0])  # the device still has nearly a whole pass queued
        rows = sum(span.rows for span in spans)
        if rows > MAX_UNPACED_ROWS and len(self._recent) >= PREFILL_SUBMISSIONS_IN_FLIGHT:
            mx.eval(self._recent[-PREFILL_SUBMISSIONS_IN_FLIGHT])
        finished = mx.depends(self._token, arrays)
        with command_buffers_for(spans):
            mx.async_eval(finished)
        self._recent.append(finished)
        return finished

    def submit_draft(self, tokens: mx.array, spans: Sequence[Span]) -> None:
        """Each draft of a chain writes to the buffer that the one before it reads."""
        if _is_long(spans):
            mx.synchronize()
        with command_buffers_for(spans):
            mx.async_eval(tokens)


def command_buffers_for(spans: Sequence[Span]) -> AbstractContextManager[object]:
    """Sizes Metal's command buffers for a pass. MLX reads the limits within `eval` and `async_eval`, for this thread.

    At MLX's defaults every expert gather ends a command buffer, which slows a short pass. But temporaries last until
    their command buffer is done, so wide buffers would take a long pass gigabytes beyond the memory plan.
    """
    # The user's values come first. `mx.config.get` cannot tell them: it makes its fallback the process's value.
    limits = {name: int(os.environ.get(name) or wide) for name, wide in WIDE_LIMITS.items()}
    if not _has_few_temporaries(spans):
        limits = {name: min(limit, NARROW_LIMIT) for name, limit in limits.items()}
    if sys.platform != "darwin":  # CUDA reads the same names, for its graphs
        limits = {}
    return mx.config.scoped_update(**limits)


def _has_few_temporaries(spans: Sequence[Span]) -> bool:
    """Attention makes the large ones: partial sums for each sequence, and scores or a whole copy for quantized KV."""
    rows = sum(span.rows for span in spans)
    if rows <= ALWAYS_WIDE_ROWS:
        return True
    is_quantized = any(isinstance(cache, GlobalCache) and cache.format for cache in spans[0].caches)
    return rows <= MAX_SHORT_ROWS and len(spans) == 1 and not is_quantized


def _is_long(spans: Sequence[Span]) -> bool:
    return sum(span.position for span in spans) >= LONG_CONTEXT


def _compiled_model(model: Model) -> Model:
    """A shallow copy. A module that held its own compiled methods would be a cycle, and outlive `close`."""
    twin = copy.copy(model)
    twin.embedding = _compiled(model.embedding, "rows")
    twin.blocks = [_compiled_block(block) for block in model.blocks]
    if model.mtp:
        twin.mtp = _compiled(model.mtp, "combine")
        twin.mtp.block = _compiled_block(model.mtp.block)
    return twin


def _compiled_block(block: Block) -> Block:
    if not block.reads_back:
        return _compiled(block, "before_attention", "after_attention")
    twin = _compiled(block, "before_attention")
    twin.mlp = _compiled(twin.mlp, "router", "shared") if twin.mlp.shared else _compiled(twin.mlp, "router")
    return twin


def _compiled(module: Any, *methods: str) -> Any:
    twin = copy.copy(module)
    for name in methods:
        setattr(twin, name, _compiled_when_short(getattr(module, name)))
    return twin


def _compiled_when_short(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = mx.compile(function)

    def call(x: mx.array, *rest: mx.array | None) -> Any:
        if x.shape[0] <= MAX_SHORT_ROWS:
            return compiled(x, *rest)
        return function(x, *rest)

    return call
