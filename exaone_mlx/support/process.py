"""This process: its rank, its limits, what it may print, and how it ends. Nothing here is slow to import."""

import logging
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..errors import ExaoneError

SIGNAL_STATUS = 128  # a shell adds a signal's number to this, for a process that the signal ended
OPEN_FILES = 10240  # OPEN_MAX on macOS
AWAKE_SECONDS = 600  # half of this is longer than any pass
TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def launched_rank() -> int | None:
    """This process's rank, if mlx.launch started it."""
    rank = os.environ.get("MLX_RANK", os.environ.get("OMPI_COMM_WORLD_RANK"))
    return None if rank is None else int(rank)


def printable(text: str) -> str:
    """Drops control characters, so that what the model writes cannot drive the terminal."""
    return TERMINAL_CONTROLS.sub("", text)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Wraps a whole program, so that an error that the user can act on is one line, with no traceback."""
    logging.basicConfig(format="%(message)s", level=logging.ERROR if launched_rank() else logging.WARNING)
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit flushes into it again
        sys.exit(SIGNAL_STATUS + signal.SIGPIPE)
    except (ExaoneError, OSError) as error:
        sys.exit(printable(f"error: {error}"))  # a message may quote a file
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(SIGNAL_STATUS + signal.SIGINT)


def raise_open_file_limit() -> None:
    """macOS starts a process with 256. A server's clients can need more, and so can the shards that a load has open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < OPEN_FILES:
        with suppress(ValueError, OSError):  # a system that refuses must not stop a load
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, hard), hard))


@contextmanager
def kept_awake() -> Iterator[None]:
    """Keeps a Mac from sleeping, though its display may. Does nothing on other systems."""
    process = _caffeinate()
    try:
        yield
    finally:
        _stop(process)


class Wakefulness:
    """Keeps a Mac awake during work that comes in bursts, and for some minutes after the last."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._renewal_due = 0.0

    def renew(self) -> None:
        """Cheap enough for every step: it starts a process only once in minutes."""
        if time.monotonic() >= self._renewal_due:
            self._renewal_due = time.monotonic() + AWAKE_SECONDS / 2
            earlier, self._process = self._process, _caffeinate("-t", str(AWAKE_SECONDS))
            _stop(earlier)

    def end(self) -> None:
        _stop(self._process)


def _caffeinate(*options: str) -> subprocess.Popen[bytes] | None:
    program = shutil.which("caffeinate")
    if program is None:
        return None
    # With -w, caffeinate ends when this process does, even if that is killed.
    command = [program, "-i", "-s", *options, "-w", str(os.getpid())]
    # Without `close_fds`, Python spawns the program and does not fork a process that holds a whole model.
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)


def _stop(process: subprocess.Popen[bytes] | None) -> None:
    if process:
        process.terminate()
        process.wait()
