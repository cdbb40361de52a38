"""Lets a conversion resume: what was asked, and how far it got."""

import fcntl
import json
import shutil
from pathlib import Path
from typing import Self

import mlx.core as mx

from ..checkpoint.files import UNFINISHED
from ..checkpoint.writer import atomic, write_file
from ..config import Json
from ..errors import InputError, require


class Journal:
    """Owns the output folder from `with` until `finish`."""

    def __init__(self, output: Path, job: Json) -> None:
        self.output, self.job = output, json.loads(json.dumps(job))
        self.folder = output / UNFINISHED
        self._job_file, self._state_file = self.folder / "job.json", self.folder / "state.safetensors"
        taken = (
            output.exists()
            and not self._job_file.exists()
            and (output.is_file() or {*output.iterdir()} - {self.folder})
        )
        require(not taken, f"{output} already exists; choose another --mlx-path, or delete it")

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = open(self.folder / "lock", "w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise InputError(f"another conversion is writing to {self.output}") from None
        earlier = json.loads(self._job_file.read_bytes()) if self._job_file.exists() else self.job
        if changed := [name for name in self.job if earlier.get(name) != self.job[name]]:
            self._lock.close()
            raise InputError(
                f"{self.output} is an unfinished conversion with a different {' and '.join(changed)}; "
                "repeat the command that began it, or delete the folder"
            )
        write_file(self._job_file, self.job)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def load(self) -> tuple[Json, dict[str, mx.array]]:
        if not self._state_file.exists():
            return {}, {}
        arrays, metadata = mx.load(str(self._state_file), return_metadata=True)
        mx.eval(arrays)
        return json.loads(metadata["state"]), arrays

    def save(self, state: Json, arrays: dict[str, mx.array]) -> None:
        with atomic(self._state_file) as file:
            mx.save_safetensors(file, arrays, {"state": json.dumps(state)})

    def finish(self) -> None:
        shutil.rmtree(self.folder)
