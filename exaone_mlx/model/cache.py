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
MIN_GROWTH = 256


class WindowCache:
    """Immutable arrays in time order: the last pass's rows and the window before them."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.arrays: Arrays = []
        self.start = 0  # the position of the first entry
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
    """`extend` each cache, where row i of `new` is cache i's. Returns the windows as rows of one array."""
    stack, members = caches[0].stack, list(enumerate(zip(caches, positions, strict=True)))
    kept = positions[0] - caches[0].start
    in_step = (c.stack is stack and c.row == row and at - c.start == kept for row, (c, at) in members)
    if stack and len(stack[0]) == len(caches) and all(in_step):  # the same batch, and all have moved on alike
        past = [array[:, :, kept - caches[0].window + 1 : kept] for array in stack]
    else:
        own = (cache.before(position) for _, (cache, position) in members)
        past = [mx.concatenate(list(arrays)) for arrays in zip(*own, strict=True)]
    stack = [mx.concatenate(list(pair), axis=2) for pair in zip(past, new, strict=True)]
    keys, values = (mx.split(array, len(caches)) for array in stack)
    for row, (cache, position) in members:
        cache.hold([keys[row], values[row]], position + new[0].shape[2])
        cache.stack, cache.row = stack, row
    return stack


class GlobalCache:
    """Buffers that are written in place, and grow geometrically so that copying stays linear."""

    def __init__(self, format: Format | None, expected: int) -> None:
        self.format = format
        self.expected = expected
        self.arrays: Arrays = []

    def between(self, start: int, end: int) -> Arrays:
        return [array[:, :, start:end] for array in self.arrays]

    def write(self, new: Arrays, position: int) -> None:
        end = position + new[0].shape[2]
        if not self.arrays or end > self.arrays[0].shape[2]:
            size = max(end, self.expected)
            size += max(MIN_GROWTH, size // 16)
            blank = [mx.zeros((*array.shape[:2], size - position, array.shape[3]), array.dtype) for array in new]
            if position:
                blank = [
                    mx.concatenate(list(pair), axis=2) for pair in zip(self.between(0, position), blank, strict=True)
                ]
            self.arrays = blank
        for array, added in zip(self.arrays, new, strict=True):
            array[:, :, position:end] = added

    def extend(self, new: Arrays, position: int) -> Arrays:
        if self.format:
            new = [part for array in new for part in mx.quantize(array, self.format.group_size, self.format.bits)]
        self.write(new, position)
        return self.between(0, position + new[0].shape[2])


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
        return Format(self.kv_bits, min(64, self.config.head_dim)) if self.kv_bits else None

    @property
    def windows(self) -> list[int | None]:
        # A window as long as the context never slides, and a global cache is cheaper to extend.
        return [s.window if s.window and s.window < self.config.context_length else None for s in self.specs]

    @property
    def bytes_per_token(self) -> int:
        packed = self.format
        width = packed.bits / 8 + 2 * self.itemsize / packed.group_size if packed else self.itemsize
        return int(self.windows.count(None) * 2 * self.config.kv_heads * self.config.head_dim * width)

    @property
    def window_bytes(self) -> int:
        return sum(filter(None, self.windows)) * 2 * self.config.kv_heads * self.config.head_dim * self.itemsize

    def bytes_for(self, tokens: int) -> int:
        return self.window_bytes + (tokens + max(MIN_GROWTH, tokens // 16)) * self.bytes_per_token

    def tokens_in(self, size: int) -> int:
        """The longest sequence whose caches fit in `size` bytes."""
        slots = (size - self.window_bytes) // max(1, self.bytes_per_token)
        return max(0, min(self.config.context_length, slots - MIN_GROWTH, slots * 16 // 17))


class Cache:
    """All layers of one sequence; the MTP layer's comes last. Entries below `length` are final."""

    def __init__(self, layout: CacheLayout, expected: int = 0) -> None:
        self.length = 0
        self.layers: list[LayerCache] = [
            WindowCache(window) if window else GlobalCache(layout.format, expected) for window in layout.windows
        ]
