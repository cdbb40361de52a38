"""Prefixes on disk: the tree that a folder holds, and the thread that reads and writes it, so that no reply waits."""

import logging
import os
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ...machine.plan import MemoryPlan
from ...model.cache import Arrays, Cache, CacheLayout
from ...support.threads import DaemonPool, own_mlx_streams
from .disk_files import PARTIAL, PARTS, UNREADABLE, DiskNode, FolderLock, Header, OnDisk, file_name

log = logging.getLogger(__name__)


class DiskTree:
    """The prefixes in a folder that other processes may share. Only one thread uses this object at a time."""

    def __init__(self, folder: Path, layout: CacheLayout, capacity: int, weights: str) -> None:
        identity = f"{weights}/{layout.itemsize}/{layout.kv_bits}/{zlib.crc32(repr(layout.specs).encode())}"
        self.files = OnDisk(folder, layout, identity)
        self.root = DiskNode(identity, None, [])
        self.capacity, self.size = capacity, 0
        self._resumable: dict[DiskNode, None] = {}  # the nodes that have windows, least recently used first
        self._lock = FolderLock(folder)
        self._headers: dict[Path, Header] = {}  # of every model's files, so that each header is read once
        self._others: dict[Path, int] = {}  # the caches of other models and their sizes, oldest first
        self._has_warned = False
        with suppress(TimeoutError), self._turn():
            if skipped := self._skipped():
                message = "Skipped %d files that are damaged or from another model, such as %s"
                log.warning(message, len(skipped), skipped[0])
            self._shrink()

    def longest(self, tokens: list[int]) -> DiskNode:
        """The last node from which `tokens` can resume; the root if there is none."""
        with suppress(OSError), self._turn():
            return self._deepest(tokens, resumable=True)
        return self.root

    def restore(self, tokens: list[int], cache: Cache) -> None:
        """Fill an empty cache as far as the folder can. A part that cannot be read is dropped."""
        while (node := self.longest(tokens)).end and not self._read(node, cache):
            pass

    def save(self, tokens: list[int], start: int, entries: Arrays, windows: Arrays | None) -> None:
        """`entries` are the global layers' from `start` to the last token. With no `windows`, more will follow."""
        try:
            with self._turn():
                self._save(tokens, start, entries, windows)
        except Exception as error:  # replies go on without the folder
            if not self._has_warned:
                log.warning("Cannot write to the prompt cache in %s: %s", self.files.folder, error)
            self._has_warned = True

    def _save(self, tokens: list[int], start: int, entries: Arrays, windows: Arrays | None) -> None:
        node = self._deepest(tokens, resumable=False)
        if node.end < start:  # the entries before `start` have been evicted
            return
        if node.end < len(tokens) - 1:
            node = node.child(tokens[node.end :])
            new_entries = [array[:, :, node.start - start :] for array in entries]
            self._adopt(node, "global", self.files.put(node, "global", new_entries))
        if windows is None:
            return
        try:
            if "window" not in node.sizes:
                self._adopt(node, "window", self.files.put(node, "window", windows))
            self._touch(node)
        finally:
            self._prune(node)  # if the windows could not be written
            self._shrink()

    def _deepest(self, tokens: list[int], resumable: bool) -> DiskNode:
        best, stack = self.root, [self.root]
        while stack:
            node = stack.pop()
            if node.end > best.end and (not resumable or node in self._resumable):
                best = node
            stack += [child for child in node.children if tokens[node.end : child.end + 1] == child.tokens]
        return best

    def _read(self, node: DiskNode, cache: Cache) -> bool:
        path = [node]
        while (parent := path[-1].parent) and parent is not self.root:
            path.append(parent)
        for step in reversed(path):
            entries = self.files.get(step, "global")
            if entries is None:
                self._discard(step)
                return False
            for layer, own in zip(cache.global_layers, _by_layer(entries, len(cache.global_layers)), strict=True):
                layer.write(own, step.start)
            mx.eval([layer.arrays for layer in cache.global_layers])
        windows = self.files.get(node, "window")
        if windows is None:
            self._discard(node)
            return False
        cache.hold_windows(_by_layer(windows, len(cache.window_layers)), node.end)
        cache.length = node.end
        self._touch(node)
        return True

    def _adopt(self, node: DiskNode, part: str, size: int) -> None:
        """Record a part that the folder holds."""
        if node.parent and not node.sizes:
            node.parent.children.append(node)
        node.sizes[part] = size
        self.size += size

    def _touch(self, node: DiskNode) -> None:
        self._resumable.pop(node, None)
        self._resumable[node] = None

    def _shrink(self) -> None:
        """Other models' caches count towards the bound, and go first. Files that are no cache are left alone."""
        excess = self.size + sum(self._others.values()) - self.capacity
        while excess > 0 and self._others:
            oldest = next(iter(self._others))
            excess -= self._others.pop(oldest)
            self.files.remove(oldest)
        # Then our own, least recently used first. An inner node loses only its windows, so later nodes stay usable.
        while self.size > self.capacity and self._resumable:
            node = next(iter(self._resumable))
            self._drop(node, "window")
            self._prune(node)

    def _drop(self, node: DiskNode, part: str) -> None:
        self._resumable.pop(node, None)
        self.size -= node.sizes.pop(part)
        self.files.remove(self.files.path(node, part))

    def _prune(self, node: DiskNode) -> None:
        while node.parent and not node.children and "window" not in node.sizes:
            self._drop(node, "global")
            node.parent.children.remove(node)
            node = node.parent

    def _discard(self, node: DiskNode) -> None:
        """A node, and all that follow it."""
        family = [node]
        for member in family:
            family += member.children
        for member in family:
            if "window" in member.sizes:
                self._drop(member, "window")
                self._prune(member)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Within this block no other process writes, and the tree describes the folder."""
        self.files.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the user may delete it at any time
        with self._lock.acquire():
            names = set(os.listdir(self.files.folder))
            if names != self.files.names:
                self.files.names = names
                self._rebuild(self._scan())
            yield

    def _paths_ending(self, suffix: str) -> list[Path]:
        return [self.files.folder / name for name in self.files.names if name.endswith(suffix)]

    def _skipped(self) -> list[Path]:
        ours = {path for path, header in self._headers.items() if header.model == self.files.identity}
        return sorted(set(self._paths_ending(".safetensors")) - ours)

    def _scan(self) -> dict[Path, int]:
        """Bring the headers up to date. Returns the size of each cache file, oldest first."""
        for leftover in self._paths_ending(PARTIAL):
            self.files.remove(leftover)  # its writer has died, or it would hold the lock
        headers: dict[Path, Header] = {}
        stats: dict[Path, os.stat_result] = {}
        for path in self._paths_ending(".safetensors"):
            with suppress(*UNREADABLE):
                header = self._headers.get(path) or Header.read(path)
                # A name is a hash of the tokens and the parent, so a file cannot pass for another prefix.
                if path.name in [file_name(header.key, part) for part in PARTS]:
                    stats[path] = path.stat()
                    headers[path] = header
                else:
                    log.warning("Skipped the damaged prompt cache file %s: it holds another prefix", path)
                    self.files.remove(path)
        self._headers = headers
        oldest_first = sorted(headers, key=lambda path: stats[path].st_mtime_ns)
        return {path: stats[path].st_size for path in oldest_first}

    def _rebuild(self, sizes: dict[Path, int]) -> None:
        self.root.children.clear()
        self._resumable.clear()
        self.size = 0
        self._others = {}
        nodes = self._reachable_nodes()
        for path, size in sizes.items():
            header = self._headers[path]
            if header.model != self.files.identity:
                self._others[path] = size
            elif header.key not in nodes:  # its ancestor has been lost
                self.files.remove(path)
            elif path.name == file_name(header.key, "global"):
                self._adopt(nodes[header.key], "global", size)
            else:
                self._adopt(nodes[header.key], "window", size)
                self._touch(nodes[header.key])
        for node in nodes.values():
            if node.sizes:
                self._prune(node)

    def _reachable_nodes(self) -> dict[str, DiskNode]:
        """By key, the nodes whose global entries are all there, back to the root."""
        children: dict[str, list[Header]] = defaultdict(list)
        for path, header in self._headers.items():
            if path.name == file_name(header.key, "global"):
                children[header.parent].append(header)
        nodes = [self.root]
        for parent in nodes:
            nodes += [parent.child(header.tokens) for header in children[parent.key]]
        return {node.key: node for node in nodes}


def _by_layer(arrays: Arrays, layers: int) -> list[Arrays]:
    each = len(arrays) // max(1, layers)
    return [arrays[i * each : (i + 1) * each] for i in range(layers)]


class Write(NamedTuple):
    done: Future[None]
    nbytes: int


class DiskTier:
    """What the engine calls. Each call hands its work to the thread that owns the `DiskTree`."""

    def __init__(self, tree: DiskTree, plan: MemoryPlan) -> None:
        self._tree, self._plan = tree, plan
        self._writes: deque[Write] = deque()
        self._thread = DaemonPool(1, "exaone-mlx-disk", around=own_mlx_streams)

    @property
    def busy(self) -> bool:
        return any(not write.done.done() for write in self._writes)

    def find(self, tokens: list[int]) -> Future[int]:
        """The position from which the folder could resume `tokens`."""
        return self._thread.submit(lambda: self._tree.longest(tokens).end)

    def restore(self, tokens: list[int], cache: Cache) -> Future[None]:
        """Until the future is done, the cache belongs to the disk's thread."""
        return self._thread.submit(self._tree.restore, tokens, cache)

    def save(self, tokens: list[int], cache: Cache, start: int, windows: list[Arrays]) -> None:
        """Keep the state at the last token, given that the folder has the entries before `start`."""
        end, layout = len(tokens) - 1, self._plan.layout
        if layout.bytes_for(end) > self._tree.capacity:
            return
        longest_piece = 2 * self._plan.snapshot_spacing
        while end - start > longest_piece:
            self._write(tokens[: start + longest_piece + 1], cache, start, None)
            start += longest_piece
        self._write(tokens, cache, start, [array for layer in windows for array in layer])

    def close(self) -> None:
        """Waits for every read and write."""
        self._thread.close()

    def _write(self, tokens: list[int], cache: Cache, start: int, windows: Arrays | None) -> None:
        end = len(tokens) - 1
        nbytes = self._plan.layout.bytes_for(end - start)
        # What waits to be written takes memory, so a disk that falls too far behind does hold up the engine.
        while self._writes and nbytes + sum(write.nbytes for write in self._writes) > self._plan.disk_backlog:
            wait([self._writes.popleft().done])
        # Copies: while a view of a buffer is held, MLX cannot write to that buffer in place.
        entries = [mx.contiguous(array) for layer in cache.global_layers for array in layer.between(start, end)]
        mx.eval(entries, windows)
        done = self._thread.submit(self._tree.save, tokens, start, entries, windows)
        self._writes.append(Write(done, nbytes))
