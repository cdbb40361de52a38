"""The private folder that a run works in, and from which it resumes."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx

from ..checkpoint.writer import PRIVATE, atomic, write_file
from ..config import Json
from ..errors import InputError, require
from ..locations import locked

PROGRESS_FILE, CHECKPOINT_FILE, BEST_FILE = "progress.json", "checkpoint", "best"


@dataclass
class Progress:
    job: Json  # what must be the same for a run to resume
    seconds: float = 0.0  # spent so far, over all attempts
    collected: bool = False
    before: Json | None = None  # the starting layer's acceptance
    judging_seconds: float = 0.0  # what measuring that took
    best_score: float = 0.0
    training_began: float = 0.0  # in the same seconds


class Workspace:
    def __init__(self, folder: Path, job: Json, started: float) -> None:
        self.folder = folder
        self.best = folder / BEST_FILE  # the best drafter so far
        self.progress = Progress(job)
        self.is_resumed = (folder / PROGRESS_FILE).exists()
        if self.is_resumed:
            self.progress = Progress(**json.loads((folder / PROGRESS_FILE).read_bytes()))
        changed = " and ".join(name for name, value in job.items() if self.progress.job.get(name) != value)
        remedy = "repeat the command that began it, or delete that folder"
        require(not changed, f"{folder} holds an unfinished run with a different {changed}; {remedy}")
        self._origin = started - self.progress.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def save(self) -> None:
        self.progress.seconds = self.seconds
        write_file(self.folder / PROGRESS_FILE, asdict(self.progress), PRIVATE)

    def save_checkpoint(self, state: dict[str, mx.array]) -> None:
        with atomic(self.folder / CHECKPOINT_FILE, PRIVATE) as file:
            mx.save_safetensors(file, state)
        self.save()

    def checkpoint(self) -> dict[str, mx.array]:
        """Empty if there is none yet."""
        path = self.folder / CHECKPOINT_FILE
        if not path.exists():
            return {}
        state: dict[str, mx.array] = mx.load(str(path), format="safetensors")
        mx.eval(state)  # the GPU's watchdog would not let it wait for the disk
        return state


def folder_for(output: Path) -> Path:
    return output.with_name(f".{output.name}.unfinished")


@contextmanager
def open_workspace(output: Path, job: Json, started: float) -> Iterator[Workspace]:
    """It is removed at the end, unless an interrupted run has left something to resume from."""
    folder = folder_for(output)
    folder.mkdir(mode=0o700, exist_ok=True)  # states give away the text that they were computed from
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait=False))
        except BlockingIOError:
            raise InputError(f"another run is training {output}") from None
        workspace = Workspace(folder, job, started)
        workspace.save()
        try:
            yield workspace
        except BaseException:
            if [path.name for path in folder.iterdir()] == [PROGRESS_FILE]:
                shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)
