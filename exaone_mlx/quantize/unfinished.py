"""Records what a conversion is of, and finds the one that a command began earlier."""

import glob
from dataclasses import asdict, dataclass
from pathlib import Path

from ..checkpoint.files import Files
from ..config import Json
from ..errors import CheckpointError
from . import card
from .corpus import OwnText
from .journal import unfinished_job
from .options import Options


@dataclass(frozen=True)
class Unfinished:
    output: Path
    files: Files  # the source, as it was when the conversion began
    budget: int | None  # None if it has other options, for which the journal will refuse it


def recorded_options(options: Options, own_text: OwnText | None) -> Json:
    """The calibration text counts by its content, wherever the file is."""
    recorded = asdict(options)
    if options.context is None:  # the default may have changed since, and the size that it led to is recorded
        del recorded["context"]
    recorded["calibration_data"] = own_text.digest if own_text else None
    return recorded


def find_unfinished(files: Files, revision: str | None, options: Json, output: Path | None) -> Unfinished | None:
    """The conversion that this command began, in `output` or else under a default name.

    A default name has the size in it, which may have been planned differently then, so every size is tried.
    """
    folders = [output] if output else sorted(Path().glob(f"*{glob.escape(card.name_stem(files))}*"))
    for folder in folders:
        job = unfinished_job(folder)
        if job is None:
            continue
        same_options = all(job.get(name) == value for name, value in options.items())
        if not same_options and not output:
            continue
        # A branch may have moved since. Another --revision than then must still name the commit that was begun.
        other_revision = revision is not None and revision != job.get("revision")
        if other_revision and files.version() != job["source"]:
            continue
        try:
            source = files.at(job["source"])
        except CheckpointError as error:
            remedy = "If that revision is gone for good, delete the folder to start again"
            raise CheckpointError(f"{folder} cannot resume: {error}. {remedy}") from None
        if source:
            return Unfinished(folder, source, job["size"] if same_options else None)
    return None
