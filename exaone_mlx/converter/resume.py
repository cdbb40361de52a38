"""Lets a conversion resume: what was asked, how far it got, and what it knew between two shards."""

import json
import logging
import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import mlx.core as mx

from ..checkpoint.files import UNFINISHED, SingleFile, TransferError
from ..checkpoint.loader import StoredWeights, placeholder_layout
from ..checkpoint.writer import Shard, atomic, write_file
from ..config import Json
from ..errors import CheckpointError, InputError, require
from ..model.linear import PARTS, Format, Linear
from ..support.folders import locked
from .calibrate import Calibrator
from .matrix import Quantizer
from .plan import Formats, Plan, Unit
from .report import Report
from .rounding import Inputs, Streams
from .steps import Step

log = logging.getLogger(__name__)
JOB_FILE, STATE_FILE = "job.json", "state.safetensors"
NOT_CONTENT = (UNFINISHED, ".DS_Store")  # the Finder leaves the second in folders that it shows

# Raise this when the calibration text, the streams or the measured sensitivities change their meaning.
# A state saved by another method is not used, but rebuilt from the finished shards. The first was not numbered.
METHOD = 2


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


def is_current(saved: Saved) -> bool:
    return saved.state.get("method") == METHOD


def snapshot(done: int, plan: Plan, calibrator: Calibrator | None, report: Report | None) -> Saved:
    saved = Saved({"method": METHOD, "done": done, "decided": plan.decided, "measured": plan.measured})
    saved.state["report"] = asdict(report) if report else None
    if calibrator:
        saved.state |= {"documents": calibrator.documents, "streams": list(calibrator.streams)}
        for name, streams in calibrator.streams.items():
            for side, documents in vars(streams).items():
                saved.arrays |= {f"{name}.{side}.{i}": array for i, array in enumerate(documents)}
    return saved


def decided_formats(saved: Saved) -> Formats:
    return {name: Format(*format) if format else None for name, format in saved.state["decided"].items()}


def restore_plan(saved: Saved, plan: Plan, calibrator: Calibrator | None) -> None:
    state = saved.state
    plan.decided = decided_formats(saved)
    plan.measured = state["measured"]
    if calibrator:
        # A template may print the date, so the text is not rendered again.
        calibrator.documents = state["documents"]
        calibrator.held_out = calibrator.documents[-len(calibrator.held_out) :]


def restore_outputs(saved: Saved, calibrator: Calibrator | None) -> Report | None:
    """Gives the calibrator its hidden states back, and returns the report if it was made."""
    if calibrator:
        mx.eval(saved.arrays)  # read from disk now: the GPU's watchdog would not let it wait for that
        for name in saved.state["streams"]:
            original = [saved.arrays[f"{name}.original.{i}"] for i in range(len(calibrator.documents))]
            quantized = [saved.arrays[f"{name}.quantized.{i}"] for i in range(len(calibrator.held_out))]
            calibrator.streams[name] = Streams(original, quantized)
    report = saved.state["report"]
    return Report(**report) if report else None


class FinishedShard(Shard):
    """A shard that an earlier run wrote. It takes no tensors, and gives back those that it has."""

    def __init__(self, path: Path, units: list[Unit], dtype: mx.Dtype) -> None:
        """Raises CheckpointError unless the file is whole, and has each of the units."""
        self.file = SingleFile(path)
        self.formats: Formats = {}
        self._experts_taken: Counter[Unit] = Counter()
        headers = StoredWeights(placeholder_layout(self.file), dtype, lazy=True)
        for unit in units:
            stack = [unit.stack] if unit.stack else []
            for name, rows in zip(unit.paths, unit.rows, strict=True):
                self.formats[unit.name] = headers.linear(name, *stack, rows, unit.columns).format

    def append(self, name: str, piece: mx.array, length: int | None = None) -> None:
        pass

    def take(self, unit: Unit, experts: int) -> Linear:
        """What the next `write_unit` of this unit wrote: all of it, or the next `experts` of a stack."""
        first = self._experts_taken[unit]
        self._experts_taken[unit] += experts

        def read(name: str) -> mx.array:
            if unit.stack:
                return self.file.tensor(name, slice(first, first + experts))
            return self.file.tensor(name)[None]

        parts = [part for part in PARTS if f"{unit.name}.{part}" in self.file.entries]
        arrays = [mx.concatenate([read(f"{path}.{part}") for path in unit.paths], axis=1) for part in parts]
        return Linear(arrays, self.formats[unit.name])


def finished_shards(output: Path, steps: list[Step], dtype: mx.Dtype) -> dict[str, FinishedShard]:
    """By file name. Those that are missing or damaged are left out."""
    finished = {}
    for step in steps:
        try:
            finished[step.file] = FinishedShard(output / step.file, step.units, dtype)
        except CheckpointError:
            continue
    return finished


class ReplayingQuantizer(Quantizer):
    def write(self, unit: Unit, weights: mx.array, inputs: Inputs) -> Linear:
        if isinstance(self.shard, FinishedShard):
            return self.shard.take(unit, experts=len(weights))
        return super().write(unit, weights, inputs)


class ReplayingCalibrator(Calibrator):
    def _quantizer(self, shard: Shard) -> Quantizer:
        return ReplayingQuantizer(self.source, self.plan, shard)
