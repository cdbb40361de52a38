"""Keys and values of one sequence.

A layer's cache has no length of its own: each pass says at which position its rows go, and whatever
lay there or beyond is forgotten. So rejecting drafts is lowering one integer, `Cache.length`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ..config import Config, LayerSpec
from .linear import Format

Arrays = list[mx.array]  # [keys, values], each [1, heads, time, width]; three arrays apiece if quantized
KV_GROUP_SIZE = 64


class WindowCache:
    """Immutable arrays in time order: the last pass's rows and the window before them."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.arrays: Arrays = []
        self.start = 0  # the position of the first entry, which is below 0 if that is padding
        self.stack: Arrays = []  # the windows of a whole batch, if this one is its `row`
        self.row = 0

    def before(self, position: int) -> Arrays:
        """The entries that a token at `position` can see."""
        first = max(0, position - self.window + 1)
        return [array[:, :, first - self.start : position - self.start] for array in self.arrays]

    def hold(self, arrays: Arrays, end: int) -> None:
        self.arrays, self.start, self.stack = arrays, end - arrays[0].shape[2], []

    def extend(self, new: Arrays, position: int) -> Arrays:
        end = position + new[0].shape[2]
        if position:
            arrays = [mx.concatenate(list(pair), axis=2) for pair in zip(self.before(position), new, strict=True)]
        else:
            # Keys and values are slices of the whole projection, and would keep the queries alive too.
            arrays = [mx.contiguous(array) for array in new]
        self.hold(arrays, end)
        return arrays


def extend_full_windows(caches: Sequence[WindowCache], new: Arrays, positions: Sequence[int]) -> Arrays:
    """`extend` each cache, where row i of `new` is cache i's. Returns the windows as rows of one array.

    A window that is still filling is made full with zeros, at the positions before 0.
    """
    past = _stacked_windows(caches, positions)
    stack = [mx.concatenate(list(pair), axis=2) for pair in zip(past, new, strict=True)]
    keys, values = (mx.split(array, len(caches)) for array in stack)
    for row, (cache, position) in enumerate(zip(caches, positions, strict=True)):
        cache.hold([keys[row], values[row]], position + new[0].shape[2])
        cache.stack, cache.row = stack, row
    return stack


def _stacked_windows(caches: Sequence[WindowCache], positions: Sequence[int]) -> Arrays:
    """The last pass's stack serves again if the batch is the same, and all of it has moved on alike."""
    first = caches[0]
    kept = positions[0] - first.start
    same_batch = bool(first.stack) and len(first.stack[0]) == len(caches)
    if same_batch and all(
        cache.stack is first.stack and cache.row == row and position - cache.start == kept
        for row, (cache, position) in enumerate(zip(caches, positions, strict=True))
    ):
        return [array[:, :, kept - first.window + 1 : kept] for array in first.stack]
    windows = [cache.before(position) for cache, position in zip(caches, positions, strict=True)]
    full = [[_padded(array, first.window - 1) for array in window] for window in windows]
    return [mx.concatenate(list(arrays)) for arrays in zip(*full, strict=True)]


def _padded(array: mx.array, tokens: int) -> mx.array:
    missing = tokens - array.shape[2]
    return mx.concatenate([_blank(array, missing), array], axis=2) if missing else array


class GlobalCache:
    """Buffers for `capacity` tokens, which are made at the first write and written in place."""

    def __init__(self, format: Format | None, capacity: int) -> None:
        self.format = format
        self.capacity = capacity
        self.arrays: Arrays = []

    def between(self, start: int, end: int) -> Arrays:
        return [array[:, :, start:end] for array in self.arrays]

    def write(self, new: Arrays, position: int) -> None:
        end = position + new[0].shape[2]
        assert end <= self.capacity, "the cache manager reserves room before a pass"
        if not self.arrays:
            self.arrays = [_blank(array, self.capacity) for array in new]
        for array, added in zip(self.arrays, new, strict=True):
            array[:, :, position:end] = added

    def extend(self, new: Arrays, position: int) -> Arrays:
        if self.format:
            new = [part for array in new for part in mx.quantize(array, self.format.group_size, self.format.bits)]
        self.write(new, position)
        return self.between(0, position + new[0].shape[2])


def buffer_of(pieces: Arrays, capacity: int) -> mx.array:
    """The pieces end to end, and then room. Evaluated now, so the pieces are freed before the next buffer is made."""
    room = capacity - sum(piece.shape[2] for piece in pieces)
    buffer = mx.concatenate([*pieces, _blank(pieces[0], room)], axis=2)
    mx.eval(buffer)
    return buffer


def _blank(like: mx.array, tokens: int) -> mx.array:
    batch, heads, _, width = like.shape
    return mx.broadcast_to(mx.array(0, like.dtype), (batch, heads, tokens, width))


LayerCache = WindowCache | GlobalCache


@dataclass(frozen=True)
class CacheLayout:
    """What a model's caches hold, and so what they cost."""

    config: Config
    specs: tuple[LayerSpec, ...]
    itemsize: int
    kv_bits: int | None = None

    @property
    def format(self) -> Format | None:
        return Format(self.kv_bits, min(KV_GROUP_SIZE, self.config.head_dim)) if self.kv_bits else None

    @property
    def windows(self) -> list[int | None]:
        """Each layer's window; None for a global layer."""
        windows: list[int | None] = []
        for spec in self.specs:
            # A window as long as the context never slides, and a global cache is cheaper to extend.
            slides = spec.window and spec.window < self.config.context_length
            windows.append(spec.window if slides else None)
        return windows

    @property
    def values_per_entry(self) -> int:
        """One token's keys and values in one layer."""
        return 2 * self.config.kv_heads * self.config.head_dim

    @property
    def bytes_per_token(self) -> int:
        """In all the global layers."""
        bytes_per_value: float = self.itemsize
        if format := self.format:
            scale_and_bias = 2 * self.itemsize
            bytes_per_value = format.bits / 8 + scale_and_bias / format.group_size
        return int(self.windows.count(None) * self.values_per_entry * bytes_per_value)

    @property
    def arrays_per_layer(self) -> int:
        """Of a global layer. Quantized keys and values have scales and biases."""
        return 6 if self.format else 2

    @property
    def window_bytes(self) -> int:
        return sum(filter(None, self.windows)) * self.values_per_entry * self.itemsize

    def bytes_for(self, capacity: int) -> int:
        return self.window_bytes + capacity * self.bytes_per_token


class Cache:
    """All layers of one sequence; the MTP layer's comes last. Entries below `length` are final."""

    def __init__(self, layout: CacheLayout, capacity: int) -> None:
        self.length = 0
        self.capacity = capacity
        self.layers: list[LayerCache] = []
        for window in layout.windows:
            self.layers.append(WindowCache(window) if window else GlobalCache(layout.format, capacity))
        self.window_layers = [layer for layer in self.layers if isinstance(layer, WindowCache)]
        self.global_layers = [layer for layer in self.layers if isinstance(layer, GlobalCache)]

    def resize(self, capacity: int) -> None:
        """One array at a time, so that only one is ever held twice."""
        self.capacity = capacity
        for layer in self.global_layers:
            layer.capacity = capacity
            for i in range(len(layer.arrays)):
                layer.arrays[i] = buffer_of([layer.arrays[i][:, :, :capacity]], capacity)

    def free_windows(self) -> None:
        for window in self.window_layers:
            window.arrays, window.stack = [], []

    def free(self) -> None:
        self.free_windows()
        for layer in self.global_layers:
            layer.arrays = []

    def windows_at(self, position: int) -> list[Arrays]:
        """Copies, since a slice would keep its whole pass alive. `position` must lie within the last pass."""
        return [[mx.contiguous(array) for array in layer.before(position)] for layer in self.window_layers]

    def hold_windows(self, windows: list[Arrays], position: int) -> None:
        for layer, arrays in zip(self.window_layers, windows, strict=True):
            layer.hold(arrays, position)
