"""Where things are kept between runs, and how two processes take turns at a folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import InputError


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "exaone-mlx" / name


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if another process holds the folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if the process has forked
    finally:
        os.close(descriptor)


@contextmanager
def claimed(folder: Path, busy_message: str, mode: int = 0o777) -> Iterator[None]:
    """Make and lock the folder of a long job that can resume. A second job is refused, and does not wait."""
    folder.mkdir(mode, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait=False))
        except BlockingIOError:
            raise InputError(busy_message) from None
        yield
