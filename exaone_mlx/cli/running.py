"""This user's running servers: the record that each one keeps, and calls to one."""

import argparse
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlsplit

import psutil

from ..config import Json
from ..errors import ExaoneError, InputError, require
from ..server.access import KEY_VARIABLE
from ..support.folders import cache_folder
from ..support.records import live_records, published
from . import flags

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 10
NOT_OURS = "is not an exaone-mlx server of this version"


@dataclass(frozen=True)
class Server:
    """One of this user's servers or, with no `pid`, a server that is known only by its address."""

    url: str
    key: str | None = field(default=None, repr=False)  # in a record, a key that the server made for this run alone
    pid: int | None = None
    setup: Json = field(default_factory=dict)  # as `setup_of` gives it

    @property
    def is_running(self) -> bool:
        """While this is true, the port is the server's own."""
        return self in running_servers()

    def call(self, path: str, body: Json | None = None, patient: bool = True) -> Json:
        """A GET or, with a body, a POST."""
        with closing(self.connect(patient)) as connection, self.failures():
            return json.load(self.request(connection, path, body))

    def status(self) -> Json:
        status = self.call("/status", patient=False)
        require(isinstance(status, dict) and "state" in status, f"{self.url} {NOT_OURS}", ExaoneError)
        return status

    def connect(self, patient: bool = True) -> HTTPConnection:
        """Never through a proxy. A `patient` connection waits for any time, since a load takes minutes."""
        address = urlsplit(self.url)
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        with self.failures():
            connection = kind(address.netloc, timeout=TIMEOUT_SECONDS)
            connection.connect()
        # A server withdraws its record before it frees its port. So a record that is still there after connecting
        # shows that the connection is to that server.
        if self.pid and not self.is_running:
            connection.close()
            raise ExaoneError(f"the server at {self.url} has stopped")
        if patient:
            connection.sock.settimeout(None)
        return connection

    def request(self, connection: HTTPConnection, path: str, body: Json | None) -> HTTPResponse:
        """Raises the server's error, unless the status is 200."""
        headers = {"Authorization": f"Bearer {self.key}".encode()} if self.key else {}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, urlsplit(self.url).path + path, data, headers)
        response = connection.getresponse()
        if response.status == 200:
            return response
        require(response.status != 401, f"the server at {self.url} needs its key in {KEY_VARIABLE}", ExaoneError)
        require(response.status != 404, f"{self.url} {NOT_OURS}", ExaoneError)
        message = f"the server at {self.url} answered {response.status} {response.reason}"
        with suppress(ValueError, LookupError, TypeError):  # a proxy's error is not ours
            message = json.load(response)["error"]["message"]
        raise InputError(message) if response.status == 400 else ExaoneError(message)

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Turns the failures of a connection into errors that name the server."""
        try:
            yield
        except (OSError, HTTPException) as error:
            raise ExaoneError(f"cannot reach the server at {self.url}: {error}") from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise ExaoneError(f"{self.url} {NOT_OURS}") from None


def running_servers() -> list[Server]:
    records = live_records(cache_folder("servers"))
    servers = [Server(record["url"], record["key"], record["pid"], record["setup"]) for record in records]
    return [server for server in servers if psutil.pid_exists(server.pid)]  # several Macs may share a home folder


def add_url_flag(parser: argparse.ArgumentParser, default: str) -> None:
    help = f"a server's address, such as http://127.0.0.1:8080, with any key in {KEY_VARIABLE} (default: {default})"
    parser.add_argument("--url", type=address, help=help)


def address(text: str) -> str:
    """Also takes the address as other clients are given it, with /v1 at its end."""
    parts = urlsplit(text)
    is_plain = text.isascii() and not (parts.query or parts.fragment or parts.username)
    if not (is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
        raise argparse.ArgumentTypeError("expected an address like http://127.0.0.1:8080")
    return text.rstrip("/").removesuffix("/v1")


def server_at(url: str) -> Server:
    own = [server for server in running_servers() if server.url == url.replace("//localhost:", "//127.0.0.1:")]
    return own[0] if own else Server(url, os.environ.get(KEY_VARIABLE, "").strip() or None)


def named_or_all(url: str | None) -> list[Server]:
    servers = [server_at(url)] if url else running_servers()
    require(servers, "no server of yours is running; `exaone-mlx serve` starts one", ExaoneError)
    return servers


@contextmanager
def recorded(server: Server) -> Iterator[None]:
    """The server must hold its port from before this block until after it."""
    with ExitStack() as record:
        try:
            record.enter_context(published(cache_folder("servers"), asdict(server)))
        except OSError as error:
            log.warning("Other commands will find this server only with --url: %s", error)
        yield


def setup_of(args: argparse.Namespace) -> Json:
    """The model and the settings that are not at their defaults, with paths that hold in any working folder."""
    settings = flags.settings(args)
    setup = {name: value for name, value in settings.items() if value not in (None, flags.SETTINGS[name].default)}
    if args.model is not None:
        setup["model"] = args.model
    for name in setup.keys() & {"model", "drafter", "adapter_path", "prompt_cache_dir"}:
        path = os.path.expanduser(setup[name])
        may_be_hub_id = name in ("model", "drafter") and not os.path.exists(path)
        setup[name] = path if may_be_hub_id else os.path.realpath(path)
    return setup
