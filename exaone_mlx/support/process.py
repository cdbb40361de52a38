"""This process as its user sees it: its rank, what it may print, and how it ends. Nothing here is slow to import."""

import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ExaoneError

SIGNAL_STATUS = 128  # a shell adds a signal's number to this, for a process that the signal ended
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
