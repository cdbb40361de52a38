"""Prefixes that have been computed, as a radix tree in memory.

A node covers the global layers' entries since its parent, and may have a snapshot of the windows at its end.
Windows cannot be rewound, so a prompt resumes only at a snapshot. A node that ends at n stands for n + 1
tokens: the MTP layer's last entry saw token n.

A node may also keep its tokens' log-probabilities. And a snapshot may be longer than a window, by its `rewind`, so
that another answer to the same question can resume wherever the two answers turn out to part.

Entries are never held twice. While a running sequence has them in its buffers, the node has none of its own and
only names that cache as a holder. The node takes the entries back when its last holder ends.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...model.cache import Arrays, Cache, CacheLayout, buffer_of
from ..request import Logprob

RECENT_SNAPSHOTS = 4  # on a path, these are kept however close together they are


@dataclass(eq=False)
class Node:
    tokens: np.ndarray  # from the parent's end to this node's, both included
    end: int
    parent: "Node | None" = None
    children: dict[bytes, "Node"] = field(default_factory=dict)
    entries: list[Arrays] = field(default_factory=list)  # by global layer; none while it has holders
    holders: list[Cache] = field(default_factory=list)
    windows: list[Arrays] | None = None
    rewind: int = 0  # its windows also serve this many positions before its end
    logprobs: list[Logprob] = field(default_factory=list)  # of the tokens after its first, as far as they are known
    nbytes: int = 0  # as last counted

    @property
    def start(self) -> int:
        return self.end + 1 - len(self.tokens)

    def resumes_at(self, position: int) -> bool:
        return self.windows is not None and position >= self.end - self.rewind

    def adopt(self, child: "Node") -> None:
        child.parent = self
        self.children[_branch(child.tokens)] = child

    def path(self) -> list["Node"]:
        """From the root's child to this node."""
        path, node = [], self
        while node.parent:
            path.append(node)
            node = node.parent
        return path[::-1]


def _branch(tokens: np.ndarray) -> bytes:
    """The two tokens that a node's first entry depends on, which tell it from its siblings."""
    return tokens[:2].tobytes()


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
        self.root = Node(np.zeros(1, np.uint32), 0)
        self.size = 0  # bytes that the tree alone keeps in memory
        self._by_use: dict[Node, None] = {}  # least recently used first, and always a child before its parent
        self._tips: dict[Cache, Node] = {}  # the last node that each running cache holds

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

    def claim(self, match: Match, cache: Cache) -> None:
        """Start an empty cache at a snapshot. Its path is then safe from eviction, and `move_entries` must follow."""
        node = match.node
        if match.resumes_at < node.end:
            node = self._split(node, match.resumes_at, keep_entries=True)
        assert node.windows is not None
        cache.hold_windows(node.windows, node.end)
        cache.length = node.end
        self._hold(node, cache)

    def move_entries(self, cache: Cache) -> None:
        """Fill the cache from its nodes, or from their other holders. Only one array at a time is held twice."""
        path = self._tips[cache].path()
        for index, layer in enumerate(cache.global_layers):
            for part in range(self.layout.arrays_per_layer):
                layer.arrays.append(buffer_of([_take(node, index, part) for node in path], cache.capacity))
        for node in path:
            node.entries = []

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
        """Take back what only this cache holds, and free its buffers."""
        path = self._tips.pop(cache, self.root).path()
        for node in path:
            node.holders.remove(cache)
        orphans = [node for node in path if not node.holders]
        if orphans:
            self._touch(path)
            self._take_back(self._merged(orphans), cache)
            self._prune(path[-1])
        cache.free()

    def clear(self) -> None:
        self._tips.clear()
        for node in list(self.root.children.values()):
            self._remove(node)

    def evict(self) -> bool:
        """Free a little: the end of the oldest branch, or else the snapshot that a running sequence needs least."""
        if leaf := next((node for node in self._by_use if not node.holders), None):
            self._remove(leaf)
            return True
        snapshots = [snapshot for tip in self._tips.values() for snapshot in _snapshot_worths(tip)]
        if not snapshots:
            return False
        node = min(snapshots, key=lambda snapshot: snapshot.worth).node
        node.windows = None
        self._count(node)
        return True

    def _follow(self, tokens: np.ndarray) -> Iterator[tuple[Node, int]]:
        """The nodes that `tokens` enters, each with the last position that they have in common."""
        node = self.root
        while child := node.children.get(_branch(tokens[node.end :])):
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
        return [*kept, path[-1]]

    def _take_back(self, nodes: list[Node], cache: Cache) -> None:
        for node in nodes:
            node.entries = [[] for _ in cache.global_layers]
        for index, layer in enumerate(cache.global_layers):
            while layer.arrays:
                buffer = layer.arrays.pop(0)
                pieces = [mx.contiguous(buffer[:, :, node.start : node.end]) for node in nodes]
                mx.eval(pieces)
                for node, piece in zip(nodes, pieces, strict=True):
                    node.entries[index].append(piece)
                del buffer
        for node in nodes:
            self._count(node)

    def _remove(self, node: Node) -> None:
        """A node, with all that follow it, and the ancestors that then lead nowhere."""
        assert node.parent
        family = [node]
        for member in family:
            family += member.children.values()
            self.size -= member.nbytes
            del self._by_use[member]
            # Nodes refer to each other, so their arrays would otherwise last until a garbage collection.
            member.entries, member.windows, member.logprobs = [], None, []
        del node.parent.children[_branch(node.tokens)]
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
        if not node.holders:
            nbytes += (node.end - node.start) * self.layout.bytes_per_token
        self.size += nbytes - node.nbytes
        node.nbytes = nbytes


def _snapshot_worths(tip: Node) -> Iterator[Snapshot]:
    """A snapshot is worth the gap that dropping it would leave, over its distance from the end of the path.

    So the snapshots that stay lie ever further apart going back, and a prompt that replaces the last n tokens
    recomputes about n more.
    """
    snapshots = [node for node in tip.path() if node.windows]
    ends = [0, *(node.end for node in snapshots), math.inf]
    for node, before, after in zip(snapshots, ends, ends[2:], strict=False):
        yield Snapshot(node, worth=(after - before) / (tip.end - before))


def _take(node: Node, layer: int, part: int) -> mx.array:
    """The next array of a node's own, which it gives up; or else a view of its first holder's."""
    if node.entries:
        return node.entries[layer].pop(0)
    return node.holders[0].global_layers[layer].arrays[part][:, :, node.start : node.end]
