"""Finds the drafter that a model is to use, and presents the model and the drafter as one checkpoint."""

import hashlib
import logging
from dataclasses import replace
from os.path import expanduser, isfile
from pathlib import Path

import mlx.core as mx

from ..checkpoint.drafter import ORIGINALS, DrafterFile, Record, write_drafter
from ..checkpoint.files import DRAFTER_FILE, MTP_PREFIX, Files, Folder
from ..checkpoint.hub.download import local_path, open_checkpoint
from ..checkpoint.loader import final_norm, is_same_norm
from ..checkpoint.writer import PRIVATE, write_file
from ..errors import CheckpointError, require
from ..support.folders import cache_folder, locked

log = logging.getLogger(__name__)


class WithDrafter(Folder):
    """A checkpoint whose MTP layer, if it has one, gives way to a drafter file's."""

    def __init__(self, folder: Folder, drafter: DrafterFile) -> None:
        super().__init__(folder.path)
        self._folder, self.drafter = folder, drafter
        self.name = folder.name
        self.config = replace(folder.config, mtp=drafter.record.applied_to(folder.config.mtp))
        trunk = {name: entry for name, entry in folder.entries.items() if not name.startswith(MTP_PREFIX)}
        self.entries = trunk | drafter.entries

    def fingerprint(self) -> str:
        return self._with_digest(self._folder.fingerprint())

    def version(self) -> str:
        """Prefix caches hold the MTP layer's keys and values, so each drafter has its own."""
        return self._with_digest(self._folder.version())

    def _with_digest(self, identity: str) -> str:
        with open(self.drafter.path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(identity.encode())
        return digest.hexdigest()


def attach_drafter(folder: Folder, source: str | Path | None) -> Folder:
    """`source` is a drafter file, a folder or a Hub id. Without one, a drafter file in the model's folder is used."""
    if source is None and DRAFTER_FILE not in folder.sizes:
        return folder
    drafter = DrafterFile(folder.path / DRAFTER_FILE if source is None else locate_drafter(source, folder))
    origin = str(source or drafter.path)
    drafter.record.check_fits(origin, folder)
    drafter.check_tensors(folder.config)
    if not is_same_norm(drafter.final_norm, final_norm(folder)):
        log.warning("The drafter %s was made for other weights of this shape, so it may draft badly.", origin)
    return WithDrafter(folder, drafter)


def how_to_get_one(folder: Folder) -> str:
    original = ORIGINALS.get((len(folder.config.layers), folder.config.experts))
    if original:
        return f"Add `--drafter {original}`, which fetches only that layer (1 GB) and changes nothing here."
    return "`--drafter ORIGINAL` takes it from the original checkpoint, and `exaone-mlx train-drafter` makes a new one."


def locate_drafter(source: str | Path, model: Files) -> Path:
    """A drafter file: the one that is named, or one made of a checkpoint's MTP layer, which is then cached."""
    is_file_name = str(source).endswith(".safetensors")
    require(not is_file_name or isfile(expanduser(source)), f"there is no drafter {source}", CheckpointError)
    path = local_path(source)
    if path and path.is_file():
        return path
    if path and (path / DRAFTER_FILE).is_file():
        return path / DRAFTER_FILE

    # A Hub id is fetched once, so later starts need no network.
    identity = Folder(path).version() if path else str(source)
    dtype = final_norm(model).dtype
    name = hashlib.sha256(f"{identity} {dtype}".encode()).hexdigest()[:16]
    cached = cache_folder("drafters") / f"{Path(source).resolve().name}-{name}.safetensors"
    cached.parent.mkdir(parents=True, exist_ok=True)
    with locked(cached.parent):
        if not cached.exists():
            _extract(open_checkpoint(source), model, dtype, cached)
    return cached


def _extract(source: Files, model: Files, dtype: mx.Dtype, destination: Path) -> None:
    from ..converter.mtp import mtp_tensors

    if DRAFTER_FILE in source.sizes:
        write_file(destination, source.read_bytes(DRAFTER_FILE), PRIVATE)
        return
    record = Record.of(source.name, source.config)
    record.check_fits(source.name, model)
    log.warning("Taking the MTP layer from %s. It will be kept in %s.", source.name, destination.parent)
    write_drafter(destination, mtp_tensors(source, dtype), record, final_norm(source))
