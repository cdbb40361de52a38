"""Takes the MTP layer from one checkpoint, for a conversion of the same model that lacks it."""

import logging
from pathlib import Path

import mlx.core as mx

from ..checkpoint.drafter import ORIGINALS
from ..checkpoint.files import MTP_FILE, MTP_PREFIX, Files, Folder
from ..checkpoint.hub.download import local_path, open_checkpoint
from ..checkpoint.layout import Layout
from ..checkpoint.loader import FINAL_NORM, StoredWeights, final_norm, is_same_norm, stored_dtype
from ..checkpoint.writer import Shard, check_disk, write_shard
from ..errors import CheckpointError, require
from ..model.linear import Format
from ..model.network import MTP
from .options import Options
from .plan import DRAFTER, Unit, fitted, mtp_units
from .tensors import Source, convert_without_data, floats_as, is_quantized

log = logging.getLogger(__name__)


def mtp_tensors(files: Files, dtype: mx.Dtype, bits: int | None = None) -> dict[str, mx.array]:
    """The `mtp.*` tensors of `files` under mlx-lm's names, quantized unless they already are. Reads no others."""
    _check_has_mtp(files, dtype)
    source = Source(_part(files, MTP_PREFIX), dtype)
    if is_quantized(source.layout.names):
        require(not bits, f"the MTP layer of {files.name} is already quantized, so --q-bits cannot apply")
        return {name: floats_as(source.layout.read(name), dtype) for name in sorted(source.layout.names)}

    shard = _ShardInMemory()
    formats = _formats(files, bits)
    source.copy_unquantized(shard, MTP_PREFIX, list(formats))
    for unit, format in formats.items():
        convert_without_data(source, shard, unit, format)
    tensors = {name: mx.concatenate(pieces) for name, pieces in shard.pieces.items()}
    mx.eval(tensors)
    return tensors


def add_mtp(
    hf_path: str | Path | None,
    mlx_path: str | Path,
    q_bits: int | None = None,
    dry_run: bool = False,
    revision: str | None = None,
) -> int:
    """Give an mlx-lm conversion its MTP layer back, as one new file beside its own. Returns that file's size."""
    Options(q_bits=q_bits)  # refuses a bad q_bits
    folder = local_path(mlx_path)
    if folder is None:
        raise CheckpointError(
            f"{mlx_path} is not a folder, and --add-mtp changes nothing on Hugging Face or in its cache. "
            f"To run that model with drafts, use --model {mlx_path} --drafter {hf_path}"
        )
    files, target = open_checkpoint(hf_path, revision), Folder(folder)
    require(not target.entries_under(MTP_PREFIX), f"{target.name} already has an MTP layer")
    dtype = stored_dtype(_part(target, FINAL_NORM))
    _check_has_mtp(files, dtype)
    _check_same_model(files, target)

    entries = files.entries_under(MTP_PREFIX)
    if is_quantized(entries):
        size = sum(entry.nbytes for entry in entries.values())
    else:
        size = sum(unit.nbytes(format, dtype.size) for unit, format in _formats(files, q_bits).items())
    if not dry_run:
        check_disk(folder, size)
        tensors = mtp_tensors(files, dtype, q_bits)
        with write_shard(folder / MTP_FILE) as shard:
            for name, tensor in tensors.items():
                shard.append(name, tensor)
    return size


def find_original(conversion: Files, dtype: mx.Dtype) -> Files | None:
    """LG's checkpoint, if `conversion` was made from it and its MTP layer can be read. If not, the user is told."""
    name = ORIGINALS.get((len(conversion.config.layers), conversion.config.experts))
    try:
        require(name, "its original is unknown", CheckpointError)
        original = open_checkpoint(name)
        _check_has_mtp(original, dtype)
        _check_same_model(original, conversion)
    except CheckpointError as error:
        remedy = "`--add-mtp` can give the result one later"
        log.warning("%s has no MTP layer, and %s. Converting without it; %s.", conversion.name, error, remedy)
        return None
    return original


class _ShardInMemory(Shard):
    def __init__(self) -> None:
        self.pieces: dict[str, list[mx.array]] = {}

    def append(self, name: str, piece: mx.array, length: int | None = None) -> None:
        mx.eval(piece)  # frees the unquantized piece
        self.pieces.setdefault(name, []).append(piece)


def _part(files: Files, prefix: str) -> Layout:
    entries = files.entries_under(prefix)
    return Layout(entries, lambda name, rows: files.read_entry(entries[name], rows), files.raw_config)


def _check_has_mtp(files: Files, dtype: mx.Dtype) -> None:
    """From the headers alone: every tensor of the layer is there, in its shape, and there are no others."""
    entries = files.entries_under(MTP_PREFIX)
    require(entries, f"{files.name} has no MTP layer", CheckpointError)
    weights = StoredWeights(Layout.of_headers(entries, files.raw_config), dtype, lazy=True)
    MTP(files.config, weights)
    weights.check_all_used(files.config)


def _check_same_model(files: Files, target: Files) -> None:
    message = f"{target.name} was not converted from {files.name}"
    same_shape = files.config.layers == target.config.layers and files.config.hidden_size == target.config.hidden_size
    require(same_shape, message, CheckpointError)
    require(is_same_norm(final_norm(files), final_norm(target)), message, CheckpointError)


def _formats(files: Files, bits: int | None) -> dict[Unit, Format | None]:
    format = Format(bits or DRAFTER.bits, DRAFTER.group_size)
    return {unit: fitted(unit, format) for unit in mtp_units(files.config)}
