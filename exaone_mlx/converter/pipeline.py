"""Runs a conversion, one shard at a time, from wherever an earlier run stopped."""

import logging
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from ..chat.template import Template
from ..chat.tokenizer import END_THINK, Tokenizer
from ..checkpoint.files import UNFINISHED, Files
from ..checkpoint.layout import Layout
from ..checkpoint.writer import Shard, check_disk, write_shard
from ..errors import CheckpointError, require
from ..machine.memory import few_freed_buffers
from . import corpus, publish, resume
from .calibrate import Calibrator
from .plan import Formats
from .recipe import Recipe
from .report import Report
from .resume import FinishedShard, Journal, ReplayingCalibrator, Saved, finished_shards
from .steps import Downloads, Step, conversion_steps
from .tensors import Source, convert_without_data

log = logging.getLogger(__name__)
OnProgress = Callable[[int, int], None]


class Conversion:
    """Making one reads all but the weights and writes nothing, so that a fault is found before hours of work."""

    def __init__(
        self, files: Files, recipe: Recipe, dtype: mx.Dtype, journal: Journal, own_text: corpus.OwnText | None
    ) -> None:
        self.files = files
        self.recipe = recipe
        self.journal = journal
        self.output = journal.output
        self.copies = publish.read_copies(files)
        self.downloads = Downloads(files, recipe.options.calibrated)
        self.source = Source(Layout(files.entries, self.downloads.tensor, files.raw_config), dtype)
        self.calibrator: Calibrator | None = None
        self.report: Report | None = None
        end_of_thinking = None
        if recipe.options.calibrated:
            template = Template(files, Tokenizer(files))
            end_of_thinking = template.tokenizer.control.get(END_THINK)
            text = corpus.calibration(template, own_text)
            held_out = corpus.bundled(template, held_out=True)
            self.calibrator = ReplayingCalibrator(files.config, self.source, recipe.plan, text, held_out)
        self.steps = conversion_steps(files.config, recipe.mtp, end_of_thinking)
        self.finished: dict[str, FinishedShard] = {}  # by earlier runs
        self.done: set[str] = set()  # by those or this one

    def check_disk(self, needed: int) -> None:
        """What an earlier run left is part of what is needed."""
        check_disk(self.output, needed - _bytes_in(self.output))

    def run(self, progress: OnProgress) -> Report | None:
        with self.journal, few_freed_buffers():
            self.finished = self._find_finished()
            self.done = set(self.finished)
            saved = self._load_state()
            again, first = self._resume_point(saved)

            with self.downloads.ahead(self._reading(again + self.steps[first:]), self.output / UNFINISHED):
                for step in again:
                    self._run_step(step, progress)
                if saved:
                    self.report = resume.restore_outputs(saved, self.calibrator)
                    saved = None  # or its hidden states would stay in memory
                for index in range(first, len(self.steps)):
                    self._run_step(self.steps[index], progress)
                    self.journal.save(resume.snapshot(index + 1, self.recipe.plan, self.calibrator, self.report))

            self._describe()
            self.journal.finish()
        progress(len(self.steps), len(self.steps))
        return self.report

    def _find_finished(self) -> dict[str, FinishedShard]:
        finished = finished_shards(self.output, self.steps, self.source.dtype)
        return {file: shard for file, shard in finished.items() if not self._is_under_floor(shard.formats)}

    def _is_under_floor(self, formats: Formats) -> bool:
        """An earlier release planned without `Recipe.fewest_bits`."""
        return any(format and format.bits < self.recipe.fewest_bits for format in formats.values())

    def _load_state(self) -> Saved | None:
        saved = self.journal.load()
        if saved is None:
            return None
        if self.calibrator and not resume.is_current(saved):
            log.warning(
                "%s was begun by a version that calibrated differently. Its finished shards are kept, and the text "
                "goes through them again, which reads their source again.",
                self.output,
            )
            return None
        if self._is_under_floor(resume.decided_formats(saved)):
            log.warning(
                "%s was begun by a version that gave some matrices under %d bits. Their shards are made again. The "
                "other shards are kept, and the text goes through them again, which reads their source again.",
                self.output,
                self.recipe.fewest_bits,
            )
            return None
        resume.restore_plan(saved, self.recipe.plan, self.calibrator)
        return saved

    def _resume_point(self, saved: Saved | None) -> tuple[list[Step], int]:
        """The steps to go through again for the sake of lost shards, and the index of the step to go on from."""
        done: int = saved.state["done"] if saved else 0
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

    def _reading(self, steps: list[Step]) -> list[Step]:
        return [step for step in steps if self._reads_source(step)]

    def _reads_source(self, step: Step) -> bool:
        return self.calibrator is not None or step.file not in self.finished

    def _run_step(self, step: Step, progress: OnProgress) -> None:
        progress(len(self.done), len(self.steps))
        if self._reads_source(step):
            self.downloads.begin_next_step()
        if shard := self.finished.get(step.file):
            self.recipe.plan.decided |= shard.formats
            if self.calibrator:
                self.report = step.calibrate(self.calibrator, shard)
        else:
            with write_shard(self.output / step.file) as new_shard:
                self._write(step, new_shard)
            self.done.add(step.file)
        mx.clear_cache()

    def _write(self, step: Step, shard: Shard) -> None:
        self.source.copy_unquantized(shard, step.prefix, step.units)
        if self.calibrator:
            self.report = step.calibrate(self.calibrator, shard)
        else:
            for unit in step.units:
                convert_without_data(self.source, shard, unit, self.recipe.plan.decide(unit))

    def _describe(self) -> None:
        finished = self._find_finished()
        lost = ", ".join(step.file for step in self.steps if step.file not in finished)
        message = f"{self.output} lost {lost} during the conversion; run the same command to redo only that"
        require(not lost, message, CheckpointError)
        publish.write_index(self.output, [shard.file for shard in finished.values()])
        publish.write_the_rest(self.output, self.files, self.copies, self.recipe, self.source.dtype, self.report)


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
