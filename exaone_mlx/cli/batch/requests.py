"""A job's input, and which of its lines have a result."""

import hashlib
import json
import math
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from ...config import Json
from ...errors import CapacityError, InputError, require
from ...support.textfile import FileLine, name_of, read_lines, waiting_for_end

LABELS = ("id", "custom_id", "metadata")  # the user's own fields, which are copied to the result


class RequestLine(NamedTuple):
    number: int  # of its line, from 1
    fields: Json  # empty unless the line is a JSON object
    fault: str = ""

    @property
    def digest(self) -> str:
        return digest(self.fields)

    @property
    def is_openai(self) -> bool:
        """Whether the line is in OpenAI's batch format, which wraps the body of an HTTP request."""
        return self.fields.get("body") is not None

    @property
    def body(self) -> Json:
        return self.fields["body"] if self.is_openai else self.fields


def digest(fields: Json) -> str:
    """Only the outer keys are sorted: the order of a schema's properties is the order of the answer's."""
    return hashlib.sha256(json.dumps(sorted(fields.items())).encode()).hexdigest()[:16]


def parse(line: FileLine) -> RequestLine:
    if line.fault:
        return RequestLine(line.number, {}, f"the line {line.fault}")
    try:
        fields = json.loads(line.text, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        return RequestLine(line.number, {}, f"the line is not valid JSON: {error.msg} (column {error.colno})")
    except (ValueError, RecursionError) as error:
        return RequestLine(line.number, {}, f"the line is not valid JSON: {error}")
    if not isinstance(fields, dict):
        return RequestLine(line.number, {}, "the line is not a JSON object")
    return RequestLine(line.number, fields, _fault_of(fields))


def _fault_of(fields: Json) -> str:
    if fields.get("body") is None:
        has_one_prompt = (fields.get("messages") is None) != (fields.get("prompt") is None)
        return "" if has_one_prompt else 'the line must have either "messages" or "prompt", or a "url" and a "body"'
    if not isinstance(fields["body"], dict) or not isinstance(fields.get("url"), str):
        return 'the line must have a "url", such as "/v1/chat/completions", and a JSON object as its "body"'
    if fields.get("method", "POST") != "POST":
        return 'the "method" must be "POST"'
    if strays := sorted(fields.keys() - {"method", "url", "body", *LABELS}):
        return f'{", ".join(strays)} must be inside the "body"'
    return ""


def _finite(text: str) -> float:
    """Python reads NaN and 1e999, but a result that repeated them would not be JSON."""
    require(math.isfinite(float(text)), f"{text} is not a finite number")
    return float(text)


class Requests:
    """A copy of the input, and of each line's result, in a temporary database.

    So memory does not grow with the job, the input may be a pipe, and editing either file does not disturb the job.
    """

    def __init__(self, path: str) -> None:
        self.name = name_of(path)
        self.count = 0
        self.has_text_prompts = False
        self.has_conversations = False
        self._database = sqlite3.connect("")  # on disk once it is large, with no name, and gone when closed
        with waiting_for_end(path):
            self._copy(path)

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise CapacityError(f"cannot copy {self.name} and its results to the temporary folder: {error}") from None

    def _copy(self, path: str) -> None:
        execute = self._execute
        execute("CREATE TABLE lines (number INTEGER PRIMARY KEY, digest TEXT, result BLOB, fault TEXT, text TEXT)")
        first_fault, any_request = "", False
        for line in read_lines(path):
            if not (line.text.strip() or line.fault):
                continue
            request = parse(line)
            execute("INSERT INTO lines VALUES (?, ?, NULL, ?, ?)", line.number, request.digest, line.fault, line.text)
            self.count += 1
            if request.fault:
                first_fault = first_fault or f"line {line.number}: {request.fault}"
                continue
            any_request = True
            self.has_text_prompts |= isinstance(request.fields.get("prompt"), str)
            self.has_conversations |= request.body.get("prompt") is None
        require(self.count, f"{self.name} is empty")
        if not any_request:
            raise InputError(f"{self.name} must have one request a line, and has none ({first_fault})")
        execute("CREATE INDEX by_digest ON lines (digest) WHERE result IS NULL")

    def first_unanswered(self, digest: str) -> int | None:
        """The number of a line that has this digest and no result yet."""
        row = self._execute("SELECT number FROM lines WHERE digest = ? AND result IS NULL LIMIT 1", digest).fetchone()
        return row[0] if row else None

    def answer(self, number: int, digest: str, result: bytes) -> bool:
        """Gives `result`, a line of the output, to line `number` if that has this digest and no result yet."""
        update = "UPDATE lines SET result = ?, text = '' WHERE number = ? AND digest = ? AND result IS NULL"
        return self._execute(update, result, number, digest).rowcount == 1

    def result_of(self, number: int) -> bytes | None:
        row = self._execute("SELECT result FROM lines WHERE number = ?", number).fetchone()
        return row[0] if row else None

    def results(self) -> Iterator[bytes]:
        return (row[0] for row in self._execute("SELECT result FROM lines WHERE result IS NOT NULL ORDER BY number"))

    def unanswered(self) -> Iterator[RequestLine]:
        # Through the index, SQLite would have to sort the whole input first.
        rows = self._execute("SELECT number, text, fault FROM lines NOT INDEXED WHERE result IS NULL ORDER BY number")
        return (parse(FileLine(*row)) for row in rows)

    def close(self) -> None:
        self._database.close()
