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
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ...config import Json
from ...errors import InputError, require
from ...support.textfile import MAX_BYTES
from ..display import note, printable_json
from .requests import LABELS, RequestLine, Requests

OPENING = b'{"line": '  # how every line that is written begins


class JobSetup(NamedTuple):
    digest: str  # of the weights and the flags
    parts: dict[str, str]  # a digest for the weights, each flag and each small file of the model, by name


class OutputFile:
    def __init__(self, path: Path, requests: Requests, setup: JobSetup) -> None:
        self.name, self.requests, self.setup = str(path), requests, setup
        self.path = Path(os.path.expanduser(path))
        is_special = os.path.exists(self.path) and not os.path.isfile(self.path)
        require(self.name != "-" and not is_special, f"--output must be an ordinary file, which {path} is not")
        self._size: int | None = None  # of the file as we left it; None while the file is not this job's to restore
        self._file = self._open_locked(self.path)

    def _open_locked(self, path: Path) -> BinaryIO:
        """The lock lasts until the file is closed, or until the process dies."""
        with ExitStack() as on_error:
            try:
                file = on_error.enter_context(open(path, "a+b"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is writing {self.name}") from None
            except OSError as error:
                raise InputError(f"cannot write {self.name}: {error.strerror}") from None
            on_error.pop_all()
        return file

    def write(self, request: RequestLine, fields: Json) -> None:
        labels = {name: request.fields[name] for name in LABELS if name in request.fields}
        digests = {"request": request.digest, "setup": self.setup.digest, "setup_parts": self.setup.parts}
        line = _encode({"line": request.number} | labels | fields | digests)
        self.requests.answer(request.number, request.digest, line)
        if self._is_intact():
            self._file.write(line)
            self._file.flush()
            self._size = (self._size or 0) + len(line)
        else:
            self._restore()

    def close(self) -> None:
        try:
            if self._size is not None and not self._is_intact():
                self._restore()
            os.fsync(self._file.fileno())
        finally:
            self._file.close()

    def resume(self) -> int:
        """Leaves one result for each line that has one, and returns how many. A refused file is not changed."""
        # 1. Match the results whose request is still on its line. The others are remembered by their offsets.
        kept, elsewhere, untidy = 0, array("q"), False
        for offset, line in self._lines():
            record = _decode(line)
            foreign = f"{self.name} has lines that `exaone-mlx batch` did not write; give another --output"
            require(record or _is_torn(line), foreign)
            untidy |= not line.endswith(b"\n")
            if record is None or record.get("error") is not None:
                untidy = True
                continue
            self._require_same_setup(record)
            if self.requests.answer(record["line"], record["request"], _encode(record)):
                kept += 1
            else:
                elsewhere.append(offset)
        size = self._file.tell()

        # 2. Match the results whose request has moved.
        outdated = array("q")
        for offset in elsewhere:
            record = _decode(self._line_at(offset))
            require(record, f"{self.name} was changed while it was being read; run the command again")
            assert record
            if number := self.requests.first_unanswered(record["request"]):
                kept += self.requests.answer(number, record["request"], _encode(record | {"line": number}))
            else:
                outdated.append(offset)
        other_job = f"{self.name} answers no line of {self.requests.name}; give another --output, or delete it"
        require(kept or not outdated, other_job)

        # 3. Results cost hours, so those of edited or deleted lines are set aside, and never dropped.
        if outdated:
            name = self._set_aside(map(self._line_at, outdated), "outdated", self.path.parent)
            note(f"{len(outdated)} results are for lines that have been changed or removed. They are now in {name}")
        if elsewhere or untidy:
            self._rewrite()
        else:
            self._size = size
        return kept

    def _require_same_setup(self, record: Json) -> None:
        now = self.setup.parts
        then = record.get("setup_parts", now)  # an older result has only the digest of the whole
        if then != now or record["setup"] != self.setup.digest:
            changed = sorted(name for name in then | now if then.get(name) != now.get(name))
            raise InputError(
                f"{self.name} was begun with another set-up (changed: {', '.join(changed) or 'the model or a flag'}); "
                "go back to that set-up, or give a new --output"
            )

    def _has_name(self) -> bool:
        """Editors and sync tools save by renaming a new file over the old, which would take our writes with it."""
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(self._file.fileno()))
        except OSError:
            return False

    def _is_intact(self) -> bool:
        return self._has_name() and os.fstat(self._file.fileno()).st_size == self._size

    def _restore(self) -> None:
        """Puts every result back, after another program has replaced, changed or deleted the file."""
        self._size = -1  # no file's size, so that `close` finishes the work after Ctrl-C
        try:
            if not self._has_name():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                replaced, self._file = self._file, self._open_locked(self.path)
                replaced.close()
            note(f"{self.name} was changed or deleted during the job, so it is written again with every result.")
            if edited := array("q", (offset for offset, line in self._lines() if not self._is_our_own(line))):
                name = self._set_aside(map(self._line_at, edited), "edited", self.path.parent)
                note(f"{len(edited)} lines that another program wrote there are now in {name}")
            self._rewrite()
        except (InputError, OSError) as error:
            self._size = None
            name = self._set_aside(self.requests.results(), "rescued", None)
            raise InputError(f"cannot restore {self.name} ({error}); the results so far are in {name}") from None

    def _is_our_own(self, line: bytes) -> bool:
        record = _decode(line)
        return self.requests.result_of(record["line"]) == _encode(record) if record else _is_torn(line)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        self._file.flush()  # also drops the read buffer, whose bytes the file may no longer hold
        offset = self._file.seek(0)
        while line := self._file.readline(MAX_BYTES):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield offset, line
            offset += len(line)

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline(MAX_BYTES)

    def _set_aside(self, lines: Iterable[bytes], why: str, folder: Path | None) -> str:
        """Writes a new file in `folder`, or else in the temporary folder, and returns its name."""
        descriptor, name = tempfile.mkstemp(dir=folder, prefix=f"{self.path.name}.{why}-")
        with open(descriptor, "wb") as file:
            file.writelines(line.removesuffix(b"\n") + b"\n" for line in lines)
            file.flush()
            os.fsync(descriptor)
        return name

    def _rewrite(self) -> None:
        """In one step, so that a kill leaves either file whole. The new file is locked before it has the name."""
        target = self.path.resolve()  # a link stays a link
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}-")
        os.close(descriptor)
        try:
            shutil.copymode(target, name)
            file = self._open_locked(Path(name))
            file.writelines(self.requests.results())
            file.flush()
            os.fsync(file.fileno())
            os.replace(name, target)
        finally:
            Path(name).unlink(missing_ok=True)
        self._file.close()
        self._file, self._size = file, file.tell()


def _encode(record: Json) -> bytes:
    # A lone surrogate in a label becomes its JSON escape.
    return f"{printable_json(record)}\n".encode(errors="backslashreplace")


def _decode(line: bytes) -> Json | None:
    """None unless the line is a whole result or error line."""
    try:
        record = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None
    kinds = {"line": int, "request": str, "setup": str}
    is_ours = isinstance(record, dict) and all(isinstance(record.get(name), kind) for name, kind in kinds.items())
    return record if is_ours and isinstance(record.get("setup_parts", {}), dict) else None


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of a result, as a kill leaves it."""
    return not line.endswith(b"\n") and OPENING.startswith(line[: len(OPENING)])
