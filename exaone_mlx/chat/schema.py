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


def _type_of(value: Any) -> str:
    return JSON_TYPES.get(type(value), "string")


def has_type(value: Any, types: Collection[Any]) -> bool:
    kind = _type_of(value)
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
        stated = {str(name) for name in listed(schema, "type")} or set(map(_type_of, constants(schema)))
        types |= stated
        if not stated:
            pending += listed(schema, "anyOf", "oneOf", "allOf")[:MAX_TYPE_LOOKUPS]
            if "$ref" in schema:
                pending.append(referenced(schema, root))
    return types
