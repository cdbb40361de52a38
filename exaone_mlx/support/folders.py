"""Where things are kept between runs, and how two processes take turns at a folder."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from .volumes import exclude_from_backups, exclude_from_sync

LOCK_FILE = ".exaone-mlx.lock"
CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"  # of a CACHEDIR.TAG, which other backup programs obey

WITHOUT_SAVED_SETTINGS = {"XDG_CONFIG_HOME": os.devnull}  # for a child process that must run with the defaults


def cache_folder(name: str) -> Path:
    """The folder may not exist yet. Backups leave it out."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "exaone-mlx"
    with suppress(OSError):  # whoever writes there reports a folder that cannot be written
        if not (root / "CACHEDIR.TAG").exists():
            root.mkdir(parents=True, exist_ok=True)
            exclude_from_backups(root)
            (root / "CACHEDIR.TAG").write_text(CACHE_TAG)
    return root / name


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "exaone-mlx"


def files_digest(*sources: str | Path | None) -> str:
    """Changes when a model's, an adapter's or a drafter's files are replaced. A Hub id has no files here."""
    files = []
    for source in filter(None, sources):
        path = Path(os.path.realpath(os.path.expanduser(source)))
        with suppress(OSError):  # a load says what is wrong
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                if file.suffix in (".json", ".jinja", ".safetensors"):
                    status = file.stat()
                    files.append((file, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(files).encode()).hexdigest()


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if another process holds the folder.

    The lock is on a file, since a network share cannot lock a folder. The file is there only while it is locked.
    """
    path = folder / LOCK_FILE
    while True:
        with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not _is_still_at(path, file):  # the last holder removed this file while we waited for it
                continue
            try:
                yield
            finally:
                if _is_still_at(path, file):
                    path.unlink()
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process has forked
            return


def _is_still_at(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


@contextmanager
def claimed(folder: Path, busy_message: str, mode: int = 0o777) -> Iterator[None]:
    """Make and lock the folder of a long job that can resume. A second job is refused, and does not wait."""
    folder.mkdir(mode, parents=True, exist_ok=True)
    exclude_from_sync(folder)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait=False))
        except BlockingIOError:
            raise InputError(busy_message) from None
        yield
