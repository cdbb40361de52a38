"""Tells two models of one shape apart, by the trunk's final norm: training changes it, and no conversion does."""

import mlx.core as mx

from ..errors import CheckpointError, require
from .files import Files

FINAL_NORM = "model.norm.weight"
NORM_TOLERANCE = 0.01  # the same weights may be stored in another float type


def final_norm(files: Files) -> mx.array:
    """As it is stored. No other shard is opened."""
    entries = files.entries_under(FINAL_NORM)
    require(FINAL_NORM in entries, f"{files.name} lacks {FINAL_NORM}", CheckpointError)
    return files.read_entry(entries[FINAL_NORM])


def is_same_norm(first: mx.array, second: mx.array) -> bool:
    return bool(mx.allclose(first.astype(mx.float32), second.astype(mx.float32), rtol=NORM_TOLERANCE))
