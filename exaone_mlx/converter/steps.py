"""The shards of a conversion in order, and what each reads, so that a source on the Hub is downloaded ahead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import mlx.core as mx

from ..checkpoint.files import MTP_FILE, Entry, Files, RemoteFiles
from ..checkpoint.hub import spool
from ..checkpoint.writer import Shard
from ..config import Config
from .calibrate import Calibrator
from .plan import Unit, block_units, mtp_units, table_units
from .report import Report

FOLDER = "source"
FINAL_NORM = "model.norm."


@dataclass(frozen=True)
class Step:
    file: str
    prefix: str  # of the names of its unquantized tensors
    units: list[Unit]
    calibrate: Callable[[Calibrator, Shard], Report | None]


def conversion_steps(config: Config, mtp: bool, end_of_thinking: int | None) -> list[Step]:
    """The embedding, each layer, the MTP layer if there is one, and the head."""
    count = len(config.layers) + 2
    files = (f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1))
    embedding, head = table_units(config)

    steps = [Step(next(files), embedding.name, [embedding], Calibrator.embedding)]
    for index, spec in enumerate(config.layers):
        path = f"model.layers.{index}"
        units = block_units(config, spec, path)
        steps.append(Step(next(files), f"{path}.", units, partial(Calibrator.layer, index=index)))
    if mtp:
        steps.append(Step(MTP_FILE, "mtp.", mtp_units(config), Calibrator.mtp))
    units = [] if config.tied_head else [head]
    steps.append(Step(next(files), "model.norm.", units, partial(Calibrator.head, end_of_thinking=end_of_thinking)))
    return steps


class Downloads:
    """Gives the source's tensors. Those of a folder, or in the Hub's cache, are read where they are."""

    def __init__(self, files: Files, calibrated: bool) -> None:
        self._files = files
        self._calibrated = calibrated
        self._spool: spool.Spool | None = None
        self._steps_begun = 0

    def tensor(self, name: str, rows: slice) -> mx.array:
        return (self._spool or self._files).read_entry(self._files.entries[name], rows)

    def disk_needed(self, steps: list[Step]) -> int:
        return spool.capacity(self._pieces(steps))

    @contextmanager
    def ahead(self, steps: list[Step], parent: Path) -> Iterator[None]:
        """`steps` will be run in this order, each after a call of `begin_next_step`."""
        if not isinstance(self._files, RemoteFiles):
            yield
            return
        with spool.Spool(self._files, parent / FOLDER, self._pieces(steps)) as self._spool:
            yield

    def begin_next_step(self) -> None:
        if self._spool:
            self._spool.begin(self._steps_begun)
        self._steps_begun += 1

    def _pieces(self, steps: list[Step]) -> list[spool.Piece]:
        return spool.plan_pieces([self._to_download(step) for step in steps])

    def _to_download(self, step: Step) -> list[Entry]:
        files = self._files
        if not isinstance(files, RemoteFiles):
            return []
        prefixes = self._prefixes(step)
        entries = (entry for name, entry in files.entries.items() if name.startswith(prefixes))
        return [entry for entry in entries if entry.file not in files.cached]

    def _prefixes(self, step: Step) -> tuple[str, ...]:
        prefixes = [step.prefix, *(f"{unit.name}." for unit in step.units)]
        if self._calibrated:
            embedding, head = table_units(self._files.config)
            if step.file == MTP_FILE:  # its input is the trunk's output, and the next token's embedding
                prefixes += [FINAL_NORM, f"{embedding.name}."]
            elif step.prefix == FINAL_NORM:  # a tied head is the embedding
                prefixes.append(f"{head.name}.")
        return tuple(prefixes)
