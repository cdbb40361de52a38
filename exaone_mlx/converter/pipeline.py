"""Runs a conversion, one shard at a time, from wherever an earlier run stopped."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ..chat.template import Template
from ..chat.tokenizer import Tokenizer
from ..checkpoint.files import MTP_FILE, MTP_PREFIX, Entry, Files, RemoteFiles
from ..checkpoint.hub.spool import Spool, capacity, plan_pieces
from ..checkpoint.layout import Layout
from ..checkpoint.writer import Shard, write_index, write_shard
from ..config import Config
from ..errors import CheckpointError, require
from ..machine.memory import few_freed_buffers
from . import publish
from .calibrate import Calibrator
from .corpus import OwnText
from .plan import Formats, Unit, block_units, mtp_units, table_units
from .recipe import Recipe
from .report import QualityReport
from .resume import METHOD, Journal, SavedState
from .tensors import FinishedShard, Source, convert_without_data

log = logging.getLogger(__name__)
OnProgress = Callable[[int, int], None]  # is told how many shards are done, and how many there are


class Step(NamedTuple):
    """The making of one shard."""

    file: str
    prefix: str  # of the names of the shard's unquantized tensors
    units: list[Unit]
    calibrate: Callable[[Calibrator, Shard], None]
    also_reads: tuple[str, ...] = ()  # prefixes of other shards' tensors that `calibrate` reads


def conversion_steps(config: Config, mtp: bool) -> list[Step]:
    """The embedding, each layer, the MTP layer if there is one, and the head."""
    count = len(config.layers) + 2
    files = (f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1))
    embedding, head = table_units(config)

    steps = [Step(next(files), embedding.name, [embedding], Calibrator.embedding)]
    for index, spec in enumerate(config.layers):
        path = f"model.layers.{index}"
        units = block_units(config, spec, path)
        steps.append(Step(next(files), f"{path}.", units, partial(Calibrator.layer, index=index)))
    if mtp:  # its input is the trunk's output, and the next token's embedding
        steps.append(Step(MTP_FILE, MTP_PREFIX, mtp_units(config), Calibrator.mtp, ("model.norm.", embedding.name)))
    units = [] if config.tied_head else [head]
    return [*steps, Step(next(files), "model.norm.", units, Calibrator.head, (head.name,))]


def finished_shards(output: Path, steps: list[Step]) -> dict[str, FinishedShard]:
    """By file name. Shards that are missing or damaged are left out."""
    finished = {}
    for step in steps:
        with suppress(CheckpointError):
            finished[step.file] = FinishedShard(output / step.file, step.units)
    return finished


def download_room(files: Files, recipe: Recipe) -> int:
    """The most disk space that prefetched tensors take."""
    steps = conversion_steps(files.config, recipe.mtp)
    return capacity(plan_pieces([_to_download(files, step, recipe.options.calibrated) for step in steps]))


def _to_download(files: Files, step: Step, calibrated: bool) -> list[Entry]:
    if not isinstance(files, RemoteFiles):
        return []
    prefixes = (step.prefix, *(unit.name for unit in step.units), *(step.also_reads if calibrated else ()))
    entries = (entry for name, entry in files.entries.items() if name.startswith(prefixes))
    return [entry for entry in entries if entry.file not in files.cached]


class Prefetcher:
    """Reads the source's tensors. Those of a folder, or in the Hub's cache, are read where they are."""

    def __init__(self, files: Files, original: Files | None) -> None:
        """`original` has the MTP layer, if `files` lacks it."""
        self._files = files
        self._original = original
        self._spool: Spool | None = None
        self.entries = files.entries | (original.entries_under(MTP_PREFIX) if original else {})

    def tensor(self, name: str, rows: slice) -> mx.array:
        if self._original and name.startswith(MTP_PREFIX):
            return self._original.read_entry(self.entries[name], rows)
        return (self._spool or self._files).read_entry(self.entries[name], rows)

    @contextmanager
    def running(self, stages: list[list[Entry]], folder: Path) -> Iterator[None]:
        """`stages` has the tensors to download for each step that will run, in order."""
        if not isinstance(self._files, RemoteFiles):
            yield
            return
        with Spool(self._files, folder, plan_pieces(stages)) as self._spool:
            yield

    def begin(self, stage: int) -> None:
        if self._spool:
            self._spool.begin(stage)


class Conversion:
    """The constructor reads all but the weights and writes nothing, so that a fault is found before hours of work."""

    def __init__(
        self,
        files: Files,
        original: Files | None,
        recipe: Recipe,
        dtype: mx.Dtype,
        journal: Journal,
        own: OwnText | None,
    ) -> None:
        self.files = files
        self.recipe = recipe
        self.journal = journal
        self.output = journal.output
        self.copies = publish.read_copies(files)
        self.prefetcher = Prefetcher(files, original)
        layout = Layout(self.prefetcher.entries, self.prefetcher.tensor, files.raw_config)
        self.source = Source(layout, dtype, recipe.stored)
        self.calibrator: Calibrator | None = None
        if recipe.options.calibrated:
            self.calibrator = Calibrator(files.config, self.source, recipe.plan, Template(files, Tokenizer(files)), own)
        self.steps = conversion_steps(files.config, recipe.mtp)
        self.finished: dict[str, FinishedShard] = {}  # by earlier runs
        self.done: set[str] = set()  # by those runs or this one

    def run(self, progress: OnProgress) -> QualityReport | None:
        with self.journal.open(), few_freed_buffers():
            self.finished = self._find_finished()
            self.done = set(self.finished)
            saved = self._load_state()
            again, first = self._resume_point(saved)

            stages = [self._downloads(step) for step in again + self.steps[first:]]
            with self.prefetcher.running(stages, self.journal.folder / "source"):
                for stage, step in enumerate(again):
                    self._run_step(step, stage, progress)
                if saved and self.calibrator:
                    saved.restore_outputs(self.calibrator)
                del saved  # or its hidden states would stay in memory
                for stage, index in enumerate(range(first, len(self.steps)), len(again)):
                    self._run_step(self.steps[index], stage, progress)
                    self.journal.save(index + 1, self.recipe.plan, self.calibrator)

            report = self.calibrator.report if self.calibrator else None
            self._write_small_files(report)
        progress(len(self.steps), len(self.steps))
        return report

    def _find_finished(self) -> dict[str, FinishedShard]:
        finished = finished_shards(self.output, self.steps)
        return {file: shard for file, shard in finished.items() if not self._is_under_floor(shard.formats)}

    def _is_under_floor(self, formats: Formats) -> bool:
        """An earlier release planned without `Recipe.fewest_bits`. A source's own MTP layer may have fewer."""
        rounded = [format for name, format in formats.items() if format != self.recipe.stored.get(name)]
        return any(format and format.bits < self.recipe.fewest_bits for format in rounded)

    def _load_state(self) -> SavedState | None:
        saved = self.journal.load()
        if saved is None:
            return None
        if self.calibrator and saved.values.get("method") != METHOD:
            log.warning(
                "%s was begun by a version that calibrated differently. Its finished shards are kept, and the text "
                "goes through them again, which reads their source again.",
                self.output,
            )
            return None
        if self._is_under_floor(saved.decided):
            log.warning(
                "%s was begun by a version that gave some matrices under %d bits. Their shards are made again. The "
                "other shards are kept, and the text goes through them again, which reads their source again.",
                self.output,
                self.recipe.fewest_bits,
            )
            return None
        saved.restore_plan(self.recipe.plan, self.calibrator)
        return saved

    def _resume_point(self, saved: SavedState | None) -> tuple[list[Step], int]:
        """The steps to go through again for the sake of lost shards, and the index of the step to go on from."""
        done: int = saved.values["done"] if saved else 0
        lost = [index for index in range(done) if self.steps[index].file not in self.finished]
        for index in lost:
            log.warning("%s is missing or damaged; making it again.", self.output / self.steps[index].file)

        # A layer needs the hidden states before it, which are not kept: go through the earlier layers again.
        # The later shards stand, because each is calibrated on the original layers' outputs.
        trunk_steps = 1 + len(self.files.config.layers)
        again = max((index + 1 for index in lost if index < trunk_steps), default=0)
        # The MTP layer and the head both start from the trunk's last states, which are kept.
        first = min((index for index in lost if index >= trunk_steps), default=done)
        return self.steps[:again], first

    def _downloads(self, step: Step) -> list[Entry]:
        if step.file in self.finished and not self.calibrator:
            return []
        return _to_download(self.files, step, self.recipe.options.calibrated)

    def _run_step(self, step: Step, stage: int, progress: OnProgress) -> None:
        progress(len(self.done), len(self.steps))
        self.prefetcher.begin(stage)
        if shard := self.finished.get(step.file):
            self.recipe.plan.decided |= shard.formats
            if self.calibrator:
                step.calibrate(self.calibrator, shard)
        else:
            with write_shard(self.output / step.file) as new_shard:
                self._write(step, new_shard)
            self.done.add(step.file)
        mx.clear_cache()

    def _write(self, step: Step, shard: Shard) -> None:
        self.source.copy_unquantized(shard, step.prefix, step.units)
        if self.calibrator:
            step.calibrate(self.calibrator, shard)
        else:
            for unit in step.units:
                convert_without_data(self.source, shard, unit, self.recipe.plan.decide(unit))

    def _write_small_files(self, report: QualityReport | None) -> None:
        finished = self._find_finished()
        lost = ", ".join(step.file for step in self.steps if step.file not in finished)
        message = f"{self.output} lost {lost} during the conversion; run the same command to redo only that"
        require(not lost, message, CheckpointError)
        write_index(self.output, [shard.file for shard in finished.values()])
        publish.write_small_files(self.output, self.files, self.copies, self.recipe, self.source.dtype, report)
