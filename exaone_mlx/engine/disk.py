"""Prefixes kept in a folder: one safetensors file for each part of each node. The format is in docs/contexts.md."""

import json
import logging
import os
import zlib
from array import array
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import numpy as np
from safetensors import SafetensorError, safe_open

from ..model.cache import Arrays, CacheLayout
from .prefixes import Node, PrefixTree

log = logging.getLogger(__name__)
FORMAT = "exaone-mlx-prefix-1"
PARTIAL = ".prefix-partial"


def _checksum(arrays: Arrays) -> str:
    checksum = 0
    for tensor in arrays:
        checksum = zlib.crc32(f"{tensor.shape}{tensor.dtype}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(tensor.view(mx.uint8)).data, checksum)
    return str(checksum)


class OnDisk:
    def __init__(self, folder: Path, identity: str) -> None:
        self.folder, self.identity = folder, identity
        self._warned = False

    def path(self, node: Node, part: str) -> Path:
        return self.folder / f"{node.key}.{part}.safetensors"

    def put(self, node: Node, part: str, arrays: Arrays) -> int | None:
        metadata = {
            "format": FORMAT,
            "model": self.identity,
            "parent": node.parent.key if node.parent else "",
            "tokens": json.dumps(node.tokens),
            "checksum": _checksum(arrays),
        }
        partial = self.folder / f"{os.getpid()}{PARTIAL}"
        try:
            # Readable by this user alone, and named only once it is whole.
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                mx.save_safetensors(file, {str(i): tensor for i, tensor in enumerate(arrays)}, metadata)
            return partial.replace(self.path(node, part)).stat().st_size
        except (OSError, RuntimeError) as error:
            with suppress(OSError):
                partial.unlink()
            if not self._warned:
                log.warning("Cannot write to the prompt cache in %s: %s", self.folder, error)
            self._warned = True
            return None

    def get(self, node: Node, part: str) -> Arrays | None:
        path = self.path(node, part)
        with suppress(OSError, RuntimeError, ValueError, KeyError, SafetensorError):
            metadata = _metadata(path)
            tensors = mx.load(str(path))
            arrays = [tensors[str(i)] for i in range(len(tensors))]
            if metadata["checksum"] == _checksum(arrays):
                os.utime(path)  # the order of use survives a restart
                return arrays
        log.warning("Skipped the damaged prompt cache file %s", path)
        return None

    def delete(self, node: Node, part: str) -> None:
        with suppress(OSError):
            self.path(node, part).unlink()


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


class DiskTree(PrefixTree):
    def __init__(self, folder: Path, layout: CacheLayout, capacity: int, weights: str) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for leftover in folder.glob(f"*{PARTIAL}"):
            leftover.unlink(missing_ok=True)
        identity = f"{weights}/{layout.itemsize}/{layout.kv_bits}/{zlib.crc32(repr(layout.specs).encode())}"
        self.files = OnDisk(folder, identity)
        super().__init__(self.files, layout, capacity, identity)
        self._others: dict[Path, int] = {}  # the caches of other models and their sizes, oldest first
        self._rebuild(*self._scan())
        self.shrink(capacity)

    def shrink(self, size: int) -> None:
        """Other models' caches count towards the bound, and go first. Files that are no cache are left alone."""
        excess = self.size + sum(self._others.values()) - size
        while excess > 0 and self._others:
            oldest = next(iter(self._others))
            excess -= self._others.pop(oldest)
            oldest.unlink(missing_ok=True)
        super().shrink(size)

    def _scan(self) -> tuple[list[Path], dict[str, set[tuple[int, ...]]]]:
        """This model's files, oldest first, and for each key the tokens of its children."""
        ours, skipped, children = [], [], defaultdict(set)
        for path in sorted(self.files.folder.glob("*.safetensors"), key=lambda path: path.lstat().st_mtime_ns):
            with suppress(OSError, ValueError, KeyError, TypeError, OverflowError, SafetensorError):
                metadata = _metadata(path)
                if (metadata["format"], metadata["model"]) == (FORMAT, self.files.identity):
                    children[metadata["parent"]].add(tuple(array("I", json.loads(metadata["tokens"]))))
                    ours.append(path)
                    continue
                if metadata["format"] == FORMAT:
                    self._others[path] = path.stat().st_size
            skipped.append(path)
        if skipped:
            log.warning("Skipped %d files that are damaged or from another model, such as %s", len(skipped), skipped[0])
        return ours, children

    def _rebuild(self, paths: list[Path], children: dict[str, set[tuple[int, ...]]]) -> None:
        nodes, present = [self.root], set(paths)
        owners: dict[Path, tuple[Node, str]] = {}
        for parent in nodes:
            # A name is a hash of the tokens and the parent, so a file cannot pass for another prefix.
            for node in (parent.child(list(tokens)) for tokens in children[parent.key]):
                if self.files.path(node, "global") in present:
                    nodes.append(node)
                    owners |= {self.files.path(node, part): (node, part) for part in ("global", "window")}
        for path in paths:
            if path not in owners:  # its ancestor has been lost
                path.unlink(missing_ok=True)
                continue
            node, part = owners[path]
            self.adopt(node, part, path.stat().st_size)
            if part == "window":
                self.touch(node)
        for node in nodes:
            if node.sizes:
                self.prune(node)
