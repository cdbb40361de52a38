"""Lets a conversion resume: what was asked, and how far it got."""

import json
import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import mlx.core as mx

from ..checkpoint.files import UNFINISHED, SingleFile, TransferError
from ..checkpoint.writer import atomic, write_file
from ..config import Json
from ..errors import CheckpointError, InputError, require
from ..locations import locked

log = logging.getLogger(__name__)
JOB_FILE, STATE_FILE = "job.json", "state.safetensors"
NOT_CONTENT = (UNFINISHED, ".DS_Store")  # the Finder leaves the second in folders that it shows


@dataclass
class Saved:
    """A conversion's state after its first `state["done"]` shards."""

    state: Json
    arrays: dict[str, mx.array] = field(default_factory=dict)


def unfinished_job(output: Path) -> Json | None:
    """The source, size and options that the conversion in `output` was begun with, if there is one."""
    file = output / UNFINISHED / JOB_FILE
    if not file.is_file():
        return None
    try:
        job = json.loads(file.read_bytes())
    except ValueError:
        job = None
    valid = isinstance(job, dict) and isinstance(job.get("source"), str) and isinstance(job.get("size"), int)
    message = f"{file} is damaged, so the conversion's source and options are unknown; delete {output} to start again"
    require(valid, message, CheckpointError)
    return dict(job)


class Journal:
    """Owns the output folder from `with` until `finish`."""

    def __init__(self, output: Path, job: Json, revision: str | None = None) -> None:
        """`revision` is the name that the source was asked for by. It is recorded, but need not stay the same."""
        self.output = output
        self.job = json.loads(json.dumps(job))  # as it will be read back, so that the two compare equal
        self._revision = revision
        self.folder = output / UNFINISHED
        self._state_file = self.folder / STATE_FILE
        self._check_folder()

    def _check_folder(self) -> None:
        """It must be empty, or hold this same job."""
        earlier = unfinished_job(self.output)
        if earlier is None:
            in_use = self.output.is_file() or any(path.name not in NOT_CONTENT for path in self.output.glob("*"))
            remedy = "choose another --mlx-path, or delete it. To upload it, give --upload-repo without --hf-path"
            require(not in_use, f"{self.output} already exists; {remedy}")
            return
        changed = [name for name in self.job if earlier.get(name) != self.job[name]]
        values = ", ".join(f"{name}={earlier.get(name)}" for name in changed)
        require(
            not changed,
            f"{self.output} is an unfinished conversion with a different {' and '.join(changed)} (it has {values}); "
            "repeat the command that began it, or delete the folder",
        )

    def __enter__(self) -> Self:
        self.output.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.output, wait=False))
            except BlockingIOError:
                raise InputError(f"another conversion is writing to {self.output}") from None
            self._check_folder()  # again, as another conversion may have begun before we had the lock
            self.folder.mkdir(exist_ok=True)
            if not (self.folder / JOB_FILE).exists():
                write_file(self.folder / JOB_FILE, self.job | {"revision": self._revision})
            self._lock = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._lock.close()
        if error_type and issubclass(error_type, KeyboardInterrupt | OSError | TransferError):
            log.warning("Stopped. The finished shards are kept in %s; run the same command to resume.", self.output)

    def load(self) -> Saved | None:
        """The arrays are not read until they are evaluated."""
        if not self._state_file.exists():
            return None
        try:
            SingleFile(self._state_file)
        except CheckpointError:
            log.warning("%s is damaged; rebuilding it from the finished shards.", self._state_file)
            return None
        arrays, metadata = mx.load(str(self._state_file), return_metadata=True)
        return Saved(json.loads(metadata["state"]), arrays)

    def save(self, saved: Saved) -> None:
        with atomic(self._state_file) as file:
            mx.save_safetensors(file, saved.arrays, {"state": json.dumps(saved.state)})

    def finish(self) -> None:
        shutil.rmtree(self.folder)
