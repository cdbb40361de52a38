"""The private folder that a run works in and resumes from, with the examples that it has collected."""

import json
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from ..checkpoint.writer import PRIVATE, atomic, write_file
from ..config import Json
from ..errors import require
from ..support.folders import LOCK_FILE, claimed

PROGRESS_FILE, CHECKPOINT_FILE, BEST_FILE = "progress.json", "checkpoint", "best"
TICK_SECONDS = 0.2
LONGEST_TICK = 1.0  # a longer gap between two ticks means that the process was not running

STATE_TYPE = np.float16  # after the final norm, values are well within its range


class WorkingClock:
    """Counts seconds while the process runs, and stands still while it is suspended or the machine sleeps."""

    def __init__(self, seconds: float) -> None:
        self._last_tick = (seconds, time.monotonic())  # one tuple, so that a reader never sees half of a tick
        self._closed = threading.Event()
        threading.Thread(target=self._tick, name="exaone-mlx-clock", daemon=True).start()

    @property
    def seconds(self) -> float:
        seconds, ticked_at = self._last_tick
        return seconds + min(time.monotonic() - ticked_at, LONGEST_TICK)

    def close(self) -> None:
        self._closed.set()

    def _tick(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            self._last_tick = (self.seconds, time.monotonic())


@dataclass
class RunState:
    """progress.json stores these fields by name."""

    job: Json  # what must be the same for a run to resume
    seconds: float = 0.0  # of work so far, over all attempts
    collected: bool = False
    before: Json | None = None  # the starting layer's acceptance
    judging_seconds: float = 0.0  # how long measuring that acceptance took
    best_score: float = 0.0  # the best checkpoint's `Trainer.validate`
    training_began: float = 0.0  # on the same clock as `seconds`


class Workspace:
    def __init__(self, folder: Path, job: Json) -> None:
        self.folder = folder
        self.best = folder / BEST_FILE  # the best drafter so far
        self.progress = RunState(job)
        self.is_resumed = (folder / PROGRESS_FILE).exists()
        if self.is_resumed:
            self.progress = RunState(**json.loads((folder / PROGRESS_FILE).read_bytes()))
        changed = " and ".join(name for name, value in job.items() if self.progress.job.get(name) != value)
        remedy = "repeat the command that began it, or delete that folder"
        require(not changed, f"{folder} holds an unfinished run with a different {changed}; {remedy}")
        self._clock = WorkingClock(self.progress.seconds)
        self.close = self._clock.close

    @property
    def seconds(self) -> float:
        return self._clock.seconds

    def save(self) -> None:
        self.progress.seconds = self.seconds
        write_file(self.folder / PROGRESS_FILE, asdict(self.progress), PRIVATE)

    def save_checkpoint(self, state: dict[str, mx.array]) -> None:
        with atomic(self.folder / CHECKPOINT_FILE, PRIVATE) as file:
            mx.save_safetensors(file, state)
        self.save()

    def checkpoint(self) -> dict[str, mx.array]:
        """The trainer's saved state, which is empty before the first checkpoint."""
        path = self.folder / CHECKPOINT_FILE
        if not path.exists():
            return {}
        state: dict[str, mx.array] = mx.load(str(path), format="safetensors")
        mx.eval(state)  # the GPU's watchdog would not let it wait for the disk
        return state


def folder_for(output: Path) -> Path:
    return output.with_name(f".{output.name}.unfinished")


@contextmanager
def open_workspace(output: Path, job: Json) -> Iterator[Workspace]:
    """The folder is removed at the end, unless a failed or interrupted run has left something to resume from."""
    folder = folder_for(output)
    # The folder is private, because hidden states give away the text that they were computed from.
    with claimed(folder, f"another run is training {output}", 0o700), closing(Workspace(folder, job)) as workspace:
        workspace.save()
        try:
            yield workspace
        except BaseException:
            if {path.name for path in folder.iterdir()} == {PROGRESS_FILE, LOCK_FILE}:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)  # a network share keeps the folder while its lock is open


@dataclass(frozen=True)
class Example:
    """Row p has token p, and the trunk's output there. The rows before `first` are context only."""

    number: int
    rows: int
    first: int  # the first row from which the engine would draft
    position: int  # of row 0: the start of a long prompt is not kept
    seed: int
    held_out: bool
    language: str
    thinking: bool

    @property
    def drafted_rows(self) -> int:
        """The last row has no later state to be compared with."""
        return self.rows - 1 - self.first


class Examples:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.all: list[Example] = []
        self.nbytes = 0
        for path in sorted(folder.glob("*.states")):
            with safe_open(path, "numpy") as file:
                self.all.append(Example(**json.loads(file.metadata()["example"])))
            self.nbytes += path.stat().st_size

    @property
    def training(self) -> list[Example]:
        return sorted((example for example in self.all if not example.held_out), key=lambda example: example.number)

    @property
    def held_out(self) -> list[Example]:
        return sorted((example for example in self.all if example.held_out), key=lambda example: example.number)

    def add(self, example: Example, tokens: list[int], states: np.ndarray) -> None:
        content = save(
            {"tokens": np.array(tokens, np.int32), "states": states}, {"example": json.dumps(asdict(example))}
        )
        write_file(self._path(example), content, PRIVATE)
        self.all.append(example)
        self.nbytes += len(content)

    def discard(self) -> None:
        while self.all:
            self._path(self.all.pop()).unlink()
        self.nbytes = 0

    def read(self, example: Example, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and the hidden states of these rows."""
        with safe_open(self._path(example), "numpy") as file:
            return file.get_slice("tokens")[rows], file.get_slice("states")[rows]

    def _path(self, example: Example) -> Path:
        return self._folder / f"{example.number:08}.states"
