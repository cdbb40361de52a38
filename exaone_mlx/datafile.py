"""A user's file of examples: JSON lines, a JSON array, or plain text."""

import json
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def values_in(text: str, path: str | Path) -> Iterator[tuple[str, object]]:
    """Each value, after the words that say where it is. A file that is not named as JSON is one string."""
    if Path(path).suffix.lower() not in JSON_SUFFIXES:
        yield str(path), text
        return
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or not text.strip():
            yield from _lines(text, path)
            return
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if isinstance(whole, list):
        yield from ((f"{path}, item {number}", value) for number, value in enumerate(whole, 1))
    else:
        yield str(path), whole


def _lines(text: str, path: str | Path) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            value = json.loads(line.removeprefix("\ufeff"))  # files that were joined with `cat`
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: not valid JSON: {error}") from None
        yield place, value
