"""`convert`: plans a conversion, and runs it."""

import logging
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..checkpoint.files import Files
from ..checkpoint.hub import stream
from ..checkpoint.loader import StoredWeights, build_model, float_type, placeholder_layout, stored_dtype
from ..errors import CheckpointError, require
from ..memory import physical_memory
from . import card, corpus
from .advice import advise, choice_on_mac
from .options import Options
from .pipeline import Conversion, OnProgress, copied_files
from .recipe import Recipe
from .report import Report
from .summary import Summary
from .unfinished import find_unfinished

log = logging.getLogger(__name__)
BUNDLED_TOKENS = 20000  # at most
JOURNAL_COPIES = 4  # of the hidden states: the trunk's and the MTP layer's, twice while the journal is being replaced


@dataclass(frozen=True)
class Converted:
    path: Path
    summary: Summary
    disk_needed: int
    report: Report | None = None

    def __fspath__(self) -> str:
        return str(self.path)


def convert(
    hf_path: str | Path | None = None,
    mlx_path: str | Path | None = None,
    *,
    dry_run: bool = False,
    progress: OnProgress = lambda done, total: None,
    **options: Any,
) -> Converted:
    """Convert a folder or a Hugging Face id; with neither, the bundled toy model. See `Options`."""
    unknown = options.keys() - {field.name for field in fields(Options)}
    require(not unknown, f"unknown option: {', '.join(sorted(unknown))}")
    files = stream(hf_path)
    settings = Options(**{name: value for name, value in options.items() if value is not None})
    output = Path(mlx_path).expanduser() if mlx_path else None
    budget = None
    if begun := find_unfinished(files, settings, output):
        files, output, budget = begun.files, begun.output, begun.budget

    if dry_run and not files.has_weights:
        mtp = bool(files.raw_config.get("num_nextn_predict_layers"))
        dtype = float_type(settings.dtype or files.raw_config.get("dtype") or "bfloat16")
    else:
        mtp, dtype = _check_source(files, settings.dtype)
    recipe = Recipe(files.config, mtp, dtype.size, settings, budget)
    summary = recipe.summary()
    if budget:
        summary = replace(summary, note=f"{output} is unfinished, and resumes at the revision and size it began with.")
    elif sys.platform == "darwin" and settings.default_size:
        installed = physical_memory()
        advice = advise(files.config, installed, mtp, dtype.size, settings)
        if not advice.default_fits:
            summary = replace(summary, note=choice_on_mac(summary, advice, installed))
    output = output or Path(card.model_name(files, summary))
    disk = _disk_needed(files, summary, settings)
    if dry_run:
        return Converted(output, summary, disk)

    if card.needs_prefix(files) and not output.name.startswith(card.LICENSED_PREFIX):
        log.warning("If you share this model, its licence requires a name like %s.", card.model_name(files, summary))
    for warning in summary.warnings:
        log.warning(warning)
    report = Conversion(files, recipe, mtp, dtype, output).run(disk, progress)
    return Converted(output, recipe.summary(), disk, report)


def _disk_needed(files: Files, summary: Summary, settings: Options) -> int:
    needed = summary.size + sum(files.sizes[file] for file in copied_files(files))
    if settings.calibrated:
        tokens = corpus.MAX_TOKENS if settings.calibration_data else BUNDLED_TOKENS
        needed += JOURNAL_COPIES * tokens * files.config.hidden_size * mx.float32.size
    return needed


def _check_source(files: Files, dtype: str | None) -> tuple[bool, mx.Dtype]:
    """Whether it has an MTP layer, and the type to store."""
    headers = placeholder_layout(files)
    quantized = any(name.endswith(".scales") for name in headers.names)
    require(not quantized, f"{files.name} is already quantized; convert from the original weights", CheckpointError)
    model = build_model(files.config, StoredWeights(headers, stored_dtype(headers), lazy=True))
    return model.mtp is not None, float_type(dtype) if dtype else stored_dtype(headers)
