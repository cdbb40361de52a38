"""Lets a conversion resume: what was asked, how far it got, and what it knew between two shards."""

import glob
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx

from ..checkpoint.files import UNFINISHED, Files, SingleFile, TransferError
from ..checkpoint.writer import atomic, write_file
from ..config import Json
from ..errors import CheckpointError, require
from ..model.linear import Format
from ..support.folders import LOCK_FILE, claimed
from .calibrate import Calibrator
from .matrix import HiddenStates
from .plan import Formats, Plan
from .publish import name_stem
from .report import QualityReport

log = logging.getLogger(__name__)
JOB_FILE, STATE_FILE = "job.json", "state.safetensors"
NOT_CONTENT = (UNFINISHED, LOCK_FILE, ".DS_Store")  # the Finder leaves the last in folders that it shows

# Raise this when the calibration text, the hidden states or the measured sensitivities change their meaning.
# A state saved by another method is not used, but rebuilt from the finished shards. The first method had no number.
METHOD = 2


@dataclass(frozen=True)
class Unfinished:
    output: Path
    files: Files  # the source, as it was when the conversion began
    budget: int | None  # None if the conversion has other options, for which the journal will refuse it
    mtp_from: str | None  # the Hub id that gives the MTP layer, if the source has none


def find_unfinished(files: Files, revision: str | None, options: Json, output: Path | None) -> Unfinished | None:
    """The conversion that this command began, in `output` or else under a default name.

    A default name has the size in it, which may have been planned differently then, so every size is tried.
    """
    folders = [output] if output else sorted(Path().glob(f"*{glob.escape(name_stem(files))}*"))
    for folder in folders:
        job = _unfinished_job(folder)
        if job is None:
            continue
        same_options = all(job.get(name) == value for name, value in options.items())
        if not same_options and not output:
            continue
        # A branch may have moved since. Another --revision than then must still name the commit that was begun.
        other_revision = revision is not None and revision != job.get("revision")
        if other_revision and files.version() != job["source"]:
            continue
        try:
            source = files.at(job["source"])
        except CheckpointError as error:
            remedy = "If that revision is gone for good, delete the folder to start again"
            raise CheckpointError(f"{folder} cannot resume: {error}. {remedy}") from None
        if source:
            return Unfinished(folder, source, job["size"] if same_options else None, job.get("mtp_from"))
    return None


def _unfinished_job(output: Path) -> Json | None:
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


@dataclass
class SavedState:
    """What a conversion knew after its first `values["done"]` shards."""

    values: Json
    arrays: dict[str, mx.array]  # the hidden states, which are not read until they are evaluated

    @property
    def decided(self) -> Formats:
        return {name: Format(*format) if format else None for name, format in self.values["decided"].items()}

    def restore_plan(self, plan: Plan, calibrator: Calibrator | None) -> None:
        plan.decided, plan.measured = self.decided, self.values["measured"]
        if calibrator:
            # A template may print the date, so the text is not rendered again.
            calibrator.documents = self.values["documents"]
            calibrator.held_out = calibrator.documents[-len(calibrator.held_out) :]

    def restore_outputs(self, calibrator: Calibrator) -> None:
        """Give the calibrator its hidden states back, and its report if it had made one."""
        mx.eval(self.arrays)  # read from disk now: the GPU's watchdog would not let it wait for that
        for name in self.values["streams"]:
            original = [self.arrays[f"{name}.original.{i}"] for i in range(len(calibrator.documents))]
            quantized = [self.arrays[f"{name}.quantized.{i}"] for i in range(len(calibrator.held_out))]
            calibrator.hidden[name] = HiddenStates(original, quantized)
        if report := self.values["report"]:
            calibrator.report = QualityReport(**report)


class Journal:
    """The `.unfinished` folder of an output, which records the job and the state after each shard."""

    def __init__(self, output: Path, job: Json, revision: str | None = None) -> None:
        """`revision` is the name that the source was asked for by. It is recorded, but need not stay the same."""
        self.output = output
        self._job = json.loads(json.dumps(job))  # as it will be read back, so that the two compare equal
        self._revision = revision
        self.folder = output / UNFINISHED
        self._state_file = self.folder / STATE_FILE
        self._check_folder()

    def _check_folder(self) -> None:
        """The output folder must be empty, or hold this same job."""
        earlier = _unfinished_job(self.output)
        if earlier is None:
            in_use = self.output.is_file() or any(path.name not in NOT_CONTENT for path in self.output.glob("*"))
            remedy = "choose another --mlx-path, or delete it. To upload it, give --upload-repo without --hf-path"
            require(not in_use, f"{self.output} already exists; {remedy}")
            return
        changed = [name for name in self._job if earlier.get(name) != self._job[name]]
        values = ", ".join(f"{name}={earlier.get(name)}" for name in changed)
        require(
            not changed,
            f"{self.output} is an unfinished conversion with a different {' and '.join(changed)} (it has {values}); "
            "repeat the command that began it, or delete the folder",
        )

    @contextmanager
    def open(self) -> Iterator[None]:
        """Lock the output folder. The journal is removed once the block ends without an error."""
        with claimed(self.output, f"another conversion is writing to {self.output}"):
            self._check_folder()  # again, as another conversion may have begun before we had the lock
            self.folder.mkdir(exist_ok=True)
            if not (self.folder / JOB_FILE).exists():
                write_file(self.folder / JOB_FILE, self._job | {"revision": self._revision})
            try:
                yield
            except (KeyboardInterrupt, OSError, TransferError):
                log.warning("Stopped. The finished shards are kept in %s; run the same command to resume.", self.output)
                raise
            shutil.rmtree(self.folder)

    def load(self) -> SavedState | None:
        if not self._state_file.exists():
            return None
        try:
            SingleFile(self._state_file)
        except CheckpointError:
            log.warning("%s is damaged; rebuilding it from the finished shards.", self._state_file)
            return None
        arrays, metadata = mx.load(str(self._state_file), return_metadata=True)
        return SavedState(json.loads(metadata["state"]), arrays)

    def save(self, done: int, plan: Plan, calibrator: Calibrator | None) -> None:
        values = {"method": METHOD, "done": done, "decided": plan.decided, "measured": plan.measured}
        values["report"] = asdict(calibrator.report) if calibrator and calibrator.report else None
        arrays: dict[str, mx.array] = {}
        if calibrator:
            values |= {"documents": calibrator.documents, "streams": list(calibrator.hidden)}
            for name, hidden in calibrator.hidden.items():
                for side, documents in vars(hidden).items():
                    arrays |= {f"{name}.{side}.{i}": array for i, array in enumerate(documents)}
        with atomic(self._state_file) as file:
            mx.save_safetensors(file, arrays, {"state": json.dumps(values)})
