"""A small Hugging Face Hub on loopback: its API, a resolver that redirects to a CDN with signed URLs, and uploads.

As on the real Hub, weights are also in Xet, the store of chunks from which the Hub's client takes whole files.
"""

import base64
import hashlib
import json
import re
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

REPO = "mock/K-EXAONE-tiny"
TOKEN = "hf_mock"
CHUNK = 64 * 1024
XET_HEADER_BYTES = 8  # before each chunk
XET_TOKEN_SECONDS = 50  # too short for the Hub's client to keep the token, and use it with a later mock


@dataclass
class Uploaded:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass
class MockHub:
    """Any field may be changed while it serves."""

    history: dict[str, Path]  # the folder of each commit of REPO, oldest first
    others: dict[str, str] = field(default_factory=dict)  # more repositories, each with its one commit in `history`
    latency: float = 0
    bandwidth: float = 0  # bytes a second, over all connections; 0 is no cap
    drop_every: int = 0  # of the CDN's reads, these end halfway
    expire_every: int = 0  # after this many of them, the URLs signed so far get 403
    limit_every: int = 0  # of the resolver's calls, these get 429
    limit_seconds: int = 1
    down: bool = False  # closes every connection unanswered
    down_after: int = 0  # once it has sent this many bytes of files, it goes down in the middle of a transfer
    xet: bool = True
    refuses_commits: bool = False
    uploads: dict[str, Uploaded] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    files_read: set[str] = field(default_factory=set)
    endpoint: str = ""
    cdn: str = ""
    xet_store: str = ""
    signature: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    link_free_at: float = 0

    def environment(self, home: Path) -> dict[str, str]:
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "0",
            "HF_XET_CACHE": str(home / "xet"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def count(self, name: str, amount: int = 1) -> int:
        with self.lock:
            self.counts[name] += amount
            return self.counts[name]

    def wait_for_link(self, size: int) -> None:
        if not self.bandwidth:
            return
        with self.lock:
            self.link_free_at = due = max(self.link_free_at, time.monotonic()) + size / self.bandwidth
        time.sleep(max(0, due - time.monotonic()))

    @contextmanager
    def serving(self) -> Iterator["MockHub"]:
        for folder in self.history.values():
            for file in folder.iterdir():
                _digest(file)  # now, so that it does not count as the client's time
        with _serve(_Hub, self) as self.endpoint, _serve(_Cdn, self) as self.cdn, _serve(_Xet, self) as self.xet_store:
            yield self


class _Server(ThreadingHTTPServer):
    hub: MockHub
    request_queue_size = 64

    def handle_error(self, *_: object) -> None:
        """A client that is killed breaks its connections."""


@contextmanager
def _serve(handler: type["_Handler"], hub: MockHub) -> Iterator[str]:
    with _Server(("127.0.0.1", 0), handler) as server:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@cache
def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _xet_hash(path: Path) -> str:
    import hf_xet  # only now, since importing it starts a log in HF_XET_CACHE

    return str(hf_xet.hash_files([str(path)])[0].hash)


def _is_nth(number: int, every: int) -> bool:
    return bool(every) and number % every == 0


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        self.hub = self.server.hub
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.hub.down:
            self.close_connection = True
            return
        if self.hub.latency:
            time.sleep(self.hub.latency)
        self.route(urlsplit(self.path).path)

    do_HEAD = do_POST = do_GET

    def route(self, path: str) -> None:
        raise NotImplementedError

    def begin(self, status: int, length: int, headers: dict[str, object]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status: int, content: object = None, headers: dict[str, object] | None = None) -> None:
        body = json.dumps(content or {}).encode()
        self.begin(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, path: Path, headers: dict[str, object], drop: bool = False) -> None:
        status, start, size = 200, 0, path.stat().st_size
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, last = int(match[1]), int(match[2] or size - 1)
            headers = headers | {"Content-Range": f"bytes {start}-{last}/{size}"}
            status, size = 206, last + 1 - start
        self.begin(status, size, headers)
        if self.command == "HEAD":
            return
        self.hub.files_read.add(path.name)
        if drop:
            self.hub.count("dropped")
            self.close_connection = True
            size //= 2
        with open(path, "rb") as file:
            file.seek(start)
            for sent in range(0, size, CHUNK):
                self.send_chunk(file.read(min(CHUNK, size - sent)))

    def send_chunk(self, chunk: bytes) -> None:
        hub = self.hub
        if 0 < hub.down_after <= hub.counts["bytes"]:
            hub.down, hub.down_after = True, 0
        if hub.down:
            raise ConnectionAbortedError
        hub.wait_for_link(len(chunk))
        hub.count("bytes", len(chunk))
        self.wfile.write(chunk)


class _Cdn(_Handler):
    def route(self, path: str) -> None:
        hub = self.hub
        _, signature, commit, name = path.split("/")
        if "Authorization" in self.headers:
            hub.count("tokens leaked")
        if int(signature) != hub.signature:
            hub.count("403")
            return self.reply(403)
        reads = hub.count("reads")
        if _is_nth(reads, hub.expire_every):
            hub.signature += 1
        self.send_file(hub.history[commit] / name, {}, drop=_is_nth(reads, hub.drop_every))


class _Xet(_Handler):
    """Each file is one xorb, which is Xet's word for a run of chunks. The chunks are not compressed."""

    def route(self, path: str) -> None:
        match = re.fullmatch(r"/(v1/reconstructions|xorbs)/(\w+)", path)
        if not match:
            return self.reply(404)
        weights = (file for folder in self.hub.history.values() for file in folder.glob("*.safetensors"))
        file = next(file for file in weights if _xet_hash(file) == match[2])
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", f"bytes=0-{2**62}"))
        send = self.send_xorb if match[1] == "xorbs" else self.send_reconstruction
        send(file, int(asked[1]), int(asked[2]))

    def send_reconstruction(self, file: Path, start: int, last: int) -> None:
        """Says which chunks hold these bytes of the file, and where those chunks are."""
        size, xorb = file.stat().st_size, _xet_hash(file)
        if start >= size:
            return self.reply(416)
        first, end = start // CHUNK, min(last, size - 1) // CHUNK + 1
        chunks, end_byte = {"start": first, "end": end}, min(end * CHUNK, size)
        stored = {"start": first * (CHUNK + XET_HEADER_BYTES), "end": end_byte + end * XET_HEADER_BYTES - 1}
        term = {"hash": xorb, "range": chunks, "unpacked_length": end_byte - first * CHUNK}
        source = {"url": f"{self.hub.xet_store}/xorbs/{xorb}", "range": chunks, "url_range": stored}
        self.reply(200, {"offset_into_first_range": start % CHUNK, "terms": [term], "fetch_info": {xorb: [source]}})

    def send_xorb(self, path: Path, start: int, last: int) -> None:
        self.hub.count("xorbs")
        self.hub.files_read.add(path.name)
        self.begin(206, last + 1 - start, {"Content-Range": f"bytes {start}-{last}/*"})
        stored_chunk = CHUNK + XET_HEADER_BYTES
        with open(path, "rb") as file:
            file.seek(start // stored_chunk * CHUNK)
            for _ in range(start, last + 1, stored_chunk):
                chunk = file.read(CHUNK)
                # The version, the stored length in three bytes, the compression, and the plain length.
                self.wfile.write(struct.pack("<II", len(chunk) << 8, len(chunk) << 8))
                self.send_chunk(chunk)


class _Hub(_Handler):
    def route(self, path: str) -> None:
        authorization = self.headers.get("Authorization")
        if authorization not in (None, f"Bearer {TOKEN}"):
            return self.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        if self.command == "POST":
            return self.write(path)
        repos = "|".join(map(re.escape, [REPO, *self.hub.others]))
        if match := re.fullmatch(rf"/({repos})/resolve/(\w+)/(.+)", path):
            return self.resolve(self.commit_of(match[1], match[2]), match[3])
        if match := re.fullmatch(rf"/api/models/({repos})(?:/(revision|tree)/(\w+))?", path):
            return self.describe(match[1], self.commit_of(match[1], match[3] or "main"), as_tree=match[2] == "tree")
        if re.fullmatch(rf"/api/models/({repos})/xet-read-token/\w+", path):
            grant = {
                "casUrl": self.hub.xet_store,
                "accessToken": "xet_mock",
                "exp": int(time.time()) + XET_TOKEN_SECONDS,
            }
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self.reply(200, grant, dict(zip(names, grant.values(), strict=True)))
        name = path.removeprefix("/api/models/")
        if repo := self.hub.uploads.get(name):
            siblings = [{"rfilename": file} for file in repo.files]
            return self.reply(200, {"id": name, "private": repo.private, "siblings": siblings})
        if authorization:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        self.reply(401, headers={"X-Error-Message": "Invalid username or password."})

    def commit_of(self, repo: str, revision: str) -> str:
        latest = self.hub.others.get(repo) or list(self.hub.history)[-1]
        return latest if revision == "main" else revision

    def describe(self, repo: str, commit: str, as_tree: bool) -> None:
        if commit not in self.hub.history:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = list(self.hub.history[commit].iterdir())
        if as_tree:
            return self.reply(200, [self.tree_entry(file) for file in files])
        siblings = [{"rfilename": file.name, "size": file.stat().st_size, "blobId": _digest(file)} for file in files]
        self.reply(200, {"id": repo, "sha": commit, "siblings": siblings})

    def tree_entry(self, file: Path) -> dict[str, object]:
        size, digest = file.stat().st_size, _digest(file)
        entry = {"type": "file", "path": file.name, "size": size, "oid": digest}
        if self.hub.xet and file.suffix == ".safetensors":
            entry |= {"xetHash": _xet_hash(file), "lfs": {"oid": digest, "size": size, "pointerSize": 135}}
        return entry

    def resolve(self, commit: str, name: str) -> None:
        hub = self.hub
        if _is_nth(hub.count("resolved"), hub.limit_every):
            hub.count("429")
            return self.reply(429, headers={"RateLimit": f'"resolvers";r=0;t={hub.limit_seconds}'})
        path = hub.history[commit] / name
        etag = f'"{_digest(path)}"'
        if not name.endswith(".safetensors"):
            return self.send_file(path, {"X-Repo-Commit": commit, "ETag": etag})
        location = f"{hub.cdn}/{hub.signature}/{commit}/{name}"
        linked = {"X-Linked-Etag": etag, "X-Linked-Size": path.stat().st_size}
        self.reply(302, headers={"Location": location, "X-Repo-Commit": commit, **linked})

    def write(self, path: str) -> None:
        hub = self.hub
        if path == "/api/validate-yaml":
            return self.reply(200)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(401)
        if path == "/api/repos/create":
            asked = json.loads(self.body)
            name = f"{asked['organization'] or 'mock'}/{asked['name']}"
            status = 409 if name in hub.uploads else 200
            hub.uploads.setdefault(name, Uploaded(private=asked.get("visibility") == "private"))
            return self.reply(status, {"url": f"{hub.endpoint}/{name}"})

        name, action, _ = path.removeprefix("/api/models/").rsplit("/", 2)
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [file | modes for file in json.loads(self.body)["files"]]})
        if hub.refuses_commits:
            return self.reply(403, headers={"X-Error-Message": "Storage limit reached"})
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                hub.uploads[name].files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        self.reply(200, {"commitUrl": f"{hub.endpoint}/{name}/commit/{'c' * 40}", "commitOid": "c" * 40})
