"""The body of a tool call: JSON for K-EXAONE, XML-like for K-EXAONE 2.0."""

import json
import re
from typing import Any, NoReturn

from ..config import Json
from .events import ToolCall

JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
OPENING_TAG = re.compile(r"(?P<line_start>^[ \t]*)?<parameter=(?P<name>[^>\n]+)>", re.MULTILINE)
CLOSING_TAG = "</parameter>"
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def inside_value(body: str) -> bool:
    """Whether a tag that follows `body` is part of an argument."""
    if body.lstrip().startswith("{"):
        return '"' in JSON_STRING.sub("", body)
    return body.rfind("<parameter=") > body.rfind(CLOSING_TAG)


def parse_call(body: str, tools: list[Json]) -> ToolCall | None:
    try:
        xml = FUNCTION.fullmatch(body.strip())
        call = _xml_call(xml[1], xml[2], tools) if xml else _json_call(body)
        # NaN and lone surrogates parse, but no client could be sent them.
        json.dumps([call.name, call.arguments], allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return call


def _malformed(*_: object) -> NoReturn:
    raise ValueError


def _json_call(body: str) -> ToolCall:
    call = json.loads(body, strict=False)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        _malformed()
    arguments = call.get("arguments") or call.get("parameters") or {}
    arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    return ToolCall(call["name"], arguments) if isinstance(arguments, dict) else _malformed()


def _xml_call(name: str, body: str, tools: list[Json]) -> ToolCall:
    schema: Json = next((t["function"].get("parameters", {}) for t in tools if t["function"]["name"] == name), {})
    declared = properties(schema)
    arguments: Json = {}
    body = body.strip()
    position = 0
    while position < len(body):
        match = PARAMETER.match(body, position) or _malformed()
        parameter, value = match.groups()
        if parameter in arguments or _has_lost_a_tag(value, declared):
            _malformed()
        arguments[parameter] = _typed(value, schema_types(declared.get(parameter), schema))
        position = match.end()
    return ToolCall(name, arguments)


def _has_lost_a_tag(value: str, declared: Json) -> bool:
    """Whether a missing tag has run two parameters together.

    Values are not escaped, so one may mention a tag or quote a whole pair. A lone tag where a real one could
    stand has two readings, and a client would run whichever we guessed.
    """
    if "<parameter" not in value:
        return CLOSING_TAG in value.split("\n")
    after_last_pair = value.rpartition(CLOSING_TAG)[2]
    return any(
        tag["line_start"] is not None or tag["name"] in declared for tag in OPENING_TAG.finditer(after_last_pair)
    )


def properties(schema: Json) -> Json:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def schema_types(schema: Any, root: Json, depth: int = 0) -> set[str]:
    """The JSON types that a schema allows; empty if it does not say."""
    if not isinstance(schema, dict) or depth > 4:
        return set()
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return schema_types(target, root, depth + 1)

    def listed(*keys: str) -> list[Any]:
        values = [schema[key] for key in keys if key in schema]
        return [item for value in values for item in (value if isinstance(value, list) else [value])]

    types = {str(name) for name in listed("type")} or {
        JSON_TYPES.get(type(v), "string") for v in listed("enum", "const")
    }
    return types.union(*(schema_types(option, root, depth + 1) for option in listed("anyOf", "oneOf", "allOf")[:32]))


def _typed(text: str, types: set[str]) -> Any:
    """Strings are written bare, so only the schema can tell 20 from "20"."""
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text, parse_constant=_malformed)
    except ValueError:
        return text
    kind = JSON_TYPES.get(type(value))
    allowed = kind in types or (kind == "integer" and "number" in types)
    return value if allowed or "string" not in types else text
