"""The files of a checkpoint: its JSON, and its safetensors headers and byte ranges."""

import fnmatch
import hashlib
import json
import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import mlx.core as mx
import numpy as np

from ..config import Config, Json
from ..errors import CheckpointError, require

T = TypeVar("T")
R = TypeVar("R")
DEMO = Path(__file__).parents[1] / "demo"
INDEX = "model.safetensors.index.json"
MTP_FILE = "model-mtp.safetensors"
MTP_PREFIX = "mtp."  # of the MTP layer's tensors
DRAFTER_FILE = "drafter.safetensors"  # replaces the MTP layer. mlx-lm reads only model*.safetensors.
UNFINISHED = ".unfinished"  # the folder that holds a conversion's state until it is complete
DTYPES = {
    "F32": mx.float32,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "U32": mx.uint32,
    "I32": mx.int32,
    "U8": mx.uint8,
    "F8_E4M3": mx.uint8,
}
TYPE_NAMES = {str(dtype): name for name, dtype in reversed(DTYPES.items())}  # reversed, so that uint8 is U8
LENGTH_BYTES = 8  # a safetensors file starts with the length of its header
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
SAMPLE_BYTES = 256  # of each tensor, in a fingerprint
CONNECTIONS = 8  # to a remote checkpoint
HUB_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}")  # a folder in the Hub's cache
DSPARK_HEAD = "mtp.markov_head"  # a DSpark drafter's tensors are also named mtp.*, but it is no MTP layer


class TransferError(CheckpointError):
    """A checkpoint's host could not be reached, or refused."""


class Entry(NamedTuple):
    """Where one tensor is stored."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].size

    def placeholder(self) -> mx.array:
        """An array of the right shape and type, which is free until it is evaluated."""
        return mx.zeros(self.shape, DTYPES[self.dtype])


def read_part(path: Path, offset: int, size: int) -> bytes:
    with open(path, "rb") as stream:
        stream.seek(offset)
        return stream.read(size)


class Files(ABC):
    """A checkpoint wherever it is kept. `sizes` lists the files at its top level."""

    name: str
    sizes: dict[str, int]

    @abstractmethod
    def read_range(self, file: str, offset: int, size: int) -> bytes: ...

    @abstractmethod
    def version(self) -> str:
        """Changes whenever the weights may have."""

    def at(self, version: str) -> "Files | None":
        """This checkpoint as it was when it had that `version`. None if that is another's, or is not kept."""
        return self if self.has_weights and self.version() == version else None

    @property
    def title(self) -> str:
        """What the model is called, where `name` says where it is."""
        return self.name

    @property
    def download_size(self) -> int:
        """The bytes of its weights that are not on this machine."""
        return 0

    @property
    def has_weights(self) -> bool:
        return any(file.endswith(".safetensors") for file in self.sizes)

    def read_each(self, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Where reads have to wait for a network, they run side by side."""
        return [read(item) for item in items]

    def read_bytes(self, file: str) -> bytes:
        require(file in self.sizes, f"{self.name} has no {file}", CheckpointError)
        return self.read_range(file, 0, self.sizes[file])

    def read_json(self, file: str, optional: bool = False) -> Json:
        if optional and file not in self.sizes:
            return {}
        try:
            content = json.loads(self.read_bytes(file))
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.name}/{file} is not valid JSON: {error}") from None
        require(isinstance(content, dict), f"{self.name}/{file} is not a JSON object", CheckpointError)
        return content

    @cached_property
    def raw_config(self) -> Json:
        return self.read_json("config.json")

    @cached_property
    def config(self) -> Config:
        return Config.parse(self.raw_config)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        """The file that each tensor is in, by the index. Empty without an index, or with another checkpoint's."""
        weight_map = self.read_json(INDEX, optional=True).get("weight_map", {})
        valid = isinstance(weight_map, dict) and all(isinstance(file, str) for file in weight_map.values())
        require(valid, f"{self.name}/{INDEX} is damaged; fetch it again", CheckpointError)
        # Some converters copy the original's index. mlx-lm never reads an index, so such models are in use.
        is_anothers = self._shards_by_name and self.sizes.keys().isdisjoint(weight_map.values())
        return {} if is_anothers else dict(weight_map)

    @property
    def _shards_by_name(self) -> set[str]:
        return set(fnmatch.filter(self.sizes, "model*.safetensors")) - {MTP_FILE}

    @cached_property
    def shards(self) -> list[str]:
        """The files that the index lists or, without an index, every model*.safetensors."""
        shards = set(self._weight_map.values())
        missing = sorted(shards - self.sizes.keys())
        require(not missing, f"{self.name} lacks {', '.join(missing[:5])}, which its index lists", CheckpointError)
        shards = shards or self._shards_by_name
        require(shards, f"{self.name} has no model*.safetensors", CheckpointError)
        if MTP_FILE in self.sizes:  # --add-mtp leaves the index as it is
            shards.add(MTP_FILE)
        return sorted(shards)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return self._entries_in(self.shards)

    def entries_under(self, prefix: str) -> dict[str, Entry]:
        """The entries whose names start with `prefix`. Shards that the index rules out are not opened."""
        listed = set(self._weight_map.values())
        holding = {file for name, file in self._weight_map.items() if name.startswith(prefix)}
        entries = self._entries_in([file for file in self.shards if file in holding or file not in listed])
        return {name: entry for name, entry in entries.items() if name.startswith(prefix)}

    @cached_property
    def _headers(self) -> dict[str, dict[str, Entry]]:
        """The headers read so far, by file."""
        return {}

    def _entries_in(self, shards: list[str]) -> dict[str, Entry]:
        unread = [file for file in shards if file not in self._headers]
        self._headers.update(zip(unread, self.read_each(self._header, unread), strict=True))
        entries: dict[str, Entry] = {}
        for file in shards:
            header = self._headers[file]
            if any(name.startswith(DSPARK_HEAD) for name in header):
                header = {name: entry for name, entry in header.items() if not name.startswith(MTP_PREFIX)}
            entries |= header
        return entries

    def _header(self, file: str) -> dict[str, Entry]:
        size = self.sizes[file]
        damaged = f"{self.name}/{file} is truncated or damaged; fetch it again"
        length = int.from_bytes(self.read_range(file, 0, min(LENGTH_BYTES, size)), "little")
        start = LENGTH_BYTES + length  # of the tensors
        require(length > 0 and start <= min(size, MAX_HEADER_BYTES), damaged, CheckpointError)
        try:
            header = json.loads(self.read_range(file, LENGTH_BYTES, length))
            header.pop("__metadata__", None)
            entries = {}
            for name, field in header.items():
                dtype, shape, (begin, end) = field["dtype"], tuple(field["shape"]), field["data_offsets"]
                unknown_type = f"{name} in {self.name}/{file} has type {dtype}, which is not implemented"
                require(dtype in DTYPES, unknown_type, CheckpointError)
                are_counts = all(type(number) is int and 0 <= number <= size for number in (*shape, begin, end))
                entries[name] = entry = Entry(file, dtype, shape, start + begin)
                require(are_counts and end - begin == entry.nbytes and start + end <= size, damaged, CheckpointError)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise CheckpointError(damaged) from None
        return entries

    def tensor(self, name: str, rows: slice = slice(None)) -> mx.array:
        """A tensor, or a range along its first axis, read with nothing around it."""
        return self.read_entry(self.entries[name], rows)

    def read_entry(self, entry: Entry, rows: slice = slice(None)) -> mx.array:
        length, *row_shape = entry.shape or (1,)
        first, end, _ = rows.indices(length)
        count, row_bytes = end - first, entry.nbytes // length
        data = self.read_range(entry.file, entry.offset + first * row_bytes, count * row_bytes)
        # As bytes, since numpy has no bfloat16. In rows, since one axis of an MLX array holds under 2**31 items.
        raw = mx.array(np.frombuffer(data, np.uint8).reshape(count, row_bytes))
        return raw.view(DTYPES[entry.dtype]).reshape(count, *row_shape)

    def fingerprint(self) -> str:
        """A digest that is the same for copies of a checkpoint on two machines: of config, headers and some weights."""
        digest = hashlib.sha256(repr((self.config, sorted(self.entries.items()))).encode())
        for _, entry in sorted(self.entries.items()):
            digest.update(self.read_range(entry.file, entry.offset, min(entry.nbytes, SAMPLE_BYTES)))
        return digest.hexdigest()


class RemoteFiles(Files):
    """A checkpoint that is read over a network, except for the files that are `cached` here."""

    revision: str
    cached: dict[str, Path]
    offline: bool  # its host did not answer, so only the cached files are known

    @property
    def download_size(self) -> int:
        return sum(self.sizes[file] for file in self.shards if file not in self.cached) if self.has_weights else 0

    @abstractmethod
    def chunks(self, file: str, offset: int, size: int, stop: threading.Event | None = None) -> Iterator[bytes]:
        """The range as it arrives. `stop` ends it early."""


class Folder(Files):
    def __init__(self, path: Path, unfinished: bool = False) -> None:
        require(path.is_dir(), f"{path} is not a folder", CheckpointError)
        self.path, self.name = path, str(path)
        self.sizes = {file.name: file.stat().st_size for file in path.iterdir() if file.is_file()}
        usable = unfinished or "config.json" in self.sizes or not (path / UNFINISHED).exists()
        require(usable, f"{path} is an unfinished conversion; run the same command to resume", CheckpointError)

    @property
    def title(self) -> str:
        """The folder's name, or the repository's id if the folder is a snapshot, whose name is only a commit."""
        path = self.path.resolve()
        snapshot = HUB_SNAPSHOT.fullmatch(str(path))
        return "/".join(snapshot.groups()) if snapshot else path.name

    def read_range(self, file: str, offset: int, size: int) -> bytes:
        return read_part(self.path / file, offset, size)

    def version(self) -> str:
        # Hashing 160 GB would take minutes at each start; any write changes a file's time.
        times = [(self.path / file).stat().st_mtime_ns for file in self.shards]
        return hashlib.sha256(repr((self.fingerprint(), times)).encode()).hexdigest()


class SingleFile(Folder):
    """One safetensors file of a folder that is not a checkpoint yet. Raises CheckpointError unless it is whole."""

    def __init__(self, path: Path) -> None:
        require(path.is_file(), f"{path} is missing", CheckpointError)
        super().__init__(path.parent, unfinished=True)
        self.raw_config = {}
        self.entries = self._header(path.name)
