"""The memory and disk space that training takes."""

import shutil
from pathlib import Path

from ..config import Config
from ..errors import CapacityError, require
from ..quantize.plan import mtp_units
from ..units import GIB, format_bytes
from .trainer import BATCH_CHAINS
from .unroll import CONTEXT_ROWS, DEPTH, PIECE_ROWS

MAX_STATE_BYTES = 16 * GIB  # 1.4 million tokens of K-EXAONE
MIN_STATE_BYTES = GIB // 16
FLOAT_BYTES = 4
PARAMETER_COPIES = 5  # the weights, their fused copies, the gradients, and Adam's two moments
CHECKPOINT_COPIES = 7  # the weights and the moments, twice while a checkpoint is replaced, and the best drafter
MLP_COPIES, HIDDEN_COPIES, SCORE_COPIES = 5, 24, 2  # of a row, kept for the backward pass


def parameter_bytes(config: Config) -> int:
    return FLOAT_BYTES * sum(sum(unit.rows) * unit.columns for unit in mtp_units(config))


def room_for_states(config: Config, folder: Path, collected: int) -> int:
    """They take at most half of what the disk has free, beside training's checkpoints."""
    checkpoints = CHECKPOINT_COPIES * parameter_bytes(config)
    free = shutil.disk_usage(folder).free + collected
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
    scores = config.heads * (CONTEXT_ROWS + PIECE_ROWS)
    row = MLP_COPIES * config.dense_width + HIDDEN_COPIES * config.hidden_size + SCORE_COPIES * scores
    activations = DEPTH * (BATCH_CHAINS + PIECE_ROWS) * row * FLOAT_BYTES
    return table_bytes + PARAMETER_COPIES * parameter_bytes(config) + activations
