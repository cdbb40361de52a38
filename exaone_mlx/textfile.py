"""Text as people save it: UTF-8, with or without a BOM, with any line ending."""

import io
import sys
from pathlib import Path

from .errors import InputError

MAX_BYTES = 256 * 2**20


def read_text(path: str | Path) -> str:
    """The path "-" is standard input."""
    name = "standard input" if path == "-" else path
    if path == "-" and sys.stdin is None:
        raise InputError("standard input is closed")
    try:
        with open(sys.stdin.fileno() if path == "-" else Path(path).expanduser(), "rb", closefd=path != "-") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{name} is larger than {MAX_BYTES // 2**20} MiB")
        return io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
