"""Checkpoints named by a folder or a Hugging Face id: downloaded whole, or read piece by piece."""

import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..errors import CheckpointError, require
from .files import DEMO, Files, Folder

T = TypeVar("T")
log = logging.getLogger(__name__)
ATTEMPTS = 12  # with doubling pauses, about three minutes of outage
PIECE_BYTES = 64 * 2**20


def local_path(model: str | Path | None) -> Path | None:
    """The folder that `model` names, or None if it is a Hub id."""
    path = DEMO if model is None else Path(model).expanduser()
    if path.exists():
        return path
    is_id = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    require(is_id, f"{model} is neither a folder nor a Hugging Face id like owner/name", CheckpointError)
    return None


def download(model: str | Path | None) -> Folder:
    if path := local_path(model):
        return Folder(path)
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model*.safetensors", "*.jinja"]
    return Folder(Path(_retry(str(model), lambda: snapshot_download(str(model), allow_patterns=patterns), attempts=2)))


def stream(model: str | Path | None) -> Files:
    path = local_path(model)
    return Folder(path) if path else HubRepo(str(model))


class HubRepo(Files):
    """Reads byte ranges of one revision, and stores nothing."""

    def __init__(self, repo: str, revision: str | None = None) -> None:
        from huggingface_hub import HfApi

        what = f"{repo} at revision {revision}" if revision else repo
        info = _retry(what, lambda: HfApi().model_info(repo, revision=revision, files_metadata=True), attempts=4)
        self.name, self.revision = repo, str(info.sha)
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if "/" not in file.rfilename}

    def version(self) -> str:
        return f"{self.name}@{self.revision}"

    def at(self, version: str) -> "HubRepo | None":
        repo, _, revision = version.partition("@")
        if repo != self.name:
            return None
        return self if revision == self.revision else HubRepo(repo, revision)

    def read_range(self, file: str, offset: int, size: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url, data = hf_hub_url(self.name, file, revision=self.revision), bytearray()

        def read_piece() -> bytes:
            first, count = offset + len(data), min(PIECE_BYTES, size - len(data))
            headers = build_hf_headers() | {
                "Range": f"bytes={first}-{first + count - 1}",
                "Accept-Encoding": "identity",
            }
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
                hf_raise_for_status(response)
                ranged = response.status_code == 206 or count == self.sizes[file]
                require(ranged, f"{url} does not serve byte ranges; download the checkpoint first", CheckpointError)
                piece = response.read()
            if len(piece) != count:
                raise ConnectionError(f"got {len(piece)} of {count} bytes")
            return piece

        while len(data) < size:
            data += _retry(f"{self.name}/{file}", read_piece)
        return bytes(data)


def _retry(what: str, action: Callable[[], T], attempts: int = ATTEMPTS) -> T:
    attempt = 0
    while True:
        try:
            return action()
        except CheckpointError:
            raise
        except Exception as error:  # the HTTP client, and so its exceptions, differ between Hub versions
            attempt += 1
            status = getattr(getattr(error, "response", None), "status_code", 500)
            if attempt == attempts or status in (401, 403, 404):
                reason = str(error).strip().splitlines() or [type(error).__name__]
                raise CheckpointError(f"cannot read {what} from Hugging Face: {reason[0]}") from None
            log.debug("retrying %s: %s", what, error)
            time.sleep(min(60, 0.1 * 2**attempt))
