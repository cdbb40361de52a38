"""Keeps a Mac from sleeping through a long job."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def kept_awake() -> Iterator[None]:
    """The display may still sleep. Does nothing on other systems."""
    caffeinate = shutil.which("caffeinate")
    if caffeinate is None:
        yield
        return
    # With -w it ends when this process does, even if that is killed.
    with subprocess.Popen([caffeinate, "-i", "-s", "-w", str(os.getpid())], stdin=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()
