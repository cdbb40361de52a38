"""Converts a checkpoint, one shard at a time. config.json is written last, so no loader takes a partial folder."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx

from ..chat.template import Template
from ..chat.tokenizer import END_THINK, Tokenizer
from ..checkpoint.files import INDEX, Files
from ..checkpoint.hub import HubRepo
from ..checkpoint.layout import Layout
from ..checkpoint.writer import (
    MODEL_FILE,
    MODEL_FILE_SOURCE,
    TOKENIZER_CONFIG,
    Shard,
    check_disk,
    output_config,
    with_plain_tokenizer,
    write_file,
    write_shard,
)
from ..config import Json
from ..errors import CheckpointError, require
from ..memory import few_freed_buffers
from ..model.linear import Format
from . import card, corpus
from .calibrate import Calibrator
from .journal import Journal, Saved
from .recipe import Recipe
from .replay import FinishedShard, ReplayingCalibrator, finished_shards
from .report import Report
from .steps import Step, conversion_steps
from .streams import Streams
from .tensors import Source, convert_without_data
from .unfinished import recorded_options

log = logging.getLogger(__name__)
COPIED = ("tokenizer", "special_tokens_map", "added_tokens", "vocab.", "merges.", "chat_template", "generation_config")
REPORT_FILE = "quality.json"
OnProgress = Callable[[int, int], None]


def copied_files(files: Files) -> list[str]:
    return [file for file in files.sizes if file.startswith(COPIED)] + card.licence_files(files)


class Conversion:
    def __init__(self, files: Files, recipe: Recipe, mtp: bool, dtype: mx.Dtype, output: Path) -> None:
        self.files, self.recipe, self.output = files, recipe, output
        self.source = Source(Layout(files.entries, files.tensor, files.raw_config), dtype)
        self.calibrator: Calibrator | None = None
        self.report: Report | None = None
        end_of_thinking = None
        # These are read now, so that a damaged one is found before hours of work.
        self.copies: dict[str, bytes | Json] = {file: files.read_bytes(file) for file in copied_files(files)}
        if TOKENIZER_CONFIG in self.copies:
            self.copies[TOKENIZER_CONFIG] = with_plain_tokenizer(files, TOKENIZER_CONFIG)
        options = recipe.options
        self.job = {"source": files.version(), "size": recipe.plan.budget} | recorded_options(options)
        if options.calibrated:
            template = Template(files, Tokenizer(files))
            end_of_thinking = template.tokenizer.control.get(END_THINK)
            if options.calibration_data:
                text = corpus.from_file(template, Path(options.calibration_data))
            else:
                text = corpus.bundled(template, held_out=False)
            self.calibrator = ReplayingCalibrator(
                files.config, self.source, recipe.plan, text, corpus.bundled(template, held_out=True)
            )
        self.steps = conversion_steps(files.config, mtp, end_of_thinking)

    def run(self, disk: int, progress: OnProgress) -> Report | None:
        journal = Journal(self.output, self.job)
        finished = self._finished()
        check_disk(self.output, disk - sum((self.output / file).stat().st_size for file in finished))
        total = len(self.steps)
        with journal, few_freed_buffers():
            for done in range(self._resume(journal.load(), finished, progress), total):
                progress(done, total)
                self._run_step(self.steps[done], finished)
                journal.save(self._snapshot(done + 1))
            self._write_descriptions()
            journal.finish()
        progress(total, total)
        return self.report

    def _finished(self) -> dict[str, FinishedShard]:
        return finished_shards(self.output, self.steps, self.source.dtype)

    def _run_step(self, step: Step, finished: dict[str, FinishedShard]) -> None:
        if shard := finished.get(step.file):
            self.recipe.plan.decided |= shard.formats
            if self.calibrator:
                self.report = step.calibrate(self.calibrator, shard)
        else:
            with write_shard(self.output / step.file) as new_shard:
                self._write(step, new_shard)
        mx.clear_cache()

    def _write(self, step: Step, shard: Shard) -> None:
        self.source.copy_unquantized(shard, step.prefix, step.units)
        if self.calibrator:
            self.report = step.calibrate(self.calibrator, shard)
        else:
            for unit in step.units:
                convert_without_data(self.source, shard, unit, self.recipe.plan.decide(unit))

    def _resume(self, saved: Saved | None, finished: dict[str, FinishedShard], progress: OnProgress) -> int:
        """Restore what was saved, and redo the shards that have been lost since. Returns the step to go on from."""
        if saved is None:
            return 0
        done: int = saved.state["done"]
        self._restore_plan(saved.state)
        lost = [index for index in range(done) if self.steps[index].file not in finished]
        for index in lost:
            log.warning("%s is missing or damaged; making it again.", self.output / self.steps[index].file)

        # A layer needs the hidden states before it, which are not kept: go through the earlier layers again.
        # The later shards stand, because each is calibrated on the original layers' outputs.
        trunk_steps = 1 + len(self.files.config.layers)
        last_lost_in_trunk = max((index for index in lost if index < trunk_steps), default=None)
        if last_lost_in_trunk is not None:
            for index, step in enumerate(self.steps[: last_lost_in_trunk + 1]):
                progress(index, len(self.steps))
                self._run_step(step, finished)
        self._restore_outputs(saved)
        # The MTP layer and the head both start from the trunk's last states, which are kept.
        return min((index for index in lost if index >= trunk_steps), default=done)

    def _snapshot(self, done: int) -> Saved:
        plan = self.recipe.plan
        report = asdict(self.report) if self.report else None
        saved = Saved({"done": done, "decided": plan.decided, "measured": plan.measured, "report": report})
        if self.calibrator:
            saved.state |= {"documents": self.calibrator.documents, "streams": list(self.calibrator.streams)}
            for name, streams in self.calibrator.streams.items():
                for side, documents in vars(streams).items():
                    saved.arrays |= {f"{name}.{side}.{i}": array for i, array in enumerate(documents)}
        return saved

    def _restore_plan(self, state: Json) -> None:
        plan = self.recipe.plan
        plan.decided = {name: Format(*format) if format else None for name, format in state["decided"].items()}
        plan.measured = state["measured"]
        if calibrator := self.calibrator:
            # A template may print the date, so the text is not rendered again.
            calibrator.documents = state["documents"]
            calibrator.held_out = calibrator.documents[-len(calibrator.held_out) :]

    def _restore_outputs(self, saved: Saved) -> None:
        report = saved.state["report"]
        self.report = Report(**report) if report else None
        if calibrator := self.calibrator:
            mx.eval(saved.arrays)  # read from disk now: the GPU's watchdog would not let it wait for that
            for name in saved.state["streams"]:
                original = [saved.arrays[f"{name}.original.{i}"] for i in range(len(calibrator.documents))]
                quantized = [saved.arrays[f"{name}.quantized.{i}"] for i in range(len(calibrator.held_out))]
                calibrator.streams[name] = Streams(original, quantized)

    def _write_descriptions(self) -> None:
        files, output, plan = self.files, self.output, self.recipe.plan
        self._write_index()
        for file, content in self.copies.items():
            write_file(output / file, content)
        formats = {
            path: format for unit in self.recipe.units for path in unit.paths if (format := plan.decided[unit.name])
        }
        config = output_config(with_plain_tokenizer(files, "config.json"), files.config, self.source.dtype, formats)
        if "model_file" in config:
            write_file(output / MODEL_FILE, MODEL_FILE_SOURCE)
        if self.report:
            write_file(output / REPORT_FILE, asdict(self.report))
        hub_id = files.name if isinstance(files, HubRepo) else None
        write_file(
            output / "README.md",
            card.model_card(files, self.recipe.summary(), self.report, hub_id, "model_file" in config),
        )
        write_file(output / "config.json", config)

    def _write_index(self) -> None:
        finished = self._finished()
        lost = ", ".join(step.file for step in self.steps if step.file not in finished)
        message = f"{self.output} lost {lost} during the conversion; run the same command to redo only that"
        require(not lost, message, CheckpointError)
        entries = {name: entry for shard in finished.values() for name, entry in shard.file.entries.items()}
        weight_map = {name: entry.file for name, entry in sorted(entries.items())}
        total_size = sum(entry.nbytes for entry in entries.values())
        write_file(self.output / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
