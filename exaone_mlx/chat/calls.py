"""The body of a tool call: JSON for K-EXAONE, XML-like for K-EXAONE 2.0.

A client runs whatever call it is given, so a body that has two readings is not a call.
"""

import json
import re
from typing import Any, NoReturn

from ..config import Json
from .events import ToolCall
from .schema import has_type, properties, schema_types
from .tokenizer import CALL, END_CALL

JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+(?P<closing_quote>"?)', re.DOTALL)
FUNCTION = re.compile(r"<function=(?P<name>[^<>\n]+)>(?P<parameters>.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
OPENING_TAG, CLOSING_TAG = "<parameter=", "</parameter>"
PARAMETER_TAG = re.compile(rf"(?P<line_start>^[ \t]*)?(?:{OPENING_TAG}(?P<name>[^<>\n]*)|{CLOSING_TAG})", re.MULTILINE)
QUOTED_CALL_EDGE = re.compile(rf"(?P<start>{CALL}\s*<function=)|</function>\s*{END_CALL}")
ARGUMENT_KEYS = {"arguments", "parameters"}
OTHER_KEYS = {"name", "id", "type"}


def ends_call(body: str, tag: str) -> bool:
    """Whether a tag that follows `body` ends the call, rather than being part of an argument."""
    if _inside_quoted_call(body):
        return False
    if not _inside_value(body):
        return True
    if tag == END_CALL:
        return not _is_json(body) and body.rstrip().endswith("</function>")
    has_unpaired_end = body.count(END_CALL) > body.count(CALL)  # a pair is a call that the value quotes
    if tag != CALL or not has_unpaired_end:
        return False
    # A stray quote or a lost tag can make a call's end look like part of a value. The next call's start shows it up.
    before, _, after = body.rpartition(END_CALL)
    if _is_json(body):
        return "\n" in after or (not after.strip() and before.rstrip().endswith("}"))  # JSON escapes its line breaks
    return not after.strip() and not before.rstrip().endswith("</function>")


def _is_json(body: str) -> bool:
    return body.lstrip().startswith("{")


def _inside_value(body: str) -> bool:
    if _is_json(body):
        return any(not string["closing_quote"] for string in JSON_STRING.finditer(body))
    return body.rfind(OPENING_TAG) > body.rfind(CLOSING_TAG) or _follows_quoted_call(body)


def _inside_quoted_call(body: str) -> bool:
    """Whether a value has begun to quote a whole XML-like call, and has not finished."""
    edges = list(QUOTED_CALL_EDGE.finditer(body))
    return bool(edges) and edges[-1]["start"] is not None


def _follows_quoted_call(body: str) -> bool:
    """Whether the last closing tag belongs to a quoted call, so that the value around it is still open."""
    return any(edge.start() > body.rfind(CLOSING_TAG) for edge in QUOTED_CALL_EDGE.finditer(body))


def parse_call(body: str, tools: list[Json], closed: bool) -> ToolCall | None:
    """`closed` says that the model wrote the closing tag, and so took the call for finished."""
    try:
        xml = FUNCTION.fullmatch(body.strip())
        call = _xml_call(xml["name"], xml["parameters"], tools) if xml else _json_call(body, tools, closed)
        # NaN and lone surrogates parse, but no client could be sent them.
        json.dumps([call.name, call.arguments], allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return call


def _malformed(*_: object) -> NoReturn:
    raise ValueError


def _parameters(name: str, tools: list[Json]) -> Json:
    for tool in tools:
        if tool["function"]["name"] == name:
            return tool["function"].get("parameters", {})
    return {}


def _object(pairs: list[tuple[str, Any]]) -> Json:
    """A key with two different values has two readings."""
    merged = dict(pairs)
    if len(merged) < len(pairs) and any(merged[key] != value for key, value in pairs):
        _malformed()
    return merged


def _loads(text: str) -> Any:
    return json.loads(text, strict=False, object_pairs_hook=_object, parse_constant=_malformed)


def _json_call(body: str, tools: list[Json], closed: bool) -> ToolCall:
    repaired = False
    try:
        call = _loads(body)
    except json.JSONDecodeError:
        if not (closed and body.rstrip().endswith("}")):
            raise
        call, repaired = _loads(body + "}"), True
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        _malformed()
    # Any other key is an argument that has slipped out of its braces.
    keys = call.keys() - OTHER_KEYS
    if len(keys) > 1 or not keys <= ARGUMENT_KEYS:
        _malformed()
    declared = properties(_parameters(call["name"], tools))
    arguments = call.get("arguments", call.get("parameters"))
    if arguments in (None, "", []):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = _loads(arguments)
    if not isinstance(arguments, dict) or (repaired and _brace_could_be_elsewhere(arguments, declared)):
        _malformed()
    if any(key in call and key in declared and key not in arguments for key in ("id", "type")):
        _malformed()
    return ToolCall(call["name"], arguments)


def _brace_could_be_elsewhere(arguments: Json, declared: Json) -> bool:
    """{"a": {"b": 1, "c": 2} may have lost its last brace, or the one after the 1. Only the schema can tell."""
    value, is_argument = _last_value(arguments), True
    while isinstance(value, dict):
        if len(value) > 1:
            might_belong_outside = not is_argument or not declared or list(value)[-1] in declared
            if might_belong_outside:
                return True
        value, is_argument = _last_value(value), False
    return False


def _last_value(mapping: Json) -> Any:
    return next(reversed(mapping.values()), None)


def _xml_call(name: str, body: str, tools: list[Json]) -> ToolCall:
    schema = _parameters(name, tools)
    declared = properties(schema)
    arguments: Json = {}
    body = body.strip()
    position = 0
    while position < len(body):
        match = PARAMETER.match(body, position) or _malformed()
        parameter, value = match.groups()
        if parameter in arguments or _has_lost_a_tag(value, declared):
            _malformed()
        arguments[parameter] = typed(value, schema_types(declared.get(parameter), schema))
        position = match.end()
    return ToolCall(name, arguments)


def _has_lost_a_tag(value: str, declared: Json) -> bool:
    """Whether a missing tag has run two parameters together.

    Values are not escaped, so one may mention a tag or quote a whole pair. A lone tag where a real one could
    stand has two readings.
    """
    unclosed = []
    for tag in PARAMETER_TAG.finditer(value):
        at_line_start = tag["line_start"] is not None
        if tag["name"] is not None:
            unclosed.append(at_line_start or tag["name"] in declared)
        elif unclosed and (unclosed[-1] or not at_line_start):  # a mention in passing does not open a quoted pair
            unclosed.pop()
        elif at_line_start or not value.startswith(" ", tag.end()):
            return True
    return any(unclosed)


def typed(text: str, types: set[str]) -> Any:
    """Strings are written bare, so only the schema can tell 20 from "20"."""
    try:
        value = _loads(text.lower() if text in ("True", "False") else text)
    except json.JSONDecodeError:
        return text
    except (ValueError, RecursionError):  # JSON, but with a repeated key or a NaN
        if types and "string" not in types:
            _malformed()
        return text
    if "string" in types and (isinstance(value, str) or not has_type(value, types)):
        return text
    return value
