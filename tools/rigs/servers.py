"""Our server in a process of its own, for tools and tests."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import Request

from exaone_mlx.bench.timing import open_url
from exaone_mlx.support.folders import WITHOUT_SAVED_SETTINGS

ROOT = Path(__file__).parents[2]


def wait_for(condition: Callable[[], Any], seconds: float = 120) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process: subprocess.Popen, log: Path, until: str = "on") -> None:
        """Waits for the line of the log that has `until` and then the address."""
        self.process, self.log = process, log

        def announced() -> re.Match | None:
            assert process.poll() is None, log.read_text()
            return re.search(rf"{until} (http://\S+:(\d+))", log.read_text())

        self.url, port = wait_for(announced).groups()
        self.port = int(port)

    def call(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        """The status, and the body as JSON if it is that."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            response = open_url(
                Request(self.url + path, data, {k.replace("_", "-"): v for k, v in headers.items()}), timeout=300
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            is_json = text.startswith("{") and "ndjson" not in response.headers.get_content_type()
            return response.status, json.loads(text) if is_json else text

    def resident_bytes(self) -> int:
        return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)]))

    def metric(self, name: str) -> float:
        return float(re.search(rf"^exaone_{re.escape(name)} (\S+)", self.call("/metrics")[1], re.MULTILINE)[1])


@contextmanager
def serving(
    *arguments: object, module: Sequence[str] = ("exaone_mlx", "serve"), until: str = "on", **environment: str
) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", *module, "--port", "0", *map(str, arguments)]
        environment = os.environ | WITHOUT_SAVED_SETTINGS | environment
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment)
        try:
            yield Server(process, Path(log.name), until)
        finally:
            process.kill()
            process.wait()
