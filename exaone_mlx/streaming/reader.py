"""Reads parts of a checkpoint's files into memory that the caller owns: in parallel, and past the page cache."""

import fcntl
import os
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..checkpoint.files import Entry
from ..errors import CheckpointError
from ..support.threads import DaemonPool

THREADS = 8  # an SSD reaches its full rate only with several reads under way
BFLOAT16_NAN = 0x7FC0


@dataclass
class Traffic:
    """Totals since the model was loaded. An expert counts once in a layer's pass, however many rows chose it."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    seconds_waited: float = 0.0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(
            self.hits - earlier.hits,
            self.misses - earlier.misses,
            self.bytes_read - earlier.bytes_read,
            self.seconds_waited - earlier.seconds_waited,
        )


class Copy(NamedTuple):
    """A range of a file, and the memory that it goes to."""

    source: Entry
    target: np.ndarray  # bytes
    dtype: str  # the target's, by its name in safetensors


Read = Future[None]


class Reader:
    def __init__(self, folder: Path, files: Iterable[str]) -> None:
        self.traffic = Traffic()
        self._files = {file: StoredFile(folder.absolute() / file) for file in files}
        self._threads = DaemonPool(THREADS, "exaone-mlx-experts")

    def start(self, copies: Sequence[Copy]) -> Read:
        """One thread makes the copies. Nothing else may touch their targets until the read is done."""
        self.traffic.bytes_read += sum(each.source.nbytes for each in copies)
        return self._threads.submit(_copy_all, self._files, copies)

    def check_files(self) -> None:
        """Raises what a read would raise now, if any file is missing, unreadable or changed. Any thread may ask."""
        for file in self._files.values():
            file.read_into(np.empty(1, np.uint8), 0)

    def wait(self, reads: Sequence[Read]) -> BaseException | None:
        """Waits for every read, even after one has failed, and returns the first error."""
        started = time.perf_counter()
        errors = [read.exception() for read in reads]
        self.traffic.seconds_waited += time.perf_counter() - started
        return next(filter(None, errors), None)

    def finish(self, reads: Sequence[Read]) -> None:
        """`wait`, but the error is raised."""
        if error := self.wait(reads):
            raise CheckpointError(str(error))


class StoredFile:
    """The file is opened for each read, so that a disk that comes back works again, and no descriptors are held."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = _version(path.stat())

    def read_into(self, target: np.ndarray, offset: int) -> None:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                _read_uncached(descriptor, target, offset)
                # Asked after the read, since a change during it would give other weights too.
                is_unchanged = _version(os.fstat(descriptor)) == self._version
            finally:
                os.close(descriptor)
        except OSError as error:
            raise CheckpointError(f"cannot read an expert from {self.path}: {error.strerror}") from None
        except EOFError:
            raise CheckpointError(f"cannot read an expert from {self.path}: the file ends too soon") from None
        if not is_unchanged:
            raise CheckpointError(f"{self.path} has changed since the model was loaded; load it again")


def _version(status: os.stat_result) -> tuple[int, int]:
    """A touched file counts as changed: telling it from a rewritten one would take a digest of every expert."""
    return status.st_size, status.st_mtime_ns


def _read_uncached(descriptor: int, target: np.ndarray, offset: int) -> None:
    """The pool already keeps what is worth keeping. A second copy in the page cache would only crowd other programs."""
    if hasattr(fcntl, "F_NOCACHE"):  # macOS
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # or Linux would read on into the next expert
    _read_all(descriptor, target, offset)
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, target.nbytes, os.POSIX_FADV_DONTNEED)


def _read_all(descriptor: int, target: np.ndarray, offset: int) -> None:
    done = 0
    while done < target.nbytes:
        count = os.preadv(descriptor, [target[done:].data], offset + done)
        if not count:
            raise EOFError
        done += count


def _copy_all(files: dict[str, StoredFile], copies: Sequence[Copy]) -> None:
    for source, target, dtype in copies:
        if source.dtype == dtype:
            files[source.file].read_into(target, source.offset)
        else:
            stored = np.empty(source.nbytes, np.uint8)
            files[source.file].read_into(stored, source.offset)
            target[:] = _from_float32(_to_float32(stored, source.dtype), dtype).view(np.uint8)


# For a model that runs in another type than it is stored in. numpy has no bfloat16, which is a float32's upper half.


def _to_float32(stored: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "BF16":
        return np.left_shift(stored.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return stored.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32, copy=False)


def _from_float32(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype != "BF16":
        return values.astype(np.float16 if dtype == "F16" else np.float32, copy=False)
    bits = values.view(np.uint32)
    is_odd = (bits >> 16) & 1
    rounded = (bits + 0x7FFF + is_odd) >> 16  # to the nearest, and a tie to the even one
    return np.where(np.isnan(values), BFLOAT16_NAN, rounded).astype(np.uint16)
