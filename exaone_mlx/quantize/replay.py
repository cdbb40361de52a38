"""Goes through a finished shard's step again, to recover the hidden states after it without rounding anything."""

from collections import Counter
from pathlib import Path

import mlx.core as mx

from ..checkpoint.files import SingleFile
from ..checkpoint.loader import StoredWeights, placeholder_layout
from ..checkpoint.writer import Shard
from ..errors import CheckpointError
from ..model.linear import PARTS, Linear
from .calibrate import Calibrator
from .feedback import Inputs
from .matrix import Quantizer
from .plan import Formats, Unit
from .steps import Step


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
