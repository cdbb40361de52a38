"""Checkpoints named by a folder or a Hugging Face id: downloaded whole, or read piece by piece."""

import logging
import math
import re
from collections.abc import Callable
from fnmatch import fnmatch
from os.path import expanduser
from pathlib import Path

from ...errors import CapacityError, CheckpointError, require
from ...machine import memory
from ...support.units import format_bytes
from ..files import DEMO, DRAFTER_FILE, Files, Folder

log = logging.getLogger(__name__)
DOWNLOADED = ["*.json", "model*.safetensors", "*.jinja", DRAFTER_FILE]


def local_path(model: str | Path | None, revision: str | None = None) -> Path | None:
    """The folder that `model` names, or None if it is a Hub id. Only an id may have a `revision`."""
    path = DEMO if model is None else Path(expanduser(model))
    if path.exists():
        require(revision is None, f"--revision is for a Hugging Face id, and {path} is a folder")
        return path
    is_id = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    require(is_id, f"{model} is neither a folder nor a Hugging Face id like owner/name", CheckpointError)
    return None


def open_checkpoint(model: str | Path | None, revision: str | None = None) -> Files:
    if path := local_path(model, revision):
        return Folder(path)
    from .remote import HubRepo  # the Hub's client is slow to import

    return HubRepo(str(model), revision)


def download(
    model: str | Path | None,
    revision: str | None = None,
    must_fit: bool = True,
    check: Callable[[Files], object] = lambda repo: None,
) -> Folder:
    """Without a `revision`, a model that is in the Hub's cache stays at its cached commit.

    `must_fit` refuses, before downloading them, unquantized weights that are larger than this machine's memory.
    `check` is called before any weights are downloaded, so that it can refuse other mistakes while that is cheap.
    """
    if path := local_path(model, revision):
        return Folder(path)
    from .remote import HubRepo
    from .snapshot import fetch_snapshot

    repo = HubRepo(str(model), revision)
    if revision is None and repo.snapshot and repo.snapshot.path.name != repo.revision:
        revision = repo.snapshot.path.name
        log.warning("Using the cached commit %.7s of %s. `--revision main` downloads the newer one.", revision, model)
        repo = HubRepo(repo.name, revision)
    if repo.offline:
        return Folder(repo.cached["config.json"].parent)
    _ = repo.config  # refuses another architecture
    if any(file not in repo.cached for file in repo.shards):
        if must_fit:
            _refuse_large_original(repo)
        check(repo)
    files = [file for file in repo.sizes if any(fnmatch(file, pattern) for pattern in DOWNLOADED)]
    return Folder(fetch_snapshot(repo, files, revision))


def _refuse_large_original(repo: Files) -> None:
    if "quantization" in repo.raw_config:  # MLX's key. Such a model may stream its experts.
        return
    needed = 2 * sum(math.prod(entry.shape) for entry in repo.entries.values())  # FP8 too is loaded as 16 bits
    installed = memory.physical_memory()
    require(
        needed <= installed,
        f"{repo.name} is not quantized: it needs {format_bytes(needed)} of memory, and this machine has "
        f"{format_bytes(installed)}. No weights were downloaded. Convert it first, with "
        f"`exaone-mlx convert --hf-path {repo.name}`",
        CapacityError,
    )
