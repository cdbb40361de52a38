"""A small Hugging Face Hub on loopback that serves one folder, and drops some connections halfway."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO, REVISION = "mock/K-EXAONE-tiny", "a" * 40


@contextmanager
def hub(folder, home, drop_every=0, history=None):
    """Gives the environment that points at it, and its counters.

    `history` has the folder of each revision, oldest first, for a repository that changes.
    """
    counts = {"reads": 0, "dropped": 0, "bytes": 0}
    history = history or {REVISION: folder}

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            asked = re.search(r"/([0-9a-f]{40})\b", self.path)
            revision = asked[1] if asked else list(history)[-1]
            if revision not in history:
                return self.send_error(404)
            folder = history[revision]
            status, headers, drop = 200, {"X-Repo-Commit": revision}, False
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
            name = self.path.rpartition("/")[2]
            if self.path.startswith(f"/api/models/{REPO}/tree"):
                body = json.dumps(
                    [{"type": "file", "path": n, "size": s, "oid": revision} for n, s in sizes.items()]
                ).encode()
            elif self.path.startswith(f"/api/models/{REPO}"):
                siblings = [{"rfilename": n, "size": s} for n, s in sizes.items()]
                body = json.dumps({"id": REPO, "sha": revision, "siblings": siblings}).encode()
            elif self.path.startswith(f"/{REPO}/resolve/") and name in sizes:
                body = (folder / name).read_bytes()
                headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
                if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    status, body = 206, body[int(match[1]) : int(match[2]) + 1]
                counts["reads"] += 1
                drop = drop_every and counts["reads"] % drop_every == 0
            else:
                status, body = 404, b"{}"
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                counts["dropped"] += bool(drop)
                counts["bytes"] += self.wfile.write(body[: len(body) // 2] if drop else body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_CACHE": str(home), "HF_TOKEN": ""}, counts
        server.shutdown()
