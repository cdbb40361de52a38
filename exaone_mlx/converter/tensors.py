"""Reads units from the source, quantizes them in pieces that fit in memory, and writes them to shards."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from ..checkpoint.files import Files, SingleFile
from ..checkpoint.layout import ALL, Layout
from ..checkpoint.loader import StoredWeights, placeholder_layout
from ..checkpoint.writer import Shard
from ..errors import CheckpointError
from ..model.linear import PARTS, Format, Linear
from .plan import Formats, Unit
from .rounding import Inputs, round_to_nearest, round_with_feedback

PIECE_WEIGHTS = 2**25  # how many weights are quantized at once


def pieces(length: int, weights_each: int) -> Iterator[slice]:
    step = max(1, PIECE_WEIGHTS // weights_each)
    return (slice(start, min(length, start + step)) for start in range(0, length, step))


def is_quantized(names: Iterable[str]) -> bool:
    return any(name.endswith(".scales") for name in names)


def stored_formats(files: Files, units: list[Unit]) -> Formats:
    """The format of each of the units' matrices, by its path. Raises CheckpointError if one is missing or misshapen."""
    headers = StoredWeights(placeholder_layout(files), mx.float32, lazy=True)
    formats = {}
    for unit in units:
        stack = [unit.stack] if unit.stack else []
        for path, rows in zip(unit.paths, unit.rows, strict=True):
            formats[path] = headers.linear(path, *stack, rows, unit.columns).format
    return formats


class Source:
    """The tensors to convert, checked when read. As `Weights` it gives float32, and placeholders for matrices."""

    def __init__(self, layout: Layout, dtype: mx.Dtype, formats: Formats | None = None) -> None:
        """`formats` are the `stored_formats` of a source that is itself a conversion."""
        self.layout, self.dtype = layout, dtype
        self.formats = {path: format for path, format in (formats or {}).items() if format}

    def read(self, name: str, rows: slice = ALL) -> mx.array:
        path = name.removesuffix(".weight")
        if path in self.formats:
            values = restored(self._packed(path, rows)).astype(self.dtype)
        else:
            values = self.layout.read(name, rows)
        largest = mx.abs(values).reshape(values.shape[0], -1).max(axis=1)  # of each row, or each expert
        fits = largest.astype(mx.float32) <= mx.finfo(self.dtype).max  # a NaN does not
        if fits.all():
            return values
        index = int(mx.argmin(fits).item())
        stored_name = self.layout.stored_name(name, (rows.start or 0) + index)
        if mx.isfinite(values[index]).all():
            raise CheckpointError(f"{stored_name} has values too large for {self.dtype}")
        raise CheckpointError(f"{stored_name} has NaN or infinite values")

    def unit(self, unit: Unit, experts: slice = ALL) -> mx.array:
        """[experts or 1, out, in], with the unit's matrices one above the other."""
        values = mx.concatenate([self.read(f"{path}.weight", experts) for path in unit.paths], axis=-2)
        return values if unit.stack else values[None]

    def is_stored_as(self, unit: Unit, format: Format | None) -> bool:
        """Such a unit is copied, because rounding it again could only add error."""
        return all(path in self.formats and self.formats[path] == format for path in unit.paths)

    def packed_unit(self, unit: Unit, experts: slice = ALL) -> Linear:
        """`unit`, as a quantized source stores it."""
        parts = zip(*(self._packed(path, experts).arrays for path in unit.paths), strict=True)
        arrays = [floats_as(mx.concatenate(list(part), axis=-2), self.dtype) for part in parts]
        return Linear([array if unit.stack else array[None] for array in arrays], self.formats[unit.name])

    def nearest(self, path: str, rows: slice, format: Format | None) -> Linear:
        """Some rows of a matrix, or some experts of a stack, with each weight at its nearest value in `format`."""
        values = self.read(f"{path}.weight", rows)
        if format and self.formats.get(path) == format:
            return self._packed(path, rows).map(lambda array: floats_as(array, self.dtype))
        return quantize(values, format, self.dtype)

    def _packed(self, path: str, rows: slice) -> Linear:
        return Linear([self.layout.read(f"{path}.{part}", rows) for part in PARTS], self.formats[path])

    def __contains__(self, name: str) -> bool:
        return name in self.layout.names

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        return self.read(name).astype(mx.float32)

    def linear(self, path: str, *shape: int) -> Linear:
        return Linear([mx.zeros(shape)])

    def materialize(self, module: nn.Module) -> None:
        pass

    def copy_unquantized(self, shard: Shard, prefix: str, units: list[Unit]) -> None:
        """Copy norms and routers. Routers are stored in float32, so that mlx-lm too routes in float32."""
        matrices = {f"{path}.{part}" for unit in units for path in unit.paths for part in PARTS}
        for name in sorted(self.layout.names - matrices):
            if name.startswith(prefix):
                shard.append(name, self.read(name).astype(mx.float32 if ".mlp.gate." in name else self.dtype))


def quantize(weights: mx.array, format: Format | None, dtype: mx.Dtype, inputs: Inputs | None = None) -> Linear:
    if format is None:
        return Linear([weights.astype(dtype)])
    if inputs is None:
        return round_to_nearest(weights, format, dtype)
    # Rows are independent, so a large matrix goes through in bands.
    batch, rows, columns = weights.shape
    bands = [
        round_with_feedback(weights[:, band], inputs, format, dtype).arrays
        for band in pieces(rows, batch * columns // 2)
    ]
    return Linear([mx.concatenate(list(arrays), axis=1) for arrays in zip(*bands, strict=True)], format)


def restored(packed: Linear, rows: slice = ALL) -> mx.array:
    """The float32 values that a quantized matrix stands for."""
    return packed.map(lambda array: floats_as(array[rows], mx.float32)).rows(ALL)


def floats_as(array: mx.array, dtype: mx.Dtype) -> mx.array:
    """Packed integers stay as they are."""
    return array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) else array


def _write_matrix(shard: Shard, path: str, packed: Linear, length: int) -> None:
    for name, array in packed.tensors(path).items():
        shard.append(name, array, length)


def write_unit(shard: Shard, unit: Unit, packed: Linear) -> None:
    """The inverse of `Source.unit`."""
    start = 0
    for path, rows in zip(unit.paths, unit.rows, strict=True):
        index = (ALL if unit.stack else 0, slice(start, start + rows))
        _write_matrix(shard, path, Linear([array[index] for array in packed.arrays]), unit.stack or rows)
        start += rows


def convert_without_data(source: Source, shard: Shard, unit: Unit, format: Format | None) -> None:
    """Round each weight to its nearest value, with no calibration text."""
    for path, rows in zip(unit.paths, unit.rows, strict=True):
        length = unit.stack or rows
        weights_each = rows * unit.columns if unit.stack else unit.columns  # in an expert, or in a row
        for piece in pieces(length, weights_each):
            # Pass the piece straight on: a local variable would keep it alive while the next is read.
            _write_matrix(shard, path, source.nearest(path, piece, format), length)


class FinishedShard(Shard):
    """A shard that an earlier run wrote. It ignores new tensors, and gives back those that it has."""

    def __init__(self, path: Path, units: list[Unit]) -> None:
        """Raises CheckpointError unless the file is whole, and has each of the units."""
        self.file = SingleFile(path)
        by_path = stored_formats(self.file, units)
        self.formats: Formats = {unit.name: by_path[unit.name] for unit in units}
        self._experts_taken: Counter[Unit] = Counter()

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
