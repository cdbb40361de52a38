"""Prefixes kept in a folder: one safetensors file for each part of each node. The format is in docs/contexts.md.

Several loaded models, in one process or in many, may share a folder. They take turns under a lock, and each
begins its turn by catching up with what the others wrote and evicted.
"""

import fcntl
import json
import logging
import os
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import mlx.core as mx
import numpy as np
from safetensors import SafetensorError, safe_open

from ..model.cache import Arrays, Cache, CacheLayout
from .prefixes import Node, PrefixTree, node_key

log = logging.getLogger(__name__)
FORMAT = "exaone-mlx-prefix-1"
PARTIAL = ".prefix-partial"
PARTS = ("global", "window")
UNREADABLE = (OSError, RuntimeError, ValueError, LookupError, TypeError, OverflowError, SafetensorError)
LOCK_WAIT_SECONDS = 5.0
LOCK_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Header:
    """Which node a file says that it belongs to."""

    model: str
    parent: str
    tokens: list[int]
    key: str

    @classmethod
    def parse(cls, metadata: dict[str, str]) -> Self:
        if metadata["format"] != FORMAT:
            raise ValueError("not a prompt cache file")
        tokens = json.loads(metadata["tokens"])
        return cls(metadata["model"], metadata["parent"], tokens, node_key(metadata["parent"], tokens))

    @classmethod
    def read(cls, path: Path) -> Self:
        with safe_open(path, "numpy") as file:
            return cls.parse(file.metadata() or {})


def _file_name(key: str, part: str) -> str:
    return f"{key}.{part}.safetensors"


def _checksum(arrays: Arrays) -> str:
    checksum = 0
    for tensor in arrays:
        checksum = zlib.crc32(f"{tensor.shape}{tensor.dtype}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(tensor.view(mx.uint8)).data, checksum)
    return str(checksum)


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


class OnDisk:
    def __init__(self, folder: Path, layout: CacheLayout, identity: str) -> None:
        self.folder, self.layout, self.identity = folder, layout, identity
        self._warned = False

    def path(self, node: Node, part: str) -> Path:
        return self.folder / _file_name(node.key, part)

    def put(self, node: Node, part: str, arrays: Arrays) -> int | None:
        metadata = {
            "format": FORMAT,
            "model": self.identity,
            "parent": node.parent.key if node.parent else "",
            "tokens": json.dumps(node.tokens),
            "checksum": _checksum(arrays),
        }
        try:
            return self._write(self.path(node, part), arrays, metadata)
        except (OSError, RuntimeError) as error:
            self.warn_once(error)
            return None

    def get(self, node: Node, part: str) -> Arrays | None:
        path = self.path(node, part)
        with suppress(*UNREADABLE):
            Header.read(path)  # safetensors checks the file's structure before MLX relies on it
            tensors, metadata = mx.load(str(path), return_metadata=True)
            arrays = [tensors[str(i)] for i in range(len(tensors))]
            right_node = Header.parse(metadata).key == node.key
            right_part = [array.shape[2] for array in arrays] == self._lengths(node, part)
            if right_node and right_part and metadata["checksum"] == _checksum(arrays):
                os.utime(path)  # the order of use survives a restart
                return arrays
        if os.path.exists(path):  # otherwise another writer has just evicted it
            log.warning("Skipped the damaged prompt cache file %s", path)
        return None

    def delete(self, node: Node, part: str) -> None:
        _delete(self.path(node, part))

    def warn_once(self, error: Exception) -> None:
        if not self._warned:
            log.warning("Cannot write to the prompt cache in %s: %s", self.folder, error)
        self._warned = True

    def _write(self, path: Path, arrays: Arrays, metadata: dict[str, str]) -> int:
        """The file is readable by this user alone, and gets its name only once it is whole."""
        descriptor, name = tempfile.mkstemp(PARTIAL, dir=self.folder)
        partial = Path(name)
        try:
            with open(descriptor, "wb") as file:
                mx.save_safetensors(file, {str(i): tensor for i, tensor in enumerate(arrays)}, metadata)
            return partial.replace(path).stat().st_size
        finally:
            _delete(partial)

    def _lengths(self, node: Node, part: str) -> list[int]:
        """How many positions each tensor holds. The metadata does not say which part a file is, but these do."""
        windows = self.layout.windows
        if part == "window":
            return [min(node.end, window - 1) for window in windows if window for _ in ("keys", "values")]
        tensors_per_layer = 6 if self.layout.format else 2  # quantized keys and values have scales and biases
        return [len(node.tokens) - 1] * tensors_per_layer * windows.count(None)


class FolderLock:
    """Exclusive among threads and processes. The system releases it if its holder dies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._patience = LOCK_WAIT_SECONDS

    @contextmanager
    def held(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            self._acquire(descriptor)
            try:
                yield
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if the process has forked
        finally:
            os.close(descriptor)

    def _acquire(self, descriptor: int) -> None:
        deadline = time.monotonic() + self._patience
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._patience = LOCK_WAIT_SECONDS
                return
            if time.monotonic() >= deadline:
                # A holder that was suspended with Ctrl-Z must not delay every later request as well.
                self._patience = 0.0
                raise TimeoutError("another process keeps it locked")
            time.sleep(LOCK_POLL_SECONDS)


class DiskTree(PrefixTree):
    def __init__(self, folder: Path, layout: CacheLayout, capacity: int, weights: str) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        identity = f"{weights}/{layout.itemsize}/{layout.kv_bits}/{zlib.crc32(repr(layout.specs).encode())}"
        self.files = OnDisk(folder, layout, identity)
        super().__init__(self.files, layout, capacity, identity)
        self._lock = FolderLock(folder)
        self._names: set[str] = set()  # what the folder held when our last turn ended
        self._headers: dict[Path, Header] = {}  # of every model's files, so that each is read once
        self._others: dict[Path, int] = {}  # the caches of other models and their sizes, oldest first
        with suppress(TimeoutError), self._turn():
            if skipped := self._skipped():
                message = "Skipped %d files that are damaged or from another model, such as %s"
                log.warning(message, len(skipped), skipped[0])
            self.shrink(capacity)

    def longest(self, tokens: list[int]) -> Node:
        with suppress(OSError), self._turn():
            return super().longest(tokens)
        return self.root

    def save(self, tokens: list[int], cache: Cache, end: int) -> None:
        try:
            with self._turn():
                super().save(tokens, cache, end)
        except OSError as error:
            self.files.warn_once(error)

    def shrink(self, size: int) -> None:
        """Other models' caches count towards the bound, and go first. Files that are no cache are left alone."""
        excess = self.size + sum(self._others.values()) - size
        while excess > 0 and self._others:
            oldest = next(iter(self._others))
            excess -= self._others.pop(oldest)
            _delete(oldest)
        super().shrink(size)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Within this, nobody else writes, and the tree describes the folder."""
        with self._lock.held():
            if set(os.listdir(self.files.folder)) != self._names:
                self._rebuild(self._scan())
            yield
            self._names = set(os.listdir(self.files.folder))

    def _skipped(self) -> list[Path]:
        ours = {path for path, header in self._headers.items() if header.model == self.files.identity}
        return sorted(set(self.files.folder.glob("*.safetensors")) - ours)

    def _scan(self) -> dict[Path, int]:
        """Bring the headers up to date. Returns the size of each cache file, oldest first."""
        for leftover in self.files.folder.glob(f"*{PARTIAL}"):
            _delete(leftover)  # its writer has died, or it would hold the lock
        headers: dict[Path, Header] = {}
        stats: dict[Path, os.stat_result] = {}
        for path in self.files.folder.glob("*.safetensors"):
            with suppress(*UNREADABLE):
                header = self._headers.get(path) or Header.read(path)
                # A name is a hash of the tokens and the parent, so a file cannot pass for another prefix.
                if path.name in [_file_name(header.key, part) for part in PARTS]:
                    stats[path] = path.stat()
                    headers[path] = header
                else:
                    log.warning("Skipped the damaged prompt cache file %s: it holds another prefix", path)
                    _delete(path)
        self._headers = headers
        oldest_first = sorted(headers, key=lambda path: stats[path].st_mtime_ns)
        return {path: stats[path].st_size for path in oldest_first}

    def _rebuild(self, sizes: dict[Path, int]) -> None:
        self.forget()
        self._others = {}
        nodes = self._reachable_nodes()
        for path, size in sizes.items():
            header = self._headers[path]
            if header.model != self.files.identity:
                self._others[path] = size
            elif header.key not in nodes:  # its ancestor has been lost
                _delete(path)
            elif path.name == _file_name(header.key, "global"):
                self.adopt(nodes[header.key], "global", size)
            else:
                self.adopt(nodes[header.key], "window", size)
                self.touch(nodes[header.key])
        for node in nodes.values():
            if node.sizes:
                self.prune(node)

    def _reachable_nodes(self) -> dict[str, Node]:
        """By key, the nodes whose global entries are all there, back to the root."""
        children: dict[str, list[Header]] = defaultdict(list)
        for path, header in self._headers.items():
            if path.name == _file_name(header.key, "global"):
                children[header.parent].append(header)
        nodes = [self.root]
        for parent in nodes:
            nodes += [parent.child(header.tokens) for header in children[parent.key]]
        return {node.key: node for node in nodes}
