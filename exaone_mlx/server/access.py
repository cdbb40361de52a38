"""Who may talk to the server, and how much they may send."""

import ipaddress
import json
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn
from urllib.parse import quote

from ..config import Json
from ..errors import CapacityError, ClosedError, ExaoneError, InputError, require

KEY_VARIABLE = "EXAONE_MLX_API_KEY"
MAX_BODY_BYTES = 32 * 2**20
MAX_SMALL_BODY_BYTES = 2**17
MAX_MARKS = 2**19  # twice the longest context, since a prompt may be token ids
# Each comma, [ and { may start a value, and the tokenizer shields each [ and < with 13 more characters.
COSTLY_MARKS = (b",", b"[", b"{", b"<", rb"\u003c", rb"\u003C")
MAX_NESTING = 64
MAX_QUOTED_LENGTH = 100
MAX_CHOICES = 16
MAX_QUEUE = 256  # replies running or waiting
SHUTTING_DOWN = "the server is shutting down"


class Refusal(ExaoneError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: BaseException) -> int:
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, ClosedError):
        return 503
    return 400 if isinstance(error, InputError | CapacityError) else 500


def quoted(text: str) -> str:
    """A path, a Host or an Origin, made safe for a terminal."""
    return quote(text[:MAX_QUOTED_LENGTH], safe="/:[]", errors="replace")


def parse_origins(given: str) -> tuple[str, ...]:
    """The origins as browsers send them: in lower case, with no slash at the end."""
    origins = tuple(filter(None, (origin.strip().lower().rstrip("/") for origin in given.split(","))))
    for origin in origins:
        can_match = origin in ("*", "null") or re.fullmatch(r"[^/]+://[^/]+", origin)
        require(can_match, f"--allowed-origins: {origin} is not an origin, such as http://localhost:3000")
    return origins


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    api_key: str | None = None
    allowed_origins: tuple[str, ...] = ()
    page_paths: frozenset[str] = frozenset()  # the files of the server's own page, if it has one
    # Works as the API key does, but only for this run. The user's own commands get it, so that no file holds theirs.
    run_key: str = field(default_factory=secrets.token_urlsafe)

    def __post_init__(self) -> None:
        require(self.api_key or _is_loopback(self.host), f"listening on {self.host or 'all addresses'} needs --api-key")

    def allows(self, origin: str) -> bool:
        """A * stands for any text. Nothing else is special, since an IPv6 address has brackets."""
        patterns = (re.escape(allowed).replace(r"\*", ".*") for allowed in self.allowed_origins)
        return any(re.fullmatch(pattern, origin, re.IGNORECASE) for pattern in patterns)

    def _is_own_page(self, origin: str, host: str) -> bool:
        """Browsers send an Origin with every POST, even to the server that the page came from.

        A site that points its own name at us also matches, but the Host rule stops it on loopback and the key
        stops it elsewhere.
        """
        return bool(self.page_paths) and origin == f"http://{host}"

    def _needs_key(self, method: str, path: str) -> bool:
        if method in ("GET", "HEAD") and path in self.page_paths:
            return False  # a browser can offer no key until it has the page, which is the same on every server
        return method != "OPTIONS" and path != "/health"

    def check(self, method: str, path: str, headers: Mapping[str, str] | Any) -> None:
        host = headers.get("host", "")
        # A web page can point its own name at 127.0.0.1, but it cannot hide that name.
        if _is_loopback(self.host) and not (_is_loopback(host) or _is_loopback(host.rpartition(":")[0])):
            raise Refusal(403, f"this server answers only to a loopback Host, not {quoted(host)}")
        origin = headers.get("origin")
        if origin is not None and not (self.allows(origin) or self._is_own_page(origin, host)):
            raise Refusal(403, f"cross-origin requests from {quoted(origin)} are refused; see --allowed-origins")
        if self.api_key and self._needs_key(method, path):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
            valid = [self.api_key, self.run_key]
            if not any(secrets.compare_digest(key.encode(), known.encode()) for key in offered for known in valid):
                raise Refusal(401, "the API key is missing or wrong")
        length = headers.get("content-length", "0")
        if not length.isdecimal():
            raise Refusal(400, "Content-Length is not a number")
        check_body_size(int(length[:20]))  # `int` refuses thousands of digits, and 20 are enough to be too large


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")


async def read_small_body(chunks: AsyncIterator[bytes]) -> bytes:
    """For the routes that take no prompt."""
    body = b""
    async for chunk in chunks:
        body += chunk
        if len(body) > MAX_SMALL_BODY_BYTES:
            raise Refusal(413, f"the body is larger than {MAX_SMALL_BODY_BYTES // 2**10} KiB")
    return body


def parse_body(data: bytes) -> Json:
    """Top-level nulls are dropped, so that defaults apply."""
    body = parse_json(data, "the body")
    require(isinstance(body, dict), "the body must be a JSON object")
    return {key: value for key, value in body.items() if value is not None}


def parse_json(data: bytes, what: str) -> Any:
    """No other thread runs while Python parses JSON, so the work is bounded before it starts."""

    def not_a_number(name: str) -> NoReturn:
        raise ValueError(f"{name} is not JSON")

    def integer(digits: str) -> int:
        return int(digits)  # long ones are slow, and a call into Python gives other threads a turn

    marks = sum(data.count(mark) for mark in COSTLY_MARKS)
    require(marks <= MAX_MARKS, f"{what} has more than {MAX_MARKS} commas and opening brackets ([, {{ and <)")
    too_deep = Refusal(400, f"{what} is nested more than {MAX_NESTING} deep")
    try:
        value = json.loads(data, parse_constant=not_a_number, parse_int=integer)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(400, f"{what} is not valid JSON: {error}") from None
    if _nesting(value) > MAX_NESTING:
        raise too_deep
    return value


def _nesting(value: Any) -> int:
    """How many objects and arrays lie inside one another."""
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth
