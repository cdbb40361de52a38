"""Records that count only while their process runs. Each is a file of JSON that the process keeps locked."""

import fcntl
import glob
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def published(folder: Path, content: Any) -> Iterator[None]:
    """Only this user can read the record. The system unlocks it however the process ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(dir=folder)
    path = Path(f"{unfinished}.json")
    with open(descriptor, "wb", buffering=0) as file, ExitStack() as at_end:
        at_end.callback(_remove, Path(unfinished))
        at_end.callback(_remove, path)
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(json.dumps(content).encode())
        os.rename(unfinished, path)  # readers never see a record that is unlocked or half written
        yield


def live_records(folder: Path) -> Iterator[Any]:
    """Also removes the records of processes that were killed."""
    for name in sorted(glob.glob("*.json", root_dir=folder)):  # `Path.glob` raises if the folder cannot be reached
        with suppress(OSError, ValueError), open(folder / name, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if os.fstat(file.fileno()).st_uid == os.getuid():
                    yield json.load(file)
            else:
                _remove(folder / name)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
