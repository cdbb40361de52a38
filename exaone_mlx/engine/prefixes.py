"""Prefixes that have been read, as a tree.

A node holds the global layers' entries since its parent, and the windows as they stood at its end.
Windows cannot be rewound, so a prompt resumes only at a node, and nodes are placed where prompts
tend to diverge. A node that ends at n stands for n + 1 tokens: the MTP layer's last entry saw token n.
"""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Protocol

import mlx.core as mx

from ..model.cache import Arrays, Cache, CacheLayout, GlobalCache, WindowCache

SNAPSHOT_INTERVAL = 1024


def node_key(parent_key: str, tokens: list[int]) -> str:
    return hashlib.sha256(parent_key.encode() + array("I", tokens).tobytes()).hexdigest()[:32]


@dataclass(eq=False)
class Node:
    key: str
    parent: "Node | None"
    tokens: list[int]  # from the parent's end to this node's, both included
    end: int = 0
    children: list["Node"] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # the parts it has: "global", and perhaps "window"

    def child(self, tokens: list[int]) -> "Node":
        return Node(node_key(self.key, tokens), self, tokens, self.end + len(tokens) - 1)


class Storage(Protocol):
    def put(self, node: Node, part: str, arrays: Arrays) -> int | None:
        """The bytes used, or None if it could not be stored."""

    def get(self, node: Node, part: str) -> Arrays | None:
        """None if it has been lost or damaged."""

    def delete(self, node: Node, part: str) -> None: ...


class InMemory:
    def __init__(self) -> None:
        self._parts: dict[tuple[str, str], Arrays] = {}

    def put(self, node: Node, part: str, arrays: Arrays) -> int:
        # A slice would keep the whole of its parent alive.
        kept = self._parts[node.key, part] = [mx.contiguous(array) for array in arrays]
        mx.async_eval(kept)
        return sum(array.nbytes for array in kept) + 40 * len(node.tokens)

    def get(self, node: Node, part: str) -> Arrays:
        return self._parts[node.key, part]

    def delete(self, node: Node, part: str) -> None:
        del self._parts[node.key, part]


class PrefixTree:
    def __init__(self, storage: Storage, layout: CacheLayout, capacity: int, identity: str = "") -> None:
        self.storage, self.layout, self.capacity = storage, layout, capacity
        self.root = Node(identity, None, [])
        self.size = 0
        self._resumable: dict[Node, None] = {}  # the nodes that have windows, least recently used first

    def longest(self, tokens: list[int]) -> Node:
        """The last node from which `tokens` can resume; the root if there is none."""
        return self._deepest(tokens, resumable=True)

    def _deepest(self, tokens: list[int], resumable: bool) -> Node:
        best, stack = self.root, [self.root]
        while stack:
            node = stack.pop()
            if node.end > best.end and (not resumable or node in self._resumable):
                best = node
            stack += [child for child in node.children if tokens[node.end : child.end + 1] == child.tokens]
        return best

    def restore(self, node: Node, cache: Cache) -> bool:
        """Fill an empty cache up to `node`. If a part cannot be read, it is dropped and this returns False."""
        path = [node]
        while (parent := path[-1].parent) and parent is not self.root:
            path.append(parent)
        windows, globals_ = _by_kind(cache)
        for step, part in [*((step, "global") for step in reversed(path)), (node, "window")]:
            arrays = self.storage.get(step, part)
            if arrays is None:
                self._remove(step)
                return False
            if part == "window":
                for window, own in zip(windows, _deal(arrays, len(windows)), strict=True):
                    window.hold(own, node.end)
            else:
                for layer, own in zip(globals_, _deal(arrays, len(globals_)), strict=True):
                    layer.write(own, step.end + 1 - len(step.tokens))
                mx.eval([layer.arrays for layer in globals_])
        cache.length = node.end
        self.touch(node)
        return True

    def save(self, tokens: list[int], cache: Cache, end: int) -> None:
        """Keep the state at `end`, which must lie within the cache's last pass."""
        if end <= 0 or self.layout.window_bytes + end * self.layout.bytes_per_token > self.capacity:
            return
        windows, globals_ = _by_kind(cache)
        node = self._deepest(tokens[: end + 1], resumable=False)
        if node.end < end:
            start, node = node.end, node.child(tokens[node.end : end + 1])
            if not self._put(node, "global", [array for layer in globals_ for array in layer.between(start, end)]):
                return
        if "window" in node.sizes or self._put(node, "window", [a for layer in windows for a in layer.before(end)]):
            self.touch(node)
        else:
            self.prune(node)
        self.shrink(self.capacity)

    def forget(self) -> None:
        """Empty the tree, and leave the storage as it is."""
        self.root.children.clear()
        self._resumable.clear()
        self.size = 0

    def adopt(self, node: Node, part: str, size: int) -> None:
        """Record a part that the storage holds."""
        if node.parent and not node.sizes:
            node.parent.children.append(node)
        node.sizes[part] = size
        self.size += size

    def touch(self, node: Node) -> None:
        self._resumable.pop(node, None)
        self._resumable[node] = None

    def shrink(self, size: int) -> None:
        """Oldest first. A node inside a chain gives up only its windows, so the chain's end stays usable."""
        while self.size > size and self._resumable:
            node = next(iter(self._resumable))
            self._drop(node, "window")
            self.prune(node)

    def _put(self, node: Node, part: str, arrays: Arrays) -> bool:
        size = self.storage.put(node, part, arrays)
        if size is not None:
            self.adopt(node, part, size)
        return size is not None

    def _drop(self, node: Node, part: str) -> None:
        self._resumable.pop(node, None)
        self.size -= node.sizes.pop(part)
        self.storage.delete(node, part)

    def prune(self, node: Node) -> None:
        while node.parent and not node.children and "window" not in node.sizes:
            self._drop(node, "global")
            node.parent.children.remove(node)
            node = node.parent

    def _remove(self, node: Node) -> None:
        family = [node]
        for member in family:
            family += member.children
        for member in family:
            if "window" in member.sizes:
                self._drop(member, "window")
                self.prune(member)


def _by_kind(cache: Cache) -> tuple[list[WindowCache], list[GlobalCache]]:
    windows = [layer for layer in cache.layers if isinstance(layer, WindowCache)]
    return windows, [layer for layer in cache.layers if isinstance(layer, GlobalCache)]


def _deal(arrays: Arrays, layers: int) -> list[Arrays]:
    each = len(arrays) // max(1, layers)
    return [arrays[i * each : (i + 1) * each] for i in range(layers)]


def snapshot_points(prompt: list[int], start: int, end: int, boundaries: frozenset[int]) -> list[int]:
    """The positions in (start, end] at which later prompts are likely to resume."""
    last = len(prompt) - 1
    points = [p for p in range(start + 1, min(end, last) + 1) if prompt[p] in boundaries or p % SNAPSHOT_INTERVAL == 0]
    # For the same prompt again, unless a boundary is about as good.
    return [*points, last] if start < last <= end and boundaries.isdisjoint(prompt[-8:]) else points
