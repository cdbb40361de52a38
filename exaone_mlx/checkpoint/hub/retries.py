"""Waits out a lost network and the Hub's rate limits, and says so."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import get_session
from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from ...support.units import format_duration
from ..files import TransferError

T = TypeVar("T")
log = logging.getLogger(__name__)
FAILURES = (httpx.HTTPError, ConnectionError, json.JSONDecodeError)  # the last, from a proxy's own page
PATIENCE = 3600  # seconds without a byte, once a repository has answered
LOOKUP_PATIENCE = 1  # someone has just typed the command, and would rather hear that there is no network
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 30
LONGEST_FAILURE = 60  # by when a dead connection has timed out
SILENT_SECONDS = 5  # a shorter outage is not worth a message
MESSAGE_INTERVAL = 300
RATE_LIMIT_WINDOW = 300
UNAUTHORIZED, TIMED_OUT, TOO_MANY_REQUESTS = 401, 408, 429


class Notices:
    """Parallel transfers fail together, so they share this object, and only the first failure is logged."""

    def __init__(self) -> None:
        self._quiet_until = 0.0
        self._in_outage = False
        self._lock = threading.Lock()

    def waiting(self, message: str, seconds: float) -> None:
        with self._lock:
            if time.monotonic() >= self._quiet_until:
                log.warning(message)
                self._quiet_until = time.monotonic() + seconds
                self._in_outage = True

    def recovered(self) -> None:
        with self._lock:
            if self._in_outage:
                log.warning("Hugging Face answers again.")
                self._quiet_until = 0.0
                self._in_outage = False


class Retries:
    """The attempts of one transfer. `what` completes "cannot ...". With no `patience` there is one attempt."""

    def __init__(self, what: str, notices: Notices | None = None, patience: float = PATIENCE) -> None:
        self._what = what
        self._notices = notices or Notices()
        self._patience = patience
        self._failing_since: float | None = None
        self._pause = FIRST_PAUSE

    def call(self, action: Callable[[], T]) -> T:
        try:
            get_session()
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            proxy = "the proxy that ALL_PROXY, HTTPS_PROXY or the system names cannot be used"
            raise TransferError(f"cannot {self._what}: {proxy}. {error}") from None
        while True:
            started = time.monotonic()
            try:
                result = action()
            except FAILURES as error:
                # An attempt that ran for long before it failed was making progress, so that time is no outage.
                if self._failing_since is not None:
                    self._failing_since += max(0, time.monotonic() - started - LONGEST_FAILURE)
                self.failed(error)
            else:
                self.succeeded()
                return result

    def transfer(self, action: Callable[[], T]) -> T:
        """`call`, for the Hub's transfers of whole files. Their library raises built-in errors too."""
        try:
            return self.call(action)
        except (OSError, RuntimeError, ValueError) as error:
            raise TransferError(f"cannot {self._what}: {_describe(error)}") from None

    def succeeded(self) -> None:
        if self._failing_since is not None:
            self._notices.recovered()
        self._failing_since = None
        self._pause = FIRST_PAUSE

    def failed(self, error: Exception) -> None:
        """Waits until the next attempt is due. Raises TransferError if no attempt is left."""
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        outage = time.monotonic() - self._failing_since
        rate_limited = http_status(error) == TOO_MANY_REQUESTS
        patience = PATIENCE if rate_limited and self._patience else self._patience
        if outage >= patience or not _is_temporary(error):
            raise TransferError(f"cannot {self._what}: {_describe(error)}") from error

        if rate_limited:
            seconds = _wait_asked_for(error)
            message = f"Hugging Face's rate limit is reached; waiting {format_duration(seconds)}, as it asks."
            self._notices.waiting(f"{message} `hf auth login` raises the limit.", seconds)
            time.sleep(seconds)
            return
        if outage >= SILENT_SECONDS:
            left = format_duration(patience - outage)
            message = f"Cannot reach Hugging Face ({_describe(error)}); trying for another {left}."
            self._notices.waiting(message, MESSAGE_INTERVAL)
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE)


def http_status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    return None if response is None else int(response.status_code)


def is_token_refused(error: BaseException | None) -> bool:
    """With a valid token, a repository that is missing or private gives 404."""
    response = getattr(error, "response", None)
    return response is not None and response.status_code == UNAUTHORIZED and "Authorization" in response.request.headers


def _describe(error: Exception) -> str:
    """One line. The text of an HTTP error is left out, as it has the URL, which may be signed."""
    if is_token_refused(error):
        remedy = "replace or unset HF_TOKEN" if os.environ.get("HF_TOKEN") else "run `hf auth login --force`"
        return f"Hugging Face refuses your token, which may have expired or been revoked; {remedy}"
    if isinstance(error, GatedRepoError):
        return "it is gated; accept its terms on Hugging Face, and run `hf auth login`"
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if (response := getattr(error, "response", None)) is not None:
        reason = response.headers.get("X-Error-Message", response.reason_phrase)
        return f"Hugging Face answered {response.status_code} {reason}"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _is_temporary(error: Exception) -> bool:
    status = http_status(error)
    if status is None:
        return not isinstance(error, OfflineModeIsEnabled | httpx.UnsupportedProtocol)
    return status in (TIMED_OUT, TOO_MANY_REQUESTS) or status >= 500


def _wait_asked_for(error: Exception) -> float:
    headers = error.response.headers  # type: ignore[attr-defined]
    seconds = RATE_LIMIT_WINDOW
    if limit := parse_ratelimit_headers(headers):
        seconds = limit.reset_in_seconds
    elif headers.get("Retry-After", "").isdigit():
        seconds = int(headers["Retry-After"])
    return min(max(seconds, 1), PATIENCE)
