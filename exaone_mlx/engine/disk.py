"""Prefixes kept in a folder: one safetensors file for each part of each node. The format is in docs/contexts.md."""

import json
import logging
import os
import zlib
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
    for array in arrays:
        checksum = zlib.crc32(f"{array.shape}{array.dtype}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array.view(mx.uint8)).data, checksum)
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
                mx.save_safetensors(file, {str(i): array for i, array in enumerate(arrays)}, metadata)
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


def open_disk_tree(folder: Path, layout: CacheLayout, capacity: int, weights: str) -> PrefixTree:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    identity = f"{weights}/{layout.itemsize}/{layout.kv_bits}/{zlib.crc32(repr(layout.specs).encode())}"
    storage = OnDisk(folder, identity)
    tree = PrefixTree(storage, layout, capacity, identity)
    for leftover in folder.glob(f"*{PARTIAL}"):
        leftover.unlink(missing_ok=True)

    ours, skipped = set(), []
    children: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for path in folder.glob("*.safetensors"):
        with suppress(OSError, ValueError, KeyError, TypeError, SafetensorError):
            metadata = _metadata(path)
            if (metadata["format"], metadata["model"]) == (FORMAT, identity):
                children[metadata["parent"]].add(tuple(abs(int(t)) % 2**32 for t in json.loads(metadata["tokens"])))
                ours.add(path)
        if path not in ours:
            skipped.append(path.name)
    if skipped:
        log.warning(
            "Skipped %d files in %s that are damaged or from another model, such as %s",
            len(skipped),
            folder,
            skipped[0],
        )

    nodes = [tree.root]
    for parent in nodes:
        # A name is a hash of the tokens and the parent, so a file cannot pass for another prefix.
        for node in (parent.child(list(tokens)) for tokens in children[parent.key]):
            if storage.path(node, "global") in ours:
                nodes.append(node)
                for part in ("global", "window"):
                    if (path := storage.path(node, part)) in ours:
                        ours.remove(path)
                        tree.adopt(node, part, path.stat().st_size)
    for orphan in ours:
        orphan.unlink(missing_ok=True)
    resumable = [node for node in nodes if "window" in node.sizes]
    for node in sorted(resumable, key=lambda node: storage.path(node, "window").stat().st_mtime_ns):
        tree.touch(node)
    for node in nodes:
        if node.sizes:
            tree.prune(node)
    tree.shrink(capacity)
    return tree
