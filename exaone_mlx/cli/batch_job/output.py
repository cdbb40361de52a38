"""A job's results, one JSON object a line. The file is all the state that resuming needs.

Each result names its request and the job's set-up by their digests, so it is kept for exactly as long as both hold.
"""

import codecs
import fcntl
import json
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ...chat.events import Result
from ...config import Json
from ...errors import ExaoneError, InputError, require
from ...textfile import MAX_BYTES
from ..display import note
from .requests import LABELS, Request, Requests

OPENING = b'{"line": '  # of every line that is written


@dataclass
class Survey:
    """What an earlier run left. A result is known by its offset in the file."""

    kept: int = 0
    elsewhere: array = field(default_factory=lambda: array("q"))  # results whose request is not on its old line
    untidy: bool = False  # it has error lines, or its last line did not end


class OutputFile:
    def __init__(self, path: Path, setup: str) -> None:
        self.name, self.setup = str(path), setup
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        is_special = os.path.exists(path) and not os.path.isfile(path)
        require(self.name != "-" and not is_special, f"--output must be an ordinary file, which {path} is not")
        self._open_files = ExitStack()
        try:
            self._file = self._open_locked(self.path)
        except BlockingIOError:
            raise InputError(f"another run is writing {path}") from None
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    def _open_locked(self, path: Path) -> BinaryIO:
        """The lock lasts until `close`, or until the process dies."""
        file = self._open_files.enter_context(open(path, "a+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def write(self, request: Request, outcome: Result | Exception) -> None:
        record: Json = {"line": request.number}
        record |= {name: request.fields[name] for name in LABELS if name in request.fields}
        if isinstance(outcome, ExaoneError):
            record["error"] = str(outcome)
        elif isinstance(outcome, Exception):
            record["error"] = f"{type(outcome).__name__}: {outcome}"
        else:
            record |= {"text": outcome.text} | outcome.as_dict()
        self._file.write(_encode(record | {"request": request.digest, "setup": self.setup}))
        self._file.flush()

    def close(self) -> None:
        with self._open_files:
            os.fsync(self._file.fileno())

    def resume(self, requests: Requests) -> int:
        """Leaves one result for each line that has one, and returns how many. A refused file is not changed."""
        # 1. Match the results whose request is still on its line, and then those whose request has moved.
        survey = self._survey(requests)
        outdated = array("q")
        for offset in survey.elsewhere:
            if requests.claim(self._record_at(offset)["request"], offset):
                survey.kept += 1
            else:
                outdated.append(offset)
        other_job = f"{self.name} answers no line of {requests.name}; give another --output, or delete it"
        require(survey.kept or not outdated, other_job)

        # 2. Results cost hours, so those of edited or deleted lines are set aside, and never dropped.
        if outdated:
            self._set_aside(outdated)
        if survey.elsewhere or survey.untidy:
            self._rewrite(requests)
        return survey.kept

    def _survey(self, requests: Requests) -> Survey:
        survey = Survey()
        for offset, line in self._lines():
            record = _decode(line)
            has_ended = line.endswith(b"\n")
            if not has_ended:
                survey.untidy = True
            if record is None:
                is_torn = not has_ended and OPENING.startswith(line[: len(OPENING)])  # a kill cut it short
                require(is_torn, f"{self.name} has lines that `exaone-mlx batch` did not write; give another --output")
                continue
            if "error" in record:
                survey.untidy = True
                continue
            require(
                record["setup"] == self.setup,
                f"{self.name} was begun with another model or other options; repeat those, or give a new --output",
            )
            if requests.claim(record["request"], offset, record["line"]):
                survey.kept += 1
            else:
                survey.elsewhere.append(offset)
        return survey

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        offset = self._file.seek(0)
        while line := self._file.readline(MAX_BYTES):
            if line.strip():
                yield offset, line
            offset += len(line)

    def _record_at(self, offset: int) -> Json:
        self._file.seek(offset)
        record = _decode(self._file.readline())
        assert record
        return record

    def _set_aside(self, offsets: array) -> None:
        descriptor, name = tempfile.mkstemp(dir=self.path.parent, prefix=f"{self.path.name}.outdated-")
        with open(descriptor, "wb") as file:
            file.writelines(_encode(self._record_at(offset)) for offset in offsets)
            file.flush()
            os.fsync(descriptor)
        note(f"{len(offsets)} results are for lines that have been changed or removed. They are now in {name}")

    def _rewrite(self, requests: Requests) -> None:
        """In one step, so that a kill leaves either file whole. The new file is locked before it has the name."""
        descriptor, name = tempfile.mkstemp(dir=self.path.parent, prefix=f".{self.path.name}-")
        os.close(descriptor)
        try:
            shutil.copymode(self.path, name)
            file = self._open_locked(Path(name))
            for number, offset in requests.answered():
                file.write(_encode(self._record_at(offset) | {"line": number}))
            file.flush()
            os.fsync(file.fileno())
            os.replace(name, self.path)
        finally:
            Path(name).unlink(missing_ok=True)
        self._file = file


def _encode(record: Json) -> bytes:
    # A lone surrogate in a label becomes its JSON escape.
    return f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")


def _decode(line: bytes) -> Json | None:
    """None unless it is a whole result or error line."""
    try:
        record = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None
    kinds = {"line": int, "request": str, "setup": str}
    is_ours = isinstance(record, dict) and all(isinstance(record.get(name), kind) for name, kind in kinds.items())
    return record if is_ours else None
