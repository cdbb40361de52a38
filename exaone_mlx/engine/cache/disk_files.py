"""One safetensors file for each part of each node, and the lock under which a folder's users take turns."""

import hashlib
import json
import logging
import os
import tempfile
import time
import zlib
from array import array
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import mlx.core as mx
import numpy as np
from safetensors import SafetensorError, safe_open

from ...checkpoint.writer import errors_naming
from ...model.cache import Arrays, CacheLayout
from ...support.folders import locked

log = logging.getLogger(__name__)
FORMAT = "exaone-mlx-prefix-1"
PARTIAL = ".prefix-partial"
PARTS = ("global", "window")
UNREADABLE = (OSError, RuntimeError, ValueError, LookupError, TypeError, OverflowError, SafetensorError)
LOCK_WAIT_SECONDS = 5.0
LOCK_POLL_SECONDS = 0.002


@dataclass(eq=False)
class DiskNode:
    """A node that ends at n stands for n + 1 tokens: the MTP layer's last entry saw token n."""

    key: str
    parent: "DiskNode | None"
    tokens: list[int]  # from the parent's end to this node's, both included
    end: int = 0
    children: list["DiskNode"] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # the parts it has: "global", and perhaps "window"

    @property
    def start(self) -> int:
        return self.end + 1 - len(self.tokens)

    def child(self, tokens: list[int]) -> "DiskNode":
        return DiskNode(_node_key(self.key, tokens), self, tokens, self.end + len(tokens) - 1)


@dataclass(frozen=True)
class Header:
    """Which node a file says that it belongs to."""

    model: str
    parent: str
    tokens: list[int]
    key: str

    @classmethod
    def read(cls, path: Path) -> Self:
        with safe_open(path, "numpy") as file:
            return cls.parse(file.metadata() or {})

    @classmethod
    def parse(cls, metadata: dict[str, str]) -> Self:
        if metadata["format"] != FORMAT:
            raise ValueError("not a prompt cache file")
        tokens = json.loads(metadata["tokens"])
        return cls(metadata["model"], metadata["parent"], tokens, _node_key(metadata["parent"], tokens))


def _node_key(parent_key: str, tokens: list[int]) -> str:
    return hashlib.sha256(parent_key.encode() + array("I", tokens).tobytes()).hexdigest()[:32]


def file_name(key: str, part: str) -> str:
    return f"{key}.{part}.safetensors"


def _checksum(arrays: Arrays) -> str:
    checksum = 0
    for tensor in arrays:
        checksum = zlib.crc32(f"{tensor.shape}{tensor.dtype}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(tensor.view(mx.uint8)).data, checksum)
    return str(checksum)


class OnDisk:
    """Writes, reads and removes the files of one model's nodes."""

    def __init__(self, folder: Path, layout: CacheLayout, identity: str) -> None:
        self.folder, self.layout, self.identity = folder, layout, identity
        self.names: set[str] = set()  # what the folder holds, unless someone else has changed it

    def path(self, node: DiskNode, part: str) -> Path:
        return self.folder / file_name(node.key, part)

    def put(self, node: DiskNode, part: str, arrays: Arrays) -> int:
        """Returns the file's size. Only this user can read the file, which gets its name once it is whole."""
        metadata = {
            "format": FORMAT,
            "model": self.identity,
            "parent": node.parent.key if node.parent else "",
            "tokens": json.dumps(node.tokens),
            "checksum": _checksum(arrays),
        }
        # Not `atomic`, whose fsync every lookup would wait for. The checksum finds a file that a crash cut short.
        path = self.path(node, part)
        descriptor, partial = tempfile.mkstemp(PARTIAL, dir=self.folder)
        try:
            with errors_naming(path), open(descriptor, "wb") as file:
                mx.save_safetensors(file, {str(i): tensor for i, tensor in enumerate(arrays)}, metadata)
            os.replace(partial, path)
            self.names.add(path.name)
            return path.stat().st_size
        finally:
            self.remove(Path(partial))

    def get(self, node: DiskNode, part: str) -> Arrays | None:
        path = self.path(node, part)
        with suppress(*UNREADABLE):
            Header.read(path)  # safetensors checks the file's structure before MLX relies on it
            tensors, metadata = mx.load(str(path), return_metadata=True)
            arrays = [tensors[str(i)] for i in range(len(tensors))]
            mx.eval(arrays)  # before the checksum uses the GPU, whose watchdog would not let it wait for the disk
            right_node = Header.parse(metadata).key == node.key
            right_part = [array.shape[2] for array in arrays] == self._lengths(node, part)
            if right_node and right_part and metadata["checksum"] == _checksum(arrays):
                os.utime(path)  # the order of use survives a restart
                return arrays
        if os.path.exists(path):  # otherwise another writer has just evicted it
            log.warning("Skipped the damaged prompt cache file %s", path)
        return None

    def remove(self, path: Path) -> None:
        with suppress(OSError):
            path.unlink()
            self.names.discard(path.name)

    def _lengths(self, node: DiskNode, part: str) -> list[int]:
        """How many positions each tensor holds. These lengths tell which part a file is; its metadata does not."""
        windows = self.layout.windows
        if part == "window":
            return [min(node.end, window - 1) for window in windows if window for _ in ("keys", "values")]
        return [len(node.tokens) - 1] * self.layout.arrays_per_layer * windows.count(None)


class FolderLock:
    """Exclusive among threads and processes. The system releases the lock if its holder dies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._patience = LOCK_WAIT_SECONDS

    def acquire(self) -> ExitStack:
        """For a `with` statement, whose end releases the lock."""
        deadline = time.monotonic() + self._patience
        held = ExitStack()
        while True:
            with suppress(BlockingIOError):
                held.enter_context(locked(self.folder, wait=False))
                self._patience = LOCK_WAIT_SECONDS
                return held
            if time.monotonic() >= deadline:
                # A holder that was suspended with Ctrl-Z must not delay every later request as well.
                self._patience = 0.0
                raise TimeoutError("another process keeps it locked")
            time.sleep(LOCK_POLL_SECONDS)
