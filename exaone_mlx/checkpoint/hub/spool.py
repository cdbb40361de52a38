"""Downloads a checkpoint ahead of a job that reads it in stages, into a folder that holds a few stages at a time.

A layer of the real model is 10 GB, too much to hold in memory beside calibration. On disk it also outlasts a kill,
and may be read twice or in any order, while each byte is fetched once.
"""

import os
import tempfile
import threading
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from ...support.threads import DaemonPool
from ..files import CONNECTIONS, Entry, Files, RemoteFiles, read_part
from ..writer import errors_naming

PIECE_BYTES = 64 * 2**20  # the most that one request asks for
STAGES_HELD = 2  # the one being read, and the next


class Stages(NamedTuple):
    """The first and the last stage that read something."""

    first: int
    last: int


@dataclass(frozen=True, order=True)
class Piece:
    """Neighbouring tensors that the same stages read, or a part of a large one."""

    stages: Stages
    file: str
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def name(self) -> str:
        return f"{self.file}.{self.start}-{self.end}"

    def is_followed_by(self, other: "Piece") -> bool:
        return self.stages == other.stages and self.file == other.file and self.end == other.start


def plan_pieces(stages: list[list[Entry]]) -> list[Piece]:
    """The pieces, in the order in which the stages need them."""
    readers: dict[Entry, Stages] = {}
    for stage, entries in enumerate(stages):
        for entry in entries:
            first = readers[entry].first if entry in readers else stage
            readers[entry] = Stages(first, stage)

    tensors = [
        Piece(read_by, entry.file, entry.offset, entry.offset + entry.nbytes) for entry, read_by in readers.items()
    ]
    runs: list[Piece] = []
    for tensor in sorted(tensors):
        if runs and runs[-1].is_followed_by(tensor):
            runs[-1] = replace(runs[-1], end=tensor.end)
        else:
            runs.append(tensor)

    pieces = []
    for run in runs:
        for start in range(run.start, run.end, PIECE_BYTES):
            pieces.append(replace(run, start=start, end=min(start + PIECE_BYTES, run.end)))
    return pieces


def capacity(pieces: list[Piece]) -> int:
    """The most that a spool of these pieces holds."""
    kept = sum(piece.size for piece in pieces if piece.stages.first != piece.stages.last)
    stage_bytes: Counter[int] = Counter()
    for piece in pieces:
        if piece.stages.first == piece.stages.last:
            stage_bytes[piece.stages.first] += piece.size
    return kept + sum(size for _, size in stage_bytes.most_common(STAGES_HELD))


class Spool(Files):
    """`repo`, with `pieces` prefetched inside a `with` block. One thread reads, and calls `begin` at each stage."""

    def __init__(self, repo: RemoteFiles, folder: Path, pieces: list[Piece]) -> None:
        self.name, self.sizes = repo.name, repo.sizes
        self._repo = repo
        self._folder = folder
        self._capacity = capacity(pieces)
        self._upcoming = deque(pieces)
        self._held: dict[Piece, Future[None]] = {}  # on disk, or on the way there
        self._by_file: dict[str, list[Piece]] = defaultdict(list)
        for piece in sorted(pieces, key=lambda piece: piece.start):
            self._by_file[piece.file].append(piece)
        self._threads = DaemonPool(CONNECTIONS, "exaone-mlx-download")
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        self._folder.mkdir(exist_ok=True)
        sizes = {piece.name: piece.size for piece in self._upcoming}
        for path in self._folder.iterdir():  # left by an earlier run
            if path.stat().st_size != sizes.get(path.name):
                path.unlink()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for fetch in self._held.values():
            fetch.cancel()

    def version(self) -> str:
        return self._repo.version()

    def begin(self, stage: int) -> None:
        """Delete what only earlier stages read, and fill the room with what comes next."""
        for piece in [piece for piece in self._held if piece.stages.last < stage]:
            self._held.pop(piece).result()  # in case the stage never read it, and it is still being written
            (self._folder / piece.name).unlink(missing_ok=True)
        room = self._capacity - sum(piece.size for piece in self._held)
        while self._upcoming and self._upcoming[0].size <= room:
            piece = self._upcoming.popleft()
            self._held[piece] = self._threads.submit(self._fetch, piece)
            room -= piece.size

    def read_range(self, file: str, offset: int, size: int) -> bytes:
        parts = []
        end = offset + size
        while offset < end:
            piece = self._piece_at(file, offset)
            if piece is None:  # no stage announced this range
                parts.append(self._repo.read_range(file, offset, end - offset))
                break
            self._held[piece].result()
            count = min(end, piece.end) - offset
            parts.append(read_part(self._folder / piece.name, offset - piece.start, count))
            offset += count
        return b"".join(parts)

    def _piece_at(self, file: str, offset: int) -> Piece | None:
        pieces = self._by_file[file]
        started = bisect_right(pieces, offset, key=lambda piece: piece.start)
        if started == 0:
            return None
        piece = pieces[started - 1]
        return piece if offset < piece.end and piece in self._held else None

    def _fetch(self, piece: Piece) -> None:
        path = self._folder / piece.name
        if path.exists():
            return
        # The name is unique, because a stopped run's threads may still be writing when the next run begins.
        with errors_naming(path), tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as partial:
            for chunk in self._repo.chunks(piece.file, piece.start, piece.size, self._stop):
                partial.write(chunk)
            partial.flush()
            os.fsync(partial.fileno())
        if not self._stop.is_set():
            os.replace(partial.name, path)
