"""A job's input, and which of its lines have a result."""

import hashlib
import json
import math
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from ...config import Json
from ...errors import CapacityError, InputError, require
from ...textfile import Line, name_of, read_lines

LABELS = ("id", "custom_id", "metadata")  # the user's own fields, which are copied to the result


class Request(NamedTuple):
    number: int  # of its line, from 1
    fields: Json  # empty unless the line is a JSON object
    fault: str = ""

    @property
    def digest(self) -> str:
        return digest(self.fields)


def digest(fields: Json) -> str:
    """Only the outer keys are sorted: the order of a schema's properties is the order of the answer's."""
    return hashlib.sha256(json.dumps(sorted(fields.items())).encode()).hexdigest()[:16]


def parse(line: Line) -> Request:
    if line.fault:
        return Request(line.number, {}, f"the line {line.fault}")
    try:
        fields = json.loads(line.text, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        return Request(line.number, {}, f"the line is not valid JSON: {error.msg} (column {error.colno})")
    except (ValueError, RecursionError) as error:
        return Request(line.number, {}, f"the line is not valid JSON: {error}")
    if not isinstance(fields, dict):
        return Request(line.number, {}, "the line is not a JSON object")
    if "body" in fields and "url" in fields:
        return Request(line.number, fields, """the line is in OpenAI's batch format; move its "body" to the top""")
    if (fields.get("messages") is None) == (fields.get("prompt") is None):
        return Request(line.number, fields, 'the line must have either "messages" or "prompt"')
    return Request(line.number, fields)


def _finite(text: str) -> float:
    """Python reads NaN and 1e999, but a result that repeated them would not be JSON."""
    require(math.isfinite(float(text)), f"{text} is not a finite number")
    return float(text)


class Requests:
    """A copy of the input in a temporary database.

    So memory does not grow with the input, it may be a pipe, and editing it does not disturb a running job.
    """

    def __init__(self, path: str) -> None:
        self.name = name_of(path)
        self.count = 0
        self.has_text_prompts = False
        self.has_conversations = False
        self._database = sqlite3.connect("")  # on disk once it is large, with no name, and gone when closed
        try:
            self._copy(path)
        except sqlite3.OperationalError as error:
            raise CapacityError(f"cannot copy {self.name} to the temporary folder: {error}") from None

    def _copy(self, path: str) -> None:
        execute = self._database.execute
        # `result` is where the line's result starts in the output.
        execute("CREATE TABLE lines (number INTEGER PRIMARY KEY, digest TEXT, result INTEGER, fault TEXT, text TEXT)")
        first_fault, any_request = "", False
        for line in read_lines(path):
            if not (line.text.strip() or line.fault):
                continue
            request = parse(line)
            execute("INSERT INTO lines VALUES (?, ?, NULL, ?, ?)", (line.number, request.digest, line.fault, line.text))
            self.count += 1
            self.has_text_prompts |= isinstance(request.fields.get("prompt"), str)
            self.has_conversations |= request.fields.get("messages") is not None
            if request.fault:
                first_fault = first_fault or f"line {line.number}: {request.fault}"
            else:
                any_request = True
        require(self.count, f"{self.name} is empty")
        if not any_request:
            raise InputError(f"{self.name} must have one request a line, and has none ({first_fault})")
        execute("CREATE INDEX by_digest ON lines (digest, result)")

    def claim(self, digest: str, result: int, number: int | None = None) -> bool:
        """Gives `result` to a line that has this digest and no result yet; with `number`, only to that line."""
        if number is None:
            free = "SELECT number FROM lines WHERE digest = ? AND result IS NULL LIMIT 1"
            row = self._database.execute(free, (digest,)).fetchone()
            if row is None:
                return False
            (number,) = row
        update = "UPDATE lines SET result = ? WHERE number = ? AND digest = ? AND result IS NULL"
        return self._database.execute(update, (result, number, digest)).rowcount == 1

    def answered(self) -> Iterator[tuple[int, int]]:
        """Each such line's number, and its result."""
        return self._database.execute("SELECT number, result FROM lines WHERE result IS NOT NULL ORDER BY number")

    def unanswered(self) -> Iterator[Request]:
        rows = self._database.execute("SELECT number, text, fault FROM lines WHERE result IS NULL ORDER BY number")
        return (parse(Line(*row)) for row in rows)

    def close(self) -> None:
        self._database.close()
