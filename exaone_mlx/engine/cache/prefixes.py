"""Prefixes that have been computed, as a radix tree in memory.

While a cache has a node's entries in its buffers, the node has none of its own and only names that cache as a holder.
A cache stays whole, as an idle holder, after its sequence has ended, so that the conversation's next turn can write on
in the same buffers. When an idle cache has to go, it is taken apart: its nodes get copies of their entries.
"""

import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...model.cache import Arrays, Cache, CacheLayout
from ..request import Logprob
from .nodes import Node, branch, gather, is_filled, scatter

RECENT_SNAPSHOTS = 4  # on a path, these are kept however close together they are
IDLE_CACHES = 2  # an agent's short request on the side must not displace its conversation


class Match(NamedTuple):
    node: Node  # the last snapshot on the way; the root if there is none
    resumes_at: int  # the node's end, or earlier if its snapshot can be rewound
    diverges_at: int  # the last position that the prompt has in common with any path


class Snapshot(NamedTuple):
    node: Node
    worth: float


class PrefixTree:
    def __init__(self, layout: CacheLayout, spacing: int) -> None:
        self.layout, self.spacing = layout, spacing
        self._entry_arrays = layout.windows.count(None) * layout.arrays_per_layer
        self.root = Node(np.zeros(1, np.uint32), 0)
        self.size = 0  # bytes that the tree alone keeps in memory
        self.buffers = 0  # the arrays that its nodes own
        self._by_use: dict[Node, None] = {}  # least recently used first, and always a child before its parent
        self._tips: dict[Cache, Node] = {}  # the last node that each cache holds
        self._idle: list[Cache] = []  # oldest first

    def match(self, tokens: list[int]) -> Match:
        match = Match(self.root, 0, 0)
        for node, common_end in self._follow(np.array(tokens, np.uint32)):
            if node.resumes_at(common_end):
                match = Match(node, common_end, common_end)
            else:
                match = match._replace(diverges_at=common_end)
        return match

    def known_logprobs(self, tokens: list[int], top: int) -> list[Logprob]:
        """From the second of `tokens` on, as far as they are kept with at least `top` alternatives."""
        known: list[Logprob] = []
        for node, common_end in self._follow(np.array(tokens, np.uint32)):
            known += takewhile(lambda entry: len(entry.top) >= top, node.logprobs[: common_end - node.start])
            if len(known) < common_end:
                break
        return known

    def keep_logprobs(self, tokens: list[int], logprobs: list[Logprob]) -> None:
        """`logprobs` begin at the second of `tokens`. Only those that lie in a node are kept."""
        for node, common_end in self._follow(np.array(tokens[: len(logprobs) + 1], np.uint32)):
            node.logprobs[: common_end - node.start] = logprobs[node.start : common_end]

    def idle_cache_for(self, match: Match) -> Cache | None:
        """The idle cache whose buffers a prompt should take over, because it would reuse most of them."""
        for cache in reversed(self._idle):
            if cache in match.node.holders and _is_mostly_used(cache, match.resumes_at):
                return cache
        return None

    def resume(self, match: Match, cache: Cache, make_room: Callable[[], None]) -> None:
        """Start an empty cache at a snapshot. `make_room` is called once the path is safe from eviction."""
        idle, node = self.idle_cache_for(match), match.node
        if match.resumes_at < node.end:
            node = self._split(node, match.resumes_at, keep_entries=True)
        assert node.windows is not None
        cache.hold_windows(node.windows, node.end)
        cache.length = node.end
        self._hold(node, cache)
        if idle:
            self._take_over(idle, cache, make_room)
        else:
            make_room()
            gather(node.path(), cache, self.layout.arrays_per_layer)

    def snapshot(self, tokens: list[int], cache: Cache, windows: list[Arrays], rewind: int = 0) -> None:
        """Let prompts resume at the last of `tokens`, whose entries `cache` has, or up to `rewind` before it."""
        node = self._node_for(np.array(tokens, np.uint32))
        if node.windows is None or rewind >= node.rewind:
            node.windows, node.rewind = windows, rewind
        self._hold(node, cache)
        path = node.path()
        for each in path:
            each.entries = []
        self._thin(path)

    def release(self, cache: Cache) -> None:
        """The cache's sequence has ended. The cache stays as an idle holder, if the tree has a use for most of it."""
        cache.free_windows()
        tip = self._tips.setdefault(cache, self.root)
        self._touch(tip.path())
        self._merged([node for node in tip.path() if node.holders == [cache]])
        self._idle.append(cache)
        self.size += cache.capacity * self.layout.bytes_per_token
        if not _is_mostly_used(cache, tip.end):
            self._take_apart(cache)
        elif len(self._idle) > IDLE_CACHES:
            self._take_apart(self._idle[0])

    def clear(self) -> None:
        for cache in list(self._idle):
            self._let_go(cache)
            cache.free()
        self._tips.clear()
        for node in list(self.root.children.values()):
            self._remove(node)

    def evict(self) -> bool:
        """Free a little: the end of the oldest branch, or else the snapshot that a running sequence needs least."""
        idle_by_tip = {self._tips[cache]: cache for cache in self._idle}
        for node in self._by_use:
            if node in idle_by_tip:
                self._take_apart(idle_by_tip[node])
                return True
            if not node.holders:
                self._remove(node)
                return True
        snapshots = [snapshot for tip in self._tips.values() for snapshot in _snapshot_worths(tip)]
        if not snapshots:
            return False
        node = min(snapshots, key=lambda snapshot: snapshot.worth).node
        node.windows = None
        self._count(node)
        return True

    def trim_older(self, nbytes: int) -> None:
        """Keep at most `nbytes` of the prefixes that no running or idle cache holds."""
        held = self.size - sum(node.nbytes for node in self._by_use if not node.holders)  # with the idle caches
        while self.size - held > nbytes:
            self._remove(next(node for node in self._by_use if not node.holders))

    def _follow(self, tokens: np.ndarray) -> Iterator[tuple[Node, int]]:
        """The nodes that `tokens` enters, each with the last position that they have in common."""
        node = self.root
        while child := node.children.get(branch(tokens[node.end :])):
            own = tokens[node.end : child.end + 1]
            differing = np.flatnonzero(own != child.tokens[: len(own)])
            common_end = node.end + int(differing[0] if differing.size else len(own)) - 1
            yield child, common_end
            if common_end < child.end:
                return
            node = child

    def _node_for(self, tokens: np.ndarray) -> Node:
        """The node that ends at the last of `tokens`. It is made if need be, and then has no entries."""
        node, common_end = self.root, 0
        for entered in self._follow(tokens):
            node, common_end = entered
        if common_end < node.end:
            node = self._split(node, common_end, keep_entries=False)  # the caller's cache has them
        if node.end == len(tokens) - 1:
            return node
        child = Node(tokens[node.end :].copy(), len(tokens) - 1)
        node.adopt(child)
        return child

    def _split(self, node: Node, position: int, keep_entries: bool) -> Node:
        """Returns a new parent that ends at `position`. It has a snapshot if the node's can be rewound that far."""
        assert node.parent
        length = position - node.start
        upper = Node(node.tokens[: length + 1].copy(), position, holders=list(node.holders))
        node.parent.adopt(upper)
        node.tokens = node.tokens[length:].copy()
        upper.adopt(node)
        upper.logprobs, node.logprobs = node.logprobs[:length], node.logprobs[length:]
        if node.windows is not None and node.resumes_at(position):
            back = node.end - position
            upper.windows = [[mx.contiguous(array[:, :, :-back]) for array in layer] for layer in node.windows]
            upper.rewind = node.rewind - back
            mx.async_eval(upper.windows)
        for arrays in node.entries:
            kept: Arrays = []
            for part in range(len(arrays)):
                if keep_entries:
                    kept.append(mx.contiguous(arrays[part][:, :, :length]))
                arrays[part] = mx.contiguous(arrays[part][:, :, length:])
                mx.eval(arrays[part], kept)
            if keep_entries:
                upper.entries.append(kept)
        self._count(node)
        return upper

    def _hold(self, tip: Node, cache: Cache) -> None:
        self._tips[cache] = tip
        path = tip.path()
        for node in path:
            if cache not in node.holders:
                node.holders.append(cache)
            self._count(node)
        self._touch(path)

    def _touch(self, path: list[Node]) -> None:
        for node in reversed(path):
            self._by_use.pop(node, None)
            self._by_use[node] = None

    def _thin(self, path: list[Node]) -> None:
        """An older snapshot stays only at a fork, or where it saves enough tokens to be worth its memory."""
        snapshots = [node for node in path if node.windows is not None]
        last_kept = 0
        for node in snapshots[:-RECENT_SNAPSHOTS]:
            is_fork = len(node.children) > 1
            if is_fork or node.end // self.spacing > last_kept // self.spacing:
                last_kept = node.end
            else:
                node.windows = None
                self._count(node)

    def _merged(self, path: list[Node]) -> list[Node]:
        """Join each node that has lost its snapshot to its only child, so that there are fewer pieces to copy."""
        kept = []
        for node, child in zip(path, path[1:], strict=False):
            if node.windows is not None or len(node.children) > 1:
                kept.append(node)
                continue
            assert node.parent
            is_fully_scored = len(node.logprobs) == node.end - node.start
            child.logprobs = node.logprobs + child.logprobs if is_fully_scored else node.logprobs
            child.tokens = np.concatenate([node.tokens[:-1], child.tokens])
            node.parent.adopt(child)
            del self._by_use[node]
        return kept + path[-1:]

    def _let_go(self, idle: Cache) -> list[Node]:
        """End an idle cache's hold. Returns the nodes whose entries no other cache has, which count as theirs now."""
        self._idle.remove(idle)
        self.size -= idle.capacity * self.layout.bytes_per_token
        path = self._tips.pop(idle).path()
        for node in path:
            node.holders.remove(idle)
        # A cache that is being resumed holds its path before it has the entries.
        orphans = self._merged([node for node in path if not any(map(is_filled, node.holders))])
        for node in orphans:
            self._count(node)
        return orphans

    def _take_apart(self, idle: Cache) -> None:
        orphans = self._let_go(idle)
        if orphans:
            scatter(idle, orphans, keep_buffers=False)
            self._prune(orphans[-1])
        idle.free()

    def _take_over(self, idle: Cache, cache: Cache, make_room: Callable[[], None]) -> None:
        """Only the branch that the new prompt leaves is copied, and only as much of it as there is room for."""
        for old, new in zip(idle.global_layers, cache.global_layers, strict=True):
            old.arrays, new.arrays = [], old.arrays
        left_behind = self._let_go(idle)
        if left_behind:
            self._prune(left_behind[-1])
        make_room()
        if kept := [node for node in left_behind if node in self._by_use]:
            scatter(cache, kept, keep_buffers=True)
        if cache.capacity != idle.capacity:
            cache.resize(cache.capacity)

    def _remove(self, node: Node) -> None:
        """A node, with all that follow it, and the ancestors that then lead nowhere."""
        assert node.parent
        family = [node]
        for member in family:
            family += member.children.values()
            self.size -= member.nbytes
            self.buffers -= member.buffers
            del self._by_use[member]
            # Nodes refer to each other, so their arrays would otherwise last until a garbage collection.
            member.entries, member.windows, member.logprobs = [], None, []
        del node.parent.children[branch(node.tokens)]
        self._prune(node.parent)

    def _prune(self, node: Node) -> None:
        if node.parent and not node.children and not node.holders and node.windows is None:
            self._remove(node)

    def _count(self, node: Node) -> None:
        if node.windows is None:
            nbytes = 0
        elif node.rewind:
            nbytes = sum(array.nbytes for layer in node.windows for array in layer)
        else:
            nbytes = self.layout.window_bytes
        buffers = sum(map(len, node.windows or []))
        if not node.holders:
            nbytes += (node.end - node.start) * self.layout.bytes_per_token
            buffers += self._entry_arrays
        self.size += nbytes - node.nbytes
        self.buffers += buffers - node.buffers
        node.nbytes, node.buffers = nbytes, buffers


def _snapshot_worths(tip: Node) -> Iterator[Snapshot]:
    """A snapshot is worth the gap that dropping it would leave, over its distance from the end of the path.

    So the snapshots that stay lie ever further apart going back, and a prompt that replaces the last n tokens
    recomputes about n more.
    """
    snapshots = [node for node in tip.path() if node.windows]
    ends = [0, *(node.end for node in snapshots), math.inf]
    for node, before, after in zip(snapshots, ends, ends[2:], strict=False):
        yield Snapshot(node, worth=(after - before) / (tip.end - before))


def _is_mostly_used(cache: Cache, tokens: int) -> bool:
    return 2 * tokens >= cache.capacity
