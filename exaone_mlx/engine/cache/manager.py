"""Owns the memory for keys and values: the running sequences' caches, and the prefixes that are kept."""

import bisect
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx

from ...machine.plan import MemoryPlan
from ...model.cache import Arrays, Cache
from ...model.runner import LONG_CONTEXT
from ..sequence import Phase, Sequence
from .disk import DiskTier
from .prefixes import Match, PrefixTree

MIN_GROWTH = 256  # tokens
GROWTH_SHARE = 1 / 16  # a long cache grows by this much, so that the time spent on copying it stays linear
MIN_DIVERGENCE = 32  # a snapshot where prompts diverge must save this many tokens
LAST_BOUNDARIES = 2  # the last message and the reply: where an edit or the next turn diverges
BOUNDARY_IS_NEAR = 8  # tokens from a prompt's end
MAX_PREFIX_BUFFERS = 300_000  # Metal allows a process 499,000, and short chats take about 5,900 for each GiB


@dataclass
class Handle:
    """The manager's record of a sequence, from when it joins the queue until it ends or is preempted."""

    disk_lookup: Future[int] | None
    loading: Future[None] | None = None  # while the disk's thread fills the cache
    on_disk: int = 0  # the disk has the entries before this position
    diverges_at: int = 0  # the last position that the sequence has in common with any prefix in memory
    last_snapshot: int = 0
    snapshot_points: list[int] = field(default_factory=list)


class CacheManager:
    def __init__(
        self,
        plan: MemoryPlan,
        limit: int,
        prefix_capacity: int,
        boundaries: frozenset[int],  # the tokens that begin a message or its reasoning
        disk: DiskTier | None = None,
        on_use: Callable[[int], None] = lambda _: None,  # is told the bytes of all caches, before they are allocated
        older_capacity: int | None = None,  # for prefixes other than the latest conversations', if that is limited
    ) -> None:
        self.layout, self.budget = plan.layout, plan.cache_bytes(limit)
        self.tree = PrefixTree(plan.layout, plan.snapshot_spacing)
        self.prefix_capacity, self.boundaries, self.disk = prefix_capacity, boundaries, disk
        self.reserved = 0  # bytes, by running sequences
        self._handles: dict[Sequence, Handle] = {}
        self._on_use, self._older_capacity = on_use, older_capacity

    def look_up(self, sequence: Sequence) -> None:
        """Ask the disk what it has for a sequence that has begun to wait."""
        disk = self._disk_for(sequence)
        self._handles[sequence] = Handle(disk.find(list(sequence.tokens)) if disk else None)

    def is_looking_up(self, sequence: Sequence) -> bool:
        lookup = self._handles[sequence].disk_lookup
        return lookup is not None and not lookup.done()

    def has_loaded(self, sequence: Sequence) -> bool:
        loading = self._handles[sequence].loading
        return loading is not None and loading.done()

    def forget(self, sequence: Sequence) -> None:
        del self._handles[sequence]

    def would_keep(self, tokens: int) -> bool:
        return self.layout.bytes_for(tokens) <= self.prefix_capacity

    def has_computed(self, tokens: list[int]) -> bool:
        return self.tree.match(tokens).diverges_at == len(tokens) - 1

    def can_admit(self, sequence: Sequence) -> bool:
        return self._has_room_for(_roomy(sequence))

    def admit(self, sequence: Sequence, reusable: int) -> None:
        """Give a sequence its cache, with up to `reusable` tokens filled in. From the disk, that takes a while."""
        handle = self._handles[sequence]
        tokens = sequence.tokens[: reusable + 1]
        match = self.tree.match(tokens)
        handle.diverges_at = match.diverges_at
        handle.on_disk = handle.disk_lookup.result() if handle.disk_lookup else 0
        cache = sequence.cache = Cache(self.layout, self._first_capacity(sequence, match))
        self.reserved += self.layout.bytes_for(cache.capacity)
        make_room = partial(self._make_room_for, cache.capacity)
        if self.disk and handle.on_disk > match.resumes_at:
            make_room()
            handle.loading = self.disk.restore(tokens, cache)
            sequence.phase = Phase.LOADING
            return
        if match.resumes_at:
            self.tree.resume(match, cache, make_room)
        else:
            make_room()
        self.begin_prefill(sequence)

    def begin_prefill(self, sequence: Sequence) -> None:
        handle = self._handles[sequence]
        if handle.loading:
            handle.loading.result()
            handle.loading, handle.on_disk = None, sequence.cache.length
        handle.last_snapshot = sequence.cache.length
        handle.snapshot_points = self._snapshot_points(sequence, handle.diverges_at)
        sequence.phase = Phase.PREFILL

    def needs_to_grow(self, sequence: Sequence) -> bool:
        return sequence.cache.capacity < sequence.next_length

    def grow(self, sequence: Sequence) -> bool:
        """False if the other running sequences leave no room. No pass may be in flight."""
        cache = sequence.cache
        added = (_roomy(sequence) - cache.capacity) * self.layout.bytes_per_token
        if self.reserved + added > self.budget:
            return False
        self.reserved += added
        self._make_room_for(_roomy(sequence))
        cache.resize(_roomy(sequence))
        return True

    def after_prefill(self, sequence: Sequence, chunk_start: int) -> None:
        """Take the snapshots that lie in the chunk just launched, and then keep only its last window."""
        handle = self._handles[sequence]
        cache, points = sequence.cache, handle.snapshot_points
        ending = _rewindable(sequence, chunk_start)
        if ending and ending.stop not in points:
            bisect.insort(points, ending.stop)
        while points and points[0] <= cache.length:
            position = points.pop(0)
            rewind = 0
            if ending and ending.start < position <= ending.stop:
                rewind = position - max(ending.start, handle.last_snapshot)
            self._snapshot(sequence, position, rewind)
        if sequence.pending is None:  # it may wait many passes for its next chunk
            windows = cache.windows_at(cache.length)
            cache.hold_windows(windows, cache.length)
            mx.async_eval(windows)

    def after_decode(self, sequence: Sequence) -> None:
        """A long reply gets snapshots too, so that it can be evicted, and written to disk, a piece at a time."""
        if sequence.computed // self.tree.spacing > self._handles[sequence].last_snapshot // self.tree.spacing:
            self._snapshot(sequence, sequence.computed)

    def release(self, sequence: Sequence, keep: bool = True) -> None:
        """The sequence's cache becomes a prefix: without `keep`, only as far as its last snapshot."""
        handle = self._handles[sequence]
        if handle.loading:
            wait([handle.loading])
        elif keep and sequence.computed > handle.last_snapshot:
            self._snapshot(sequence, sequence.computed, evict=False)
        self.tree.release(sequence.cache)
        self.reserved -= self.layout.bytes_for(sequence.cache.capacity)
        self.forget(sequence)
        self.evict()

    def evict(self, extra: int = 0) -> None:
        """Drop prefixes until they fit beside the running sequences, and `extra` bytes."""
        if self._older_capacity is not None:
            self.tree.trim_older(self._older_capacity)
        room = min(self.prefix_capacity, self.budget - self.reserved - extra)
        while self.tree.size > room or self.tree.buffers > MAX_PREFIX_BUFFERS:
            if not self.tree.evict():
                break
        self._on_use(self.reserved + self.tree.size + extra)

    def _make_room_for(self, capacity: int) -> None:
        """Before buffers are allocated for a cache whose bytes have been reserved."""
        self.evict()
        if capacity >= LONG_CONTEXT:
            # MLX would reuse the freed buffers of a slightly larger cache. It cannot write in place to a buffer that is
            # over 16 KB too large, and so would copy the whole cache, at worst at every step.
            mx.clear_cache()

    def _has_room_for(self, capacity: int) -> bool:
        return self.reserved + self.layout.bytes_for(capacity) <= self.budget

    def _first_capacity(self, sequence: Sequence, match: Match) -> int:
        """Buffers that are taken over keep their size while that will do, since resizing copies them."""
        idle = self.tree.idle_cache_for(match)
        if idle and idle.capacity >= sequence.next_length and self._has_room_for(idle.capacity):
            return idle.capacity
        return _roomy(sequence)

    def _disk_for(self, sequence: Sequence) -> DiskTier | None:
        return self.disk if sequence.request.is_continued else None

    def _snapshot(self, sequence: Sequence, position: int, rewind: int = 0, evict: bool = True) -> None:
        handle, cache, tokens = self._handles[sequence], sequence.cache, sequence.tokens[: position + 1]
        handle.last_snapshot = position
        in_memory, disk = self.would_keep(position), self._disk_for(sequence)
        if not in_memory and not disk:
            return
        windows = _longer_windows(cache, position, rewind) if rewind else cache.windows_at(position)
        if in_memory:
            self.tree.snapshot(tokens, cache, windows, rewind)
        if evict:
            self.evict()
        mx.async_eval(windows)
        if disk:
            disk.save(tokens, cache, min(handle.on_disk, position), windows)
            handle.on_disk = position

    def _snapshot_points(self, sequence: Sequence, diverges_at: int) -> list[int]:
        """The positions, still to be computed, at which later prompts are likely to resume."""
        prompt, start = sequence.request.prompt, sequence.cache.length
        last = len(prompt) - 1
        points = [*range(0, len(sequence.tokens), self.tree.spacing), *sequence.request.snapshots]
        boundaries = [position for position in range(start, last + 1) if prompt[position] in self.boundaries]
        points += boundaries[-LAST_BOUNDARIES:]
        if not boundaries or boundaries[-1] <= last - BOUNDARY_IS_NEAR:
            points.append(last)  # for the same prompt again
        if diverges_at >= start + MIN_DIVERGENCE:
            points.append(diverges_at)
        return sorted({point for point in points if point > start})


def _rewindable(sequence: Sequence, chunk_start: int) -> range:
    """The part of the chunk just launched that lies within the request's `rewind` of its prompt's end."""
    last = len(sequence.request.prompt) - 1
    return range(max(chunk_start, last - sequence.request.rewind), min(sequence.cache.length, last))


def _longer_windows(cache: Cache, position: int, rewind: int) -> list[Arrays]:
    """As `Cache.windows_at`, with what the `rewind` positions before `position` can see as well."""
    windows = []
    for layer in cache.window_layers:
        first = max(0, position - rewind - layer.window + 1)
        span = slice(first - layer.start, position - layer.start)
        windows.append([mx.contiguous(array[:, :, span]) for array in layer.arrays])
    return windows


def _roomy(sequence: Sequence) -> int:
    """A capacity that will last for a while, and is no more than the sequence can ever use."""
    needed = sequence.next_length
    return min(needed + max(MIN_GROWTH, int(GROWTH_SHARE * needed)), sequence.max_length)
