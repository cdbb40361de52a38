"""Downloads whole files into the Hub's cache with the Hub's own client, and waits where that client gives up."""

import glob
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import WeakFileLock

from ...support.process import kept_awake
from ...support.volumes import exclude_from_backups
from ..writer import check_disk, write_file
from .remote import TIMEOUT, HubRepo
from .retries import FAILURES, Retries

XET_DISK_ERROR = "IO Error"  # Xet raises RuntimeError for a full disk and for a lost network alike
LOCK_SECONDS = 0.1


def fetch_snapshot(repo: HubRepo, files: list[str], revision: str | None) -> Path:
    """The cache's folder for the repository's commit, with these files in it. `revision` is what was asked for."""
    folder = repo.cache / "snapshots" / repo.revision

    def is_whole() -> bool:
        return all((folder / file).exists() for file in files)

    def attempt() -> None:
        # In an outage this call fails at once and quietly, where each of the client's threads would log its retries.
        HfApi().model_info(repo.name, revision=repo.revision, timeout=TIMEOUT)
        _download(repo, files)
        if not is_whole():  # a client that cannot reach the Hub may return whatever the cache has
            raise ConnectionError("the download was cut short")

    if not is_whole():
        _remove_abandoned_parts(repo)
        check_disk(repo.cache, sum(repo.sizes[file] for file in files if file not in repo.cached))
        repo.cache.mkdir(parents=True, exist_ok=True)
        exclude_from_backups(repo.cache)
        with kept_awake():
            Retries(f"download {repo.name}").transfer(attempt)
    if revision != repo.revision:
        _record_ref(repo, revision or "main")
    return folder


def _download(repo: HubRepo, files: list[str]) -> None:
    """The client wraps a network's failure in several types. This raises one that `Retries` knows."""
    try:
        snapshot_download(repo.name, revision=repo.revision, allow_patterns=[glob.escape(file) for file in files])
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, FAILURES):
            raise error.__cause__ from None
        raise
    except (RuntimeError, TimeoutError) as error:
        if XET_DISK_ERROR in str(error):
            raise
        raise ConnectionError("the transfer broke off") from error  # Xet's own text has a signed URL


def _remove_abandoned_parts(repo: HubRepo) -> None:
    """A killed download leaves parts of files, which the client neither resumes nor removes."""
    locks = repo.cache.parent / ".locks" / repo.cache.name
    for part in repo.cache.glob("blobs/*.incomplete"):
        blob = part.name.partition(".")[0]
        with suppress(OSError), WeakFileLock(locks / f"{blob}.lock", timeout=LOCK_SECONDS):  # a live download holds it
            part.unlink()


def _record_ref(repo: HubRepo, name: str) -> None:
    """The download asked for the commit, since a branch may move meanwhile. Offline, the cache needs the name too."""
    ref = repo.cache / "refs" / name
    with suppress(OSError):  # the cache may be read-only
        if not ref.is_file() or ref.read_text() != repo.revision:
            ref.parent.mkdir(parents=True, exist_ok=True)
            write_file(ref, repo.revision)
