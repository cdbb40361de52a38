"""Users' text files as they save them: UTF-8, with or without a BOM, with any line ending."""

import io
import json
import logging
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..errors import InputError, require

log = logging.getLogger(__name__)
MAX_BYTES = 256 * 2**20
MAX_LINE_CHARACTERS = 2**25
UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a byte that is not UTF-8
HAS_NULS = "has NUL bytes, so it is binary or UTF-16; save it as UTF-8 text"
QUIET_WAIT_SECONDS = 2
STILL_WAITING = "Waiting for standard input to end. If it has nothing for this command, add < /dev/null."
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class FileLine(NamedTuple):
    number: int  # from 1
    text: str  # without its ending; empty if there is a fault
    fault: str = ""  # why it could not be read, to follow the words "the line"


def read_text(path: str | Path) -> str:
    """The path "-" is standard input."""
    with waiting_for_end(path), _opened(path) as file:
        data = file.read(MAX_BYTES + 1)
    require(len(data) <= MAX_BYTES, f"{name_of(path)} is larger than {MAX_BYTES // 2**20} MiB")
    require(b"\0" not in data, f"{name_of(path)} {HAS_NULS}")  # UTF-16 with no BOM can be valid UTF-8
    try:
        return io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name_of(path)} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None


def read_lines(path: str | Path) -> Iterator[FileLine]:
    """The lines of a file of any size. A line that cannot be read has a `fault`, and the others still come."""
    with _opened(path) as binary, io.TextIOWrapper(binary, "utf-8", "surrogateescape") as file:
        for number in count(1):
            line = file.readline(MAX_LINE_CHARACTERS + 1)
            if not line:
                return
            if len(line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_LINE_CHARACTERS)
                yield FileLine(number, "", f"is longer than {MAX_LINE_CHARACTERS} characters")
            elif "\0" in line:
                yield FileLine(number, "", HAS_NULS)
            elif UNDECODED.search(line):
                yield FileLine(number, "", "is not UTF-8; save the file as UTF-8")
            else:  # files that were joined with `cat` have a BOM on later lines too
                yield FileLine(number, line.removeprefix("\ufeff").removesuffix("\n"))


def name_of(path: str | Path) -> str:
    return "standard input" if path == "-" else str(path)


def stdin_is_launchers() -> bool:
    """mlx.launch passes its own input on, through a pipe or through ssh's terminal, and never closes either."""
    if "MLX_RANK" not in os.environ or sys.stdin is None:
        return False
    return sys.stdin.isatty() or stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)


@contextmanager
def waiting_for_end(path: str | Path) -> Iterator[None]:
    """Tells the user when standard input is slow to end, since it may be a pipe that nobody writes to."""
    notice = threading.Timer(QUIET_WAIT_SECONDS, log.warning, [STILL_WAITING])
    if path == "-":
        require(not stdin_is_launchers(), "mlx.launch never ends standard input; give a file")
        notice.start()
    try:
        yield
    finally:
        notice.cancel()


@contextmanager
def _opened(path: str | Path) -> Iterator[BinaryIO]:
    is_stdin = path == "-"
    require(not (is_stdin and sys.stdin is None), "standard input is closed")
    try:
        with open(sys.stdin.fileno() if is_stdin else os.path.expanduser(path), "rb", closefd=not is_stdin) as file:
            os.set_blocking(file.fileno(), True)  # or a pause in an inherited pipe would pass for its end
            yield file
    except OSError as error:
        raise InputError(f"cannot read {name_of(path)}: {error.strerror}") from None


def values_in(text: str, path: str | Path) -> Iterator[tuple[str, object]]:
    """Each value in a JSON or JSON Lines file, with its place for error messages. Any other file is one string."""
    if Path(path).suffix.lower() not in JSON_SUFFIXES:
        yield str(path), text
        return
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or not text.strip():
            yield from _json_lines(text, path)
            return
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if isinstance(whole, list):
        yield from ((f"{path}, item {number}", value) for number, value in enumerate(whole, 1))
    else:
        yield str(path), whole


def _json_lines(text: str, path: str | Path) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            value = json.loads(line.removeprefix("\ufeff"))  # files that were joined with `cat`
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: not valid JSON: {error}") from None
        yield place, value
