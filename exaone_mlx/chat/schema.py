"""Reading a JSON schema, and the limits on one that is to be enforced."""

from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from ..config import Json
from ..errors import require

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
MAX_DEPTH = 64  # objects and arrays inside one another
MAX_VALUES = 20_000
MAX_CHARACTERS = 2**20
MAX_PROPERTIES = 1000  # of one object
MAX_REFERENCES = 500  # different ones
MAX_TYPE_LOOKUPS = 256  # references can form a cycle, or a tree far larger than the schema

MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
MULTIPLE_OF_FOUR = r"(0[48]|[2468][048]|[13579][26])"
LEAP_YEAR = rf"([0-9]{{2}}{MULTIPLE_OF_FOUR}|{MULTIPLE_OF_FOUR}00)"
DATE = rf"([0-9]{{4}}-({MONTH_AND_DAY})|{LEAP_YEAR}-02-29)"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
DAYS = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
HOURS = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
HOST_LABEL = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
HOST = rf"{HOST_LABEL}(\.{HOST_LABEL})*"
MAILBOX_WORD = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
URI_TEXT = r"([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})"


def check_limits(schema: Json, what: str) -> None:
    """Stops at the first limit that is passed, so a huge schema costs no more than a large one."""
    values = characters = 0
    references = set()
    pending: list[tuple[Any, int]] = [(schema, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list | tuple):
            values += len(value)
            require(depth <= MAX_DEPTH, f"{what} is nested more than {MAX_DEPTH} deep")
            require(values <= MAX_VALUES, f"{what} has more than {MAX_VALUES} values")
            children = [*value, *value.values()] if isinstance(value, dict) else value
            pending += [(child, depth + 1) for child in children]
        elif isinstance(value, str):
            characters += len(value)
            require(characters <= MAX_CHARACTERS, f"{what} has more than {MAX_CHARACTERS} characters")
        else:
            require(isinstance(value, int | float | None), f"{what} holds a {type(value).__name__}, which is not JSON")
        if isinstance(value, dict):
            require(len(properties(value)) <= MAX_PROPERTIES, f"{what} has more than {MAX_PROPERTIES} properties")
            if isinstance(value.get("$ref"), str):
                references.add(value["$ref"])
            require(len(references) <= MAX_REFERENCES, f"{what} has more than {MAX_REFERENCES} different $refs")


def properties(schema: Any) -> Json:
    found = schema.get("properties") if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def listed(schema: Json, *keys: str) -> list[Any]:
    """The values of keywords that take one value or a list."""
    values: list[Any] = []
    for key in keys:
        if key in schema:
            values += schema[key] if isinstance(schema[key], list | tuple) else [schema[key]]
    return values


def constants(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def type_of(value: Any) -> str:
    return JSON_TYPES.get(type(value), "string")


def has_type(value: Any, types: Collection[Any]) -> bool:
    kind = type_of(value)
    return kind in types or (kind == "integer" and "number" in types)


def referenced(schema: Any, root: Json) -> Any:
    """What a schema's `$ref` points to, or None. A schema without one stands for itself."""
    if not isinstance(schema, dict) or not isinstance(schema.get("$ref"), str):
        return schema
    document, *path = unquote(schema["$ref"]).split("/")
    target: Any = root if document == "#" else None
    for key in path:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def schema_types(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema allows; empty if it does not say."""
    types: set[str] = set()
    pending = [schema]
    for _ in range(MAX_TYPE_LOOKUPS):
        if not pending:
            break
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        stated = {str(name) for name in listed(schema, "type")} or set(map(type_of, constants(schema)))
        types |= stated
        if not stated:
            pending += listed(schema, "anyOf", "oneOf", "allOf")[:MAX_TYPE_LOOKUPS]
            if "$ref" in schema:
                pending.append(referenced(schema, root))
    return types


def _ipv6() -> str:
    """Eight groups, or at most seven around a "::"."""

    def groups(fewest: int, most: int) -> str:
        return rf"([0-9A-Fa-f]{{1,4}}(:[0-9A-Fa-f]{{1,4}}){{{fewest - 1},{most - 1}}})"

    shortened = [f"{groups(before, before)}::{groups(1, 7 - before)}?" for before in range(1, 7)]
    return "|".join([groups(8, 8), f"::{groups(1, 7)}?", *shortened, f"{groups(7, 7)}::"])


# JSON Schema makes any format a mere note to the reader. These are enforced all the same.
FORMATS = {
    "duration": rf"P([0-9]+W|{DAYS}({HOURS})?|{HOURS})",
    "email": rf"{MAILBOX_WORD}(\.{MAILBOX_WORD})*@{HOST}",
    "hostname": HOST,
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": _ipv6(),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{URI_TEXT}+(#{URI_TEXT}*)?",
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": r"(?i:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})",
}
