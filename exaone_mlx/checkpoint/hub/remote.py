"""One revision of a Hugging Face repository, read in byte ranges.

The Hub allows an anonymous user 3,000 calls to /resolve/ in five minutes. Each gives a signed URL on a CDN, whose
reads are not counted. So a file is resolved once, and again only when its URL is refused.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

from huggingface_hub import HfApi, constants, get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import HFValidationError, build_hf_headers, hf_raise_for_status, validate_repo_id

from ...errors import CheckpointError, require
from ...support.threads import DaemonPool
from ..files import CONNECTIONS, Folder, RemoteFiles, TransferError, read_part
from .retries import FAILURES, LOOKUP_PATIENCE, Notices, Retries, http_status, is_token_refused

T = TypeVar("T")
R = TypeVar("R")
PART_BYTES = 8 * 2**20  # a longer read is shared between the connections
TIMEOUT = 30  # seconds without a byte, after which a connection is given up for another
MAX_REDIRECTS = 5
NOT_FOUND = (401, 404)  # the Hub does not tell a private repository from a missing one
URL_REFUSED = (400, 401, 403, 404, 410)


def cache_of(repo: str) -> Path:
    """The repository's folder in the Hub's cache, which need not exist."""
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model")


class HubRepo(RemoteFiles):
    """Files in the Hub's cache are read from there, with no network if all are there. Nothing is stored."""

    def __init__(self, repo: str, revision: str | None = None) -> None:
        try:
            validate_repo_id(repo)
        except HFValidationError:
            raise CheckpointError(f"{repo} is neither a folder nor a valid Hugging Face id") from None
        self.name = repo
        self.offline = False
        self.cached = {}
        self._notices = Notices()
        self._locations: dict[str, str] = {}
        self._resolving: dict[str, threading.Lock] = {}
        self._small_files: dict[str, bytes] = {}
        self.cache = cache_of(repo)
        self.snapshot = snapshot = self._whole_snapshot(revision)
        try:
            self._look_up(revision, patience=0 if snapshot else LOOKUP_PATIENCE)
        except TransferError as error:
            if snapshot:
                self._use_only(snapshot)
                return
            cause = error.__cause__
            has_own_cause = revision or isinstance(cause, GatedRepoError) or is_token_refused(cause)
            if http_status(cause) in NOT_FOUND and not has_own_cause:
                hint = "For a private repository, run `hf auth login`"
                raise CheckpointError(f"{repo}: no such folder or public repository. {hint}") from None
            raise

    def _look_up(self, revision: str | None, patience: float) -> None:
        what = f"{self.name} at revision {revision}" if revision else self.name
        info = Retries(f"read {what}", patience=patience).call(
            lambda: HfApi().model_info(self.name, revision=revision, files_metadata=True, timeout=TIMEOUT)
        )
        self.revision = str(info.sha)
        self.sizes = {}
        # The cache names a file by its hash, so weights are found there even if only the README has changed since.
        blobs = self.cache / "blobs"
        for file in info.siblings or []:
            if "/" in file.rfilename:
                continue
            self.sizes[file.rfilename] = file.size or 0
            blob = blobs / str(file.lfs.sha256 if file.lfs else file.blob_id)
            path = self._in_snapshot(file.rfilename, self.revision) or blob
            if path.is_file() and path.stat().st_size == file.size:
                self.cached[file.rfilename] = path

    def _in_snapshot(self, file: str, revision: str | None) -> Path | None:
        found = try_to_load_from_cache(self.name, file, revision=revision)
        return Path(found) if isinstance(found, str) else None

    def _whole_snapshot(self, revision: str | None) -> Folder | None:
        """The cache's copy of that revision, if that copy can be loaded."""
        config = self._in_snapshot("config.json", revision)
        paths = [config.parent] if config else []
        if revision is None:
            paths += self._earlier_snapshots_of_main()
        for path in paths:
            with suppress(CheckpointError):
                snapshot = Folder(path)
                # The tokenizer is downloaded after the index, without which a missing shard would go unnoticed.
                if snapshot.shards and {"config.json", "tokenizer.json"} <= snapshot.sizes.keys():
                    return snapshot
        return None

    def _earlier_snapshots_of_main(self) -> list[Path]:
        """Newest first. Any program that fetches one file of a new commit moves the cache's `main` to that commit."""
        refs = self.cache / "refs"
        if not (refs / "main").is_file():
            return []
        named_commits = {ref.read_text() for ref in refs.rglob("[!.]*") if ref.is_file()}  # of other branches too
        unnamed = [path for path in self.cache.glob("snapshots/*") if path.name not in named_commits]
        return sorted(unnamed, key=lambda path: path.stat().st_mtime_ns, reverse=True)

    def _use_only(self, snapshot: Folder) -> None:
        self.offline = True
        self.revision = snapshot.path.name
        self.sizes = snapshot.sizes
        self.cached = {file: snapshot.path / file for file in snapshot.sizes}

    def version(self) -> str:
        return f"{self.name}@{self.revision}"

    def at(self, version: str) -> "HubRepo | None":
        repo, _, revision = version.partition("@")
        if repo != self.name:
            return None
        return self if revision == self.revision else HubRepo(repo, revision)

    def read_each(self, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
        items = list(items)
        return list(DaemonPool(min(CONNECTIONS, len(items)), "exaone-mlx-download").map(read, items))

    def read_bytes(self, file: str) -> bytes:
        if file not in self._small_files:
            self._small_files[file] = super().read_bytes(file)
        return self._small_files[file]

    def read_range(self, file: str, offset: int, size: int) -> bytes:
        if file in self.cached:
            return read_part(self.cached[file], offset, size)

        def fetch_part(start: int) -> bytes:
            return b"".join(self.chunks(file, start, min(PART_BYTES, offset + size - start)))

        return b"".join(self.read_each(fetch_part, range(offset, offset + size, PART_BYTES)))

    def chunks(self, file: str, offset: int, size: int, stop: threading.Event | None = None) -> Iterator[bytes]:
        """A broken transfer goes on from the byte that it reached."""
        retries = Retries(f"read {self.name}/{file}", self._notices)
        end = offset + size
        while offset < end and not (stop and stop.is_set()):
            try:
                for chunk in self._request(file, offset, end):
                    if stop and stop.is_set():
                        return
                    offset += len(chunk)
                    retries.succeeded()
                    yield chunk
                require(offset <= end, f"the server gave too many bytes of {self.name}/{file}", CheckpointError)
                if offset < end:
                    raise ConnectionError("the answer was cut short")
            except FAILURES as error:
                retries.failed(error)

    def _request(self, file: str, start: int, end: int) -> Iterator[bytes]:
        url = self._locate(file)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        if _is_on_hub(url):  # the token goes nowhere else
            headers |= self._hub_headers
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as response:
            if response.status_code in URL_REFUSED and not _is_on_hub(str(response.url)):
                self._forget(file, url)
                raise ConnectionError(f"its CDN answered {response.status_code}")
            hf_raise_for_status(response)
            ranged = response.headers.get("Content-Range", "").startswith(f"bytes {start}-{end - 1}/")
            whole = response.status_code == 200 and end - start == self.sizes[file]
            message = f"{urlsplit(url).netloc} does not serve byte ranges; run `hf download {self.name}` first"
            require(ranged or whole, message, CheckpointError)
            yield from response.iter_bytes()

    @cached_property
    def _hub_headers(self) -> dict[str, str]:
        return build_hf_headers()

    def _locate(self, file: str) -> str:
        with self._resolving.setdefault(file, threading.Lock()):
            if file not in self._locations:
                self._locations[file] = self._resolve(file)
            return self._locations[file]

    def _forget(self, file: str, url: str) -> None:
        with self._resolving[file]:
            if self._locations.get(file) == url:  # or another connection has replaced it already
                del self._locations[file]

    def _resolve(self, file: str) -> str:
        """Asks without a range, so that the signature holds for any range."""
        url = hf_hub_url(self.name, file, revision=self.revision)
        if not file.endswith(".safetensors"):
            return url  # a small file is read once, so resolving it first would only add a call
        for _ in range(MAX_REDIRECTS):
            response = get_session().head(url, headers=self._hub_headers, follow_redirects=False, timeout=TIMEOUT)
            hf_raise_for_status(response)
            url = urljoin(url, response.headers.get("Location", ""))
            if not response.has_redirect_location or not _is_on_hub(url):
                break
        return url


def _is_on_hub(url: str) -> bool:
    there, hub = urlsplit(url), urlsplit(constants.ENDPOINT)
    return (there.scheme, there.netloc) == (hub.scheme, hub.netloc)
