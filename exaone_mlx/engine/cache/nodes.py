"""A node of the prefix tree, and how its entries are copied to and from a cache.

A node covers the global layers' entries since its parent, and may have a snapshot of the windows at its end.
Windows cannot be rewound, so a prompt resumes only at a snapshot. A node that ends at n stands for n + 1
tokens: the MTP layer's last entry saw token n.

A node may also keep its tokens' log-probabilities. And a snapshot may be longer than a window, by its `rewind`, so
that another answer to the same question can resume wherever the two answers turn out to part.
"""

from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from ...model.cache import Arrays, Cache, buffer_of
from ..request import Logprob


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
    buffers: int = 0  # likewise

    @property
    def start(self) -> int:
        return self.end + 1 - len(self.tokens)

    def resumes_at(self, position: int) -> bool:
        return self.windows is not None and position >= self.end - self.rewind

    def adopt(self, child: "Node") -> None:
        child.parent = self
        self.children[branch(child.tokens)] = child

    def path(self) -> list["Node"]:
        """From the root's child to this node."""
        path, node = [], self
        while node.parent:
            path.append(node)
            node = node.parent
        return path[::-1]


def branch(tokens: np.ndarray) -> bytes:
    """The two tokens that a node's first entry depends on, which tell it from its siblings."""
    return tokens[:2].tobytes()


def is_filled(cache: Cache) -> bool:
    return all(layer.arrays for layer in cache.global_layers)


def scatter(cache: Cache, nodes: list[Node], keep_buffers: bool) -> None:
    """Give each node copies of its entries. A buffer that is not kept is freed before the next is copied."""
    for node in nodes:
        node.entries = [[] for _ in cache.global_layers]
    for index, layer in enumerate(cache.global_layers):
        buffers = list(layer.arrays) if keep_buffers else layer.arrays
        while buffers:
            pieces = [mx.contiguous(buffers[0][:, :, node.start : node.end]) for node in nodes]
            mx.eval(pieces)
            for node, piece in zip(nodes, pieces, strict=True):
                node.entries[index].append(piece)
            del buffers[0]


def gather(path: list[Node], cache: Cache, arrays_per_layer: int) -> None:
    """Fill the cache from its nodes, or from their other holders. Only one array at a time is held twice."""
    for index, layer in enumerate(cache.global_layers):
        for part in range(arrays_per_layer):
            layer.arrays.append(buffer_of([_take(node, index, part) for node in path], cache.capacity))
    for node in path:
        node.entries = []


def _take(node: Node, layer: int, part: int) -> mx.array:
    """The next array of a node's own, which it gives up; or else a view of its first holder's."""
    if node.entries:
        return node.entries[layer].pop(0)
    return node.holders[0].global_layers[layer].arrays[part][:, :, node.start : node.end]
