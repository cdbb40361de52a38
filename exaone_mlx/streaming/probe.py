"""Measures how fast a disk gives experts, with the same reader that streams them."""

import fcntl
import os
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np

from ..checkpoint.files import Entry, Folder
from ..checkpoint.loader import placeholder_layout
from .reader import THREADS, Copy, Read, Reader
from .slots import is_routed

PROBE_BYTES = 2**29
MATRIX_BYTES = 2048 * 6144 * 5 // 8  # of one projection of an expert, in the default conversion
READS_QUEUED = 4 * THREADS


def rate_of_model(folder: Folder) -> float:
    """Bytes a second, for the matrices of experts chosen at random."""
    layout, rng = placeholder_layout(folder), np.random.default_rng(0)
    names = sorted(name for name in layout.names if is_routed(name) and name.endswith(".weight"))
    matrices = [layout.expert(name, expert) for name in names for expert in range(folder.config.experts)]
    count = max(1, PROBE_BYTES // matrices[0].nbytes)
    forget(folder)
    return _rate(folder.path, [matrices[index] for index in rng.permutation(len(matrices))[:count]])


def rate_of_scratch_file() -> float:
    """Bytes a second, for reads of the same size from the disk that holds the temporary folder."""
    rng = np.random.default_rng(0)
    offsets = np.arange(0, PROBE_BYTES, MATRIX_BYTES)
    content = rng.bytes(MATRIX_BYTES)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        if hasattr(fcntl, "F_NOCACHE"):
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        for _ in offsets:
            file.write(content)
        _forget(file.fileno())
        path = Path(file.name)
        matrices = [Entry(path.name, "U8", (MATRIX_BYTES,), int(offset)) for offset in rng.permutation(offsets)]
        return _rate(path.parent, matrices)


def forget(folder: Folder) -> None:
    """Takes a checkpoint out of the page cache, so that the next reads are cold. macOS has no such call."""
    for shard in folder.shards:
        with open(folder.path / shard, "rb") as file:
            _forget(file.fileno())


def _forget(descriptor: int) -> None:
    os.fsync(descriptor)  # only pages that have been written can go
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _rate(folder: Path, matrices: list[Entry]) -> float:
    reader = Reader(folder, {matrix.file for matrix in matrices})
    # Ones, so that no page is first touched while the clock runs.
    targets = np.ones((min(len(matrices), READS_QUEUED), max(matrix.nbytes for matrix in matrices)), np.uint8)
    reads: deque[Read] = deque()
    started = time.perf_counter()
    for index, matrix in enumerate(matrices):
        if len(reads) == len(targets):
            reader.finish([reads.popleft()])
        reads.append(reader.start([Copy(matrix, targets[index % len(targets), : matrix.nbytes], matrix.dtype)]))
    reader.finish(list(reads))
    return reader.traffic.bytes_read / (time.perf_counter() - started)
