"""Owns the memory for keys and values: the running sequences' caches, and the prefixes that are kept."""

import bisect
from concurrent.futures import wait

import mlx.core as mx

from ...memory_plan import MemoryPlan
from ...model.cache import Arrays, Cache
from ..disk.tier import DiskTier
from ..sequence import Phase, Sequence
from .prefixes import PrefixTree

MIN_GROWTH = 256  # tokens
GROWTH_SHARE = 1 / 16  # a long cache grows by this much, so that the time spent on copying it stays linear
MIN_DIVERGENCE = 32  # a snapshot where prompts diverge must save this many tokens
LAST_BOUNDARIES = 2  # the last message and the reply: where an edit or the next turn diverges
BOUNDARY_IS_NEAR = 8  # tokens from a prompt's end
MAX_ANSWER = 128  # a scored prompt can be resumed at any of its last so many tokens, where an answer may begin


class CacheManager:
    def __init__(
        self,
        plan: MemoryPlan,
        limit: int,
        prefix_capacity: int,
        boundaries: frozenset[int],  # the tokens that begin a message or its reasoning
        disk: DiskTier | None = None,
    ) -> None:
        self.layout, self.budget = plan.layout, plan.cache_bytes(limit)
        self.tree = PrefixTree(plan.layout, plan.snapshot_spacing)
        self.prefix_capacity, self.boundaries, self.disk = prefix_capacity, boundaries, disk
        self.reserved = 0  # bytes, by running sequences

    def look_up(self, sequence: Sequence) -> None:
        """Ask the disk what it has for a sequence that has begun to wait."""
        if disk := self._disk_for(sequence):
            sequence.disk_lookup = disk.find(list(sequence.tokens))

    def would_keep(self, tokens: int) -> bool:
        return self.layout.bytes_for(tokens) <= self.prefix_capacity

    def has_computed(self, tokens: list[int]) -> bool:
        return self.tree.match(tokens).diverges_at == len(tokens) - 1

    def can_admit(self, sequence: Sequence) -> bool:
        return self.reserved + self.layout.bytes_for(_roomy(sequence)) <= self.budget

    def admit(self, sequence: Sequence) -> None:
        """Give a sequence its cache, filled as far as any tier can. From the disk that takes a while."""
        cache = sequence.cache = Cache(self.layout, _roomy(sequence))
        self.reserved += self.layout.bytes_for(cache.capacity)
        match = self.tree.match(self._reusable_tokens(sequence))
        sequence.diverges_at = match.diverges_at
        sequence.on_disk = sequence.disk_lookup.result() if sequence.disk_lookup else 0
        if self.disk and sequence.on_disk > match.resumes_at:
            self.evict()
            sequence.loading = self.disk.restore(list(sequence.tokens), cache)
            sequence.phase = Phase.LOADING
            return
        if match.resumes_at:
            self.tree.claim(match, cache)
        self.evict()
        if match.resumes_at:
            self.tree.move_entries(cache)
        self.begin_prefill(sequence)

    def begin_prefill(self, sequence: Sequence) -> None:
        if sequence.loading:
            sequence.loading.result()
            sequence.loading, sequence.on_disk = None, sequence.cache.length
        sequence.last_snapshot = sequence.cache.length
        sequence.snapshot_points = self._snapshot_points(sequence)
        sequence.phase = Phase.PREFILL

    def expect_forks(self, sequence: Sequence, positions: set[int]) -> None:
        """Other prompts wait to resume from this one at these positions, which it has yet to compute."""
        sequence.snapshot_points = sorted({*sequence.snapshot_points, *positions})

    def needs_to_grow(self, sequence: Sequence) -> bool:
        return sequence.cache.capacity < sequence.next_length

    def grow(self, sequence: Sequence) -> bool:
        """False if the other running sequences leave no room. No pass may be in flight."""
        cache = sequence.cache
        added = (_roomy(sequence) - cache.capacity) * self.layout.bytes_per_token
        if self.reserved + added > self.budget:
            return False
        self.reserved += added
        self.evict()
        cache.grow(_roomy(sequence))
        return True

    def after_prefill(self, sequence: Sequence, chunk_start: int) -> None:
        """Take the snapshots that lie in the chunk just launched, and then keep only its last window."""
        cache, points = sequence.cache, sequence.snapshot_points
        answer = _possible_answer(sequence, chunk_start)
        if answer and answer.stop not in points:
            bisect.insort(points, answer.stop)
        while points and points[0] <= cache.length:
            position = points.pop(0)
            rewind = 0
            if answer and answer.start < position <= answer.stop:
                rewind = position - max(answer.start, sequence.last_snapshot)
            self._snapshot(sequence, position, rewind)
        if sequence.pending is None:  # it may wait many passes for its next chunk
            windows = cache.windows_at(cache.length)
            cache.hold_windows(windows, cache.length)
            mx.async_eval(windows)

    def after_decode(self, sequence: Sequence) -> None:
        """A long reply gets snapshots too, so that it can be evicted, and written to disk, a piece at a time."""
        if sequence.computed // self.tree.spacing > sequence.last_snapshot // self.tree.spacing:
            self._snapshot(sequence, sequence.computed)

    def release(self, sequence: Sequence, keep: bool = True) -> None:
        """The sequence's cache becomes a prefix: without `keep`, only as far as its last snapshot."""
        cache = sequence.cache
        if sequence.loading:
            wait([sequence.loading])
            sequence.loading = None
        elif keep and sequence.computed > sequence.last_snapshot:
            self._snapshot(sequence, sequence.computed, evict=False)
        self.tree.release(cache)
        self.reserved -= self.layout.bytes_for(cache.capacity)
        self.evict()

    def evict(self, extra: int = 0) -> None:
        """Drop prefixes until they fit beside the running sequences, and `extra` bytes."""
        room = min(self.prefix_capacity, self.budget - self.reserved - extra)
        while self.tree.size > room and self.tree.evict():
            pass

    def _disk_for(self, sequence: Sequence) -> DiskTier | None:
        """The folder holds no log-probabilities, and a benchmark's prompts would push the conversations out of it."""
        return None if sequence.request.scores_prompt else self.disk

    def _reusable_tokens(self, sequence: Sequence) -> list[int]:
        """A prompt that is scored takes what log-probabilities the tree has, and can skip only those tokens."""
        if sequence.unscored:
            known = self.tree.known_logprobs(sequence.request.prompt, sequence.request.top_logprobs or 0)
            sequence.add_prompt_logprobs(known[sequence.unscored.start :])
        if sequence.unscored:
            return sequence.tokens[: sequence.unscored.start + 1]
        return sequence.tokens

    def _snapshot(self, sequence: Sequence, position: int, rewind: int = 0, evict: bool = True) -> None:
        cache, tokens = sequence.cache, sequence.tokens[: position + 1]
        sequence.last_snapshot = position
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
            disk.save(tokens, cache, min(sequence.on_disk, position), windows)
            sequence.on_disk = position

    def _snapshot_points(self, sequence: Sequence) -> list[int]:
        """The positions, still to be computed, at which later prompts are likely to resume."""
        prompt, start = sequence.request.prompt, sequence.cache.length
        last = len(prompt) - 1
        points = list(range(0, len(sequence.tokens), self.tree.spacing))
        boundaries = [position for position in range(start, last + 1) if prompt[position] in self.boundaries]
        points += boundaries[-LAST_BOUNDARIES:]
        if not boundaries or boundaries[-1] <= last - BOUNDARY_IS_NEAR:
            points.append(last)  # for the same prompt again
        if sequence.diverges_at >= start + MIN_DIVERGENCE:
            points.append(sequence.diverges_at)
        return sorted({point for point in points if point > start})


def _possible_answer(sequence: Sequence, chunk_start: int) -> range:
    """The part of the chunk just launched that lies near the end of a scored prompt."""
    if not sequence.request.scores_prompt:
        return range(0)
    last = len(sequence.request.prompt) - 1
    return range(max(chunk_start, last - MAX_ANSWER), min(sequence.cache.length, last))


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
