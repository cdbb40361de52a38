"""`train-drafter` from start to end: collect, free the trunk, train, judge."""

import hashlib
import logging
import math
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoint.adapter import drafter_file
from ..checkpoint.drafter import DrafterFile
from ..checkpoint.files import DEMO, DRAFTER_FILE
from ..checkpoint.hub.download import download, local_path
from ..checkpoint.writer import PRIVATE
from ..config import Config
from ..converter.plan import mtp_units
from ..errors import CapacityError, InputError, check_number, require
from ..llm import LLM
from ..machine import memory
from ..settings import Settings
from ..support.process import kept_awake
from ..support.units import GIB, format_bytes
from ..support.volumes import available_bytes
from . import layer
from .acceptance import ALL, Acceptance, Judge, Report
from .collect import Collector
from .layer import Subject
from .prompts import Task, bundled_tasks, tasks_from_file
from .trainer import BATCH_CHAINS, FINE_TUNING, FROM_SCRATCH, Part, Teacher, Trainer, parts_of
from .unroll import CONTEXT_ROWS, DEPTH, PIECE_ROWS
from .workspace import LONGEST_TICK, Examples, Workspace, open_workspace

log = logging.getLogger(__name__)
DEFAULT_MINUTES, MIN_MINUTES, MAX_MINUTES = 60, 0.01, 7 * 24 * 60
COLLECTING_SHARE = 0.6  # of the time
SPARE_SHARE = 0.03  # for the last checkpoint
MIN_TRAINING_SHARE = 0.1  # with less left, training would waste what was collected
CHECKPOINTS = 8  # in a run. Each is validated, and the best is kept.
CLOCK_SECONDS = 5  # how often the time spent is written down while collecting
VALIDATION_PARTS = 16
JUDGED_PARTS = 160
MIN_GAIN = 1.01  # in tokens a pass. Less than this is within the noise of the held-out text.

MAX_STATE_BYTES = 16 * GIB  # 1.4 million tokens of K-EXAONE
MIN_STATE_BYTES = GIB // 16
FLOAT_BYTES = 4
PARAMETER_COPIES = 5  # the weights, their fused copies, the gradients, and Adam's two moments
CHECKPOINT_COPIES = 7  # the weights and the moments, twice while a checkpoint is replaced, and the best drafter
MLP_COPIES, HIDDEN_COPIES, ATTENTION_COPIES = 5, 24, 2  # of a row, kept for the backward pass

# A `Watcher` is told what the run is doing, the seconds that it has spent, and the seconds that it has.
Watcher = Callable[[str, float, float], None]


def train_drafter(
    model: str | Path | None,
    data: str | Path | None = None,
    minutes: float = DEFAULT_MINUTES,
    output: str | Path | None = None,
    progress: Watcher | None = None,
    **settings: Any,
) -> Report:
    """Train the MTP layer, and write it if it is better. `settings` are those of `load`."""
    check_number("minutes", minutes, MIN_MINUTES, MAX_MINUTES)
    tasks = tasks_from_file(data) if data else bundled_tasks()
    checked = Settings.from_keywords(settings)
    destination = _destination(model, checked.adapter_path, output)
    if destination.exists():  # the drafter is replaced only by a better one
        require(checked.drafter is None, f"{destination} exists; delete it, or go on from it without --drafter")
        checked = replace(checked, drafter=destination)
    subject = Subject(download(model, checked.revision), checked)
    limit = checked.given_limit or memory.device_memory()
    require_memory(subject.config, subject.table_bytes, limit)
    job = {
        "model or drafter": subject.folder.version(),
        "data file": _digest(tasks),
        "adapter": subject.adapter_fingerprint,
        "MTP attention": repr(subject.config.mtp),
    }
    with kept_awake(), open_workspace(destination, job) as workspace:
        run = TrainingRun(subject, workspace, 60 * minutes, progress or (lambda *_: None))
        if workspace.is_resumed:
            log.warning("Resuming the run in %s.", workspace.folder)
        if not workspace.progress.collected:
            without_prefixes = replace(checked, prompt_cache_bytes=0, prompt_cache_dir=None)
            run.collect(partial(LLM, model, without_prefixes), tasks)
        with memory.few_freed_buffers():
            return run.train(destination)


def _digest(tasks: list[Task]) -> str:
    """A digest of the tasks' content, so that a data file may be moved."""
    content = [replace(task, origin="") for task in tasks]
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _destination(model: str | Path | None, adapter_path: str | Path | None, output: str | Path | None) -> Path:
    if output:
        path = Path(os.path.expanduser(output))
        require(not path.is_dir(), f"--output names a file, but {path} is a folder")
        require(not path.name.startswith("model"), f"{path.name} would be taken for part of a checkpoint")
    elif adapter_path:
        path = drafter_file(adapter_path)
    else:
        folder = local_path(model)
        if folder is None or folder == DEMO:
            raise InputError(f"{model or 'the bundled model'} is not a folder of yours, so give --output FILE")
        path = folder / DRAFTER_FILE
    require(path.parent.is_dir(), f"there is no folder {path.parent}")
    require(os.access(path.parent, os.W_OK), f"cannot write to {path.parent}; give another --output")
    if path.exists():
        DrafterFile(path)  # any other file is refused, and left alone
    return path


class TrainingRun:
    def __init__(self, subject: Subject, workspace: Workspace, seconds: float, watcher: Watcher) -> None:
        self._subject, self._workspace = subject, workspace
        self._seconds, self._watcher = seconds, watcher
        self._examples = Examples(workspace.folder)

    def collect(self, load_model: Callable[[], LLM], tasks: list[Task]) -> None:
        workspace, examples = self._workspace, self._examples
        room = _room_for_states(self._subject.config, workspace.folder, examples.nbytes)

        def should_stop() -> bool:
            self._tell(f"Collecting replies ({collector.tokens} tokens)")
            if workspace.seconds > workspace.progress.seconds + CLOCK_SECONDS:
                workspace.save()
            return workspace.seconds > COLLECTING_SHARE * self._seconds

        self._tell("Loading the model")
        with load_model() as llm:
            collector = Collector(llm, examples)
            collector.run(tasks, room, should_stop)
        if not (examples.training and examples.held_out):
            examples.discard()  # or a run with more data would be refused as another job
            raise InputError("too little text was collected to train on and to hold out; raise --minutes, or add data")
        workspace.progress.collected = True
        workspace.save()

    def train(self, destination: Path) -> Report:
        subject, workspace, examples = self._subject, self._workspace, self._examples
        teacher = Teacher(*subject.tables(), examples)
        held_out = list(parts_of(examples.held_out))
        judge = Judge(teacher, held_out[:JUDGED_PARTS], subject.sampling, subject.config.mtp.window)

        before = self._acceptance_before(judge)
        self._optimize(teacher, held_out[:VALIDATION_PARTS])
        after = self._acceptance(judge, subject.read(workspace.best))

        is_better = after[ALL].tokens_per_pass > MIN_GAIN * before[ALL].tokens_per_pass
        if is_better:
            workspace.best.chmod(PRIVATE)  # an earlier release may have written the file
            workspace.best.replace(destination)
        tokens = sum(example.drafted_rows for example in examples.training)
        return Report(before, after, tokens, destination if is_better else None)

    def _acceptance(self, judge: Judge, parameters: layer.Parameters) -> dict[str, Acceptance]:
        self._tell("Measuring acceptance")
        return judge.by_group(layer.build(self._subject.config, parameters))

    def _acceptance_before(self, judge: Judge) -> dict[str, Acceptance]:
        workspace, progress = self._workspace, self._workspace.progress
        if progress.before is None:
            began = workspace.seconds
            groups = self._acceptance(judge, self._subject.starting_parameters())
            progress.before = {name: asdict(acceptance) for name, acceptance in groups.items()}
            progress.training_began = workspace.seconds
            progress.judging_seconds = workspace.seconds - began
            workspace.save()
        return {name: Acceptance(**counts) for name, counts in progress.before.items()}

    def _optimize(self, teacher: Teacher, validation: list[Part]) -> None:
        """Train until the epochs or the time run out, and leave the best layer in the workspace."""
        subject, workspace, progress = self._subject, self._workspace, self._workspace.progress
        hyper = FINE_TUNING if subject.has_layer else FROM_SCRATCH
        parts = list(parts_of(self._examples.training))
        trainer = Trainer(subject.config, subject.starting_parameters(), teacher, parts, hyper)
        trainer.restore(workspace.checkpoint())
        if not trainer.steps:
            self._require_time_to_train()

        while self._share_done(trainer) < 1 or not workspace.best.exists():
            checkpoints_done = int(self._share_done(trainer) * CHECKPOINTS)
            next_checkpoint = min(1, (checkpoints_done + 1) / CHECKPOINTS)
            while (share := self._share_done(trainer)) < next_checkpoint:
                self._tell(f"Training (step {trainer.steps + 1})")
                trainer.step(share)
            overlap = trainer.validate(validation)
            if overlap > progress.best_score or not workspace.best.exists():
                progress.best_score = overlap
                subject.write(trainer.parameters, workspace.best)
            workspace.save_checkpoint(trainer.state())

    @property
    def _training_ends(self) -> float:
        """When training must end, on the workspace's clock. The last checkpoint and its acceptance take the rest."""
        return (1 - SPARE_SHARE) * self._seconds - self._workspace.progress.judging_seconds

    def _require_time_to_train(self) -> None:
        workspace = self._workspace
        enough_minutes = math.ceil((workspace.seconds + workspace.progress.judging_seconds) / COLLECTING_SHARE / 60)
        require(
            self._training_ends - workspace.seconds > MIN_TRAINING_SHARE * self._seconds + LONGEST_TICK,
            f"--minutes left no time to train. The collected replies are kept in {workspace.folder}; "
            f"to train on them, run the same command with --minutes {enough_minutes} or more",
        )

    def _share_done(self, trainer: Trainer) -> float:
        """The share of the steps that are done, or of training's time, whichever is larger."""
        progress, ends = self._workspace.progress, self._training_ends
        if self._workspace.seconds >= ends:
            return 1.0
        share_of_time = (self._workspace.seconds - progress.training_began) / (ends - progress.training_began)
        return max(trainer.share_done, share_of_time)

    def _tell(self, doing: str) -> None:
        self._watcher(doing, self._workspace.seconds, self._seconds)


def _parameter_bytes(config: Config) -> int:
    return FLOAT_BYTES * sum(unit.weights for unit in mtp_units(config))


def _room_for_states(config: Config, folder: Path, collected: int) -> int:
    """Collected states take at most half of what the disk has free, beside training's checkpoints."""
    checkpoints = CHECKPOINT_COPIES * _parameter_bytes(config)
    free = available_bytes(folder) + collected
    least = checkpoints + 2 * MIN_STATE_BYTES
    message = f"training needs {format_bytes(least)} in {folder.parent}, which has {format_bytes(free)} free"
    require(free >= least, message, CapacityError)
    return min(MAX_STATE_BYTES, (free - checkpoints) // 2)


def require_memory(config: Config, table_bytes: int, limit: int) -> None:
    needed = memory_bytes(config, table_bytes)
    message = f"training needs {format_bytes(needed)}, but the memory limit is {format_bytes(limit)}"
    require(needed <= limit, message, CapacityError)


def memory_bytes(config: Config, table_bytes: int) -> int:
    """`table_bytes` is the size of the embedding and the head."""
    attention = config.heads * (CONTEXT_ROWS + PIECE_ROWS)
    row = MLP_COPIES * config.dense_width + HIDDEN_COPIES * config.hidden_size + ATTENTION_COPIES * attention
    activations = DEPTH * (BATCH_CHAINS + PIECE_ROWS) * row * FLOAT_BYTES
    return table_bytes + PARAMETER_COPIES * _parameter_bytes(config) + activations
