"""`convert`: plans a conversion, runs it, and uploads it if asked to."""

import logging
import sys
from dataclasses import asdict, dataclass, replace
from os.path import expanduser
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..checkpoint.files import MTP_PREFIX, Files, Folder, RemoteFiles
from ..checkpoint.hub.download import open_checkpoint
from ..checkpoint.loader import StoredWeights, build_model, float_type, placeholder_layout, stored_dtype
from ..checkpoint.writer import check_disk
from ..config import Json
from ..errors import CheckpointError, require
from ..support.process import kept_awake
from . import corpus, publish
from .mtp import find_original
from .options import Options
from .pipeline import Conversion, OnProgress, download_room
from .plan import Formats, all_units
from .recipe import Recipe, Summary
from .report import QualityReport
from .resume import Journal, find_unfinished
from .sizes import Advice, advise
from .tensors import is_quantized, stored_formats

log = logging.getLogger(__name__)
SOURCE_BITS = 6  # a source's error adds to ours, and grows fourfold with each bit less
BUNDLED_TOKENS = 20000  # more than the bundled calibration text has
JOURNAL_COPIES = 4  # of the hidden states: the trunk's and the MTP layer's, twice while the journal is being replaced


@dataclass(frozen=True)
class Converted:
    path: Path
    summary: Summary
    disk_needed: int
    report: QualityReport | None = None
    download: int = 0  # the bytes of the source that are not on this machine
    advice: Advice | None = None  # the sizes for this Mac; None on other machines, and for several Macs

    def __fspath__(self) -> str:
        return str(self.path)


def convert(
    hf_path: str | Path | None = None,
    mlx_path: str | Path | None = None,
    *,
    revision: str | None = None,
    upload_repo: str | None = None,
    public: bool = False,
    dry_run: bool = False,
    progress: OnProgress = lambda done, total: None,
    **keywords: Any,
) -> Converted:
    """Convert a folder or a Hugging Face id; with neither, the bundled toy model. See `Options`."""
    # 1. Read what was asked, and find the conversion that the same command began.
    options = Options.from_keywords(keywords)
    require(upload_repo or not public, "--public needs --upload-repo")
    own_text = corpus.read_own_text(options.calibration_data) if options.calibration_data else None
    recorded = _recorded_options(options, own_text)
    files = open_checkpoint(hf_path, revision)
    output = Path(expanduser(mlx_path)) if mlx_path else None
    budget = None
    if begun := find_unfinished(files, revision, recorded, output):
        files, output, budget = begun.files, begun.output, begun.budget
    if upload_repo:
        publish.check_name(files, upload_repo, public)

    # 2. Plan, from the config and the headers.
    stored: Formats = {}
    original = None  # has the MTP layer, if the source is a conversion that lacks it
    if dry_run and not files.has_weights:
        mtp = bool(files.raw_config.get("num_nextn_predict_layers"))
        dtype = float_type(options.dtype or files.raw_config.get("dtype") or "bfloat16")
    else:
        mtp, dtype = _check_source(files, options.dtype)
        stored = _check_formats(files, mtp)
        if begun and begun.mtp_from:
            original = open_checkpoint(begun.mtp_from)
        elif not begun and not mtp and any(stored.values()):
            original = find_original(files, dtype)
    recipe = Recipe(files.config, mtp or original is not None, dtype.size, options, budget, stored)
    _check_shrinks(files, recipe)
    summary = recipe.summary()
    disk, download = _disk_needed(files, recipe, summary), files.download_size
    is_for_this_mac = sys.platform == "darwin" and options.macs == 1
    advice = advise(files.name, recipe, download, disk - summary.size) if is_for_this_mac else None
    if budget:
        summary = replace(summary, note=f"{output} is unfinished, and resumes at the revision and size it began with.")
    elif advice and options.default_size:
        summary = replace(summary, note=advice.note_on_default())
    output = output or Path(publish.model_name(files, summary))
    if upload_repo:
        publish.warn_of_storage(summary.size, public)
    if dry_run:
        return Converted(output, summary, disk, None, download, advice)

    # 3. Check all that can be checked before hours of work.
    job = {"source": files.version(), "size": recipe.plan.budget} | recorded
    if original:
        job["mtp_from"] = original.name
    conversion = Conversion(files, original, recipe, dtype, Journal(output, job, revision), own_text)
    written = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())  # by an earlier run
    check_disk(output, disk - written)
    if upload_repo:
        upload_repo = publish.create_repository(upload_repo, [step.file for step in conversion.steps], public)
    for warning in [*_licence_warnings(files, upload_repo or str(output), summary), *summary.warnings]:
        log.warning(warning)

    with kept_awake():
        report = conversion.run(progress)
    if upload_repo:
        publish.send(Folder(output), upload_repo, public)
    return Converted(output, recipe.summary(), disk, report, download, advice)


def _check_source(files: Files, dtype: str | None) -> tuple[bool, mx.Dtype]:
    """Check the source from its headers. Returns whether it has an MTP layer, and the float type to store."""
    headers = placeholder_layout(files)
    model = build_model(files.config, StoredWeights(headers, stored_dtype(headers), lazy=True))
    return model.mtp is not None, float_type(dtype) if dtype else stored_dtype(headers)


def _check_formats(files: Files, mtp: bool) -> Formats:
    """The format of each matrix in the source. A conversion can be a source only if it has lost little."""
    stored = stored_formats(files, all_units(files.config, mtp))
    for path, format in stored.items():
        if format and (format.mode != "affine" or (format.bits < SOURCE_BITS and not path.startswith(MTP_PREFIX))):
            raise CheckpointError(
                f"{files.name} is already quantized, with {path} at {format.bits} bits ({format.mode}); "
                f"convert from the original weights, or from an affine conversion of {SOURCE_BITS} bits or more"
            )
    return stored


def _check_shrinks(files: Files, recipe: Recipe) -> None:
    """Converting a conversion again is of use only to make it smaller."""
    quantized = [unit for unit in recipe.units if unit.role != "mtp" and recipe.stored.get(unit.name)]
    before, after = (
        sum(unit.nbytes(formats[unit.name], recipe.itemsize) for unit in quantized)
        for formats in (recipe.stored, recipe.plan.forecast())
    )
    message = f"{files.name} is already quantized to that size or less; run it as it is, or ask for a smaller size"
    require(not quantized or after < before, message)


def _disk_needed(files: Files, recipe: Recipe, summary: Summary) -> int:
    options = recipe.options
    needed = summary.size + sum(files.sizes[file] for file in publish.copied_files(files))
    if options.calibrated:
        tokens = corpus.MAX_TOKENS if options.calibration_data else BUNDLED_TOKENS
        needed += JOURNAL_COPIES * tokens * files.config.hidden_size * mx.float32.size
    if files.has_weights:
        needed += download_room(files, recipe)
    return needed


def _licence_warnings(files: Files, destination: str, summary: Summary) -> list[str]:
    if not publish.allows_name(files, Path(destination).name):
        return [f"If you share this model, its licence requires a name like {publish.model_name(files, summary)}."]
    if isinstance(files, RemoteFiles) and files.offline and not publish.licence_files(files):
        return [f"The cached copy of {files.name} has no licence file. Add the original's before you share this model."]
    if is_quantized(files.entries) and not publish.licence_files(files):  # mlx-lm leaves it out
        return [f"{files.name} has no licence file. Add the original's before you share this model."]
    return []


def _recorded_options(options: Options, own_text: corpus.OwnText | None) -> Json:
    """The calibration text counts by its content, wherever the file is."""
    recorded = asdict(options)
    if options.context is None:  # the default may have changed since, and the size that it led to is recorded
        del recorded["context"]
    recorded["calibration_data"] = own_text.digest if own_text else None
    return recorded
