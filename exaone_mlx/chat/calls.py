"""What counts as a tool call. A client runs whatever call it is given, so a reply with two readings runs nothing.

1. Calls come last: from the first of them, the reply holds only calls and blanks, and the model then ends its turn.
2. They are not inside a sentence, a quotation or code. They can end a turn whose reasoning is still open.
3. Each has exactly one reading: as JSON (K-EXAONE) or as XML-like text (K-EXAONE 2.0).
4. They do not follow an unfinished call, or one that broke these rules in the same answer or open reasoning.

Everything else is text.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from ..config import Json
from .events import ToolCall
from .schema import has_type, properties, schema_types
from .tokenizer import CALL, END_CALL

# Only control tokens are tags. In "marked" text they are lone surrogates, which decoded text never holds.
OPEN, CLOSE = "\ud800", "\ud801"
TAG_OF_MARK = str.maketrans({OPEN: CALL, CLOSE: END_CALL})

# The last closing tag of a turn may be missing. XML-like values are bare, so only what follows tells a call's end.
JSON_CALL = re.compile(rf'{OPEN}\s*(\{{(?:[^"{OPEN}{CLOSE}]|"(?:[^"\\]|\\.)*+")*+)({CLOSE}|\Z)\s*', re.DOTALL)
XML_CALL = re.compile(rf"{OPEN}\s*<function=([^<>\n]+)>(.*?)</function>\s*(?:{CLOSE}\s*(?={OPEN}|\Z)|\Z)", re.DOTALL)
BODY_STARTS = ("{", "<function=")

# Where a call begins and ends. JSON escapes the quotes of a call that it holds, so only an XML-like value can hide one.
CALL_EDGE = re.compile(rf"(?P<start>{OPEN}\s*[{{<])|[}}>]\s*{CLOSE}")
XML_CALL_EDGE = re.compile(rf"(?P<start>{OPEN}\s*+\S*\s*<parameter=)|</parameter>\s*</function>\s*{CLOSE}")
XML_VALUE_EDGE = re.compile(r"^(?P<start><parameter=[^<>\n]+>$)|^</parameter>$", re.MULTILINE)

# A call may follow a line break, the end of a sentence (unlike "e.g." or "1."), or a word with no space after it.
BEFORE_CALL = re.compile(r"(\A|\n|([^\W\d]{2}|[`)])[.!?。] ?|[A-Za-z])\Z")
FENCE = re.compile(r"(?:[^`]*(?=`)|[ >]*(?:(?:[-*+]|\d+[.)]) +)?)(?P<mark>`{3,}|~{3,}) ?(?P<language>\w[^`]*)?\s*")
CODE_SPAN = re.compile(r"(?<!`)(`++).*?(?<!`)\1(?!`)")

OPENING_TAG, CLOSING_TAG = "<parameter=", "</parameter>"
PARAMETER = re.compile(rf"{OPENING_TAG}([^<>\n]+)>(.*?){CLOSING_TAG}\s*(?={OPENING_TAG}|\Z)", re.DOTALL)
XML_ELEMENT = r"<parameter(?: [^<>]*)?(?<!/)>"
PARAMETER_TAG = re.compile(
    rf"(?P<line_start>^[ \t]*)?(?:{OPENING_TAG}(?P<name>[^<>\n]*)|(?P<element>{XML_ELEMENT})|{CLOSING_TAG})",
    re.MULTILINE,
)
ARGUMENT_KEYS = {"arguments", "parameters"}
OTHER_KEYS = {"name", "id", "type"}


def unmarked(text: str) -> str:
    return text.translate(TAG_OF_MARK)


def calls_may_follow(reasoning: str, answer: str | None) -> bool:
    """Rules 2 and 4, for the marked text before a reply's last calls. `answer` is None while the reasoning is open."""
    reply = f"{reasoning}\n{answer or ''}"
    if _is_unfinished(reply, XML_CALL_EDGE) or _is_unfinished(reply, XML_VALUE_EDGE):
        return False
    text = reasoning if answer is None else answer
    is_quoted = any(line.lstrip().startswith(">") for line in text.rsplit("\n", 2)[-2:])
    if is_quoted or not BEFORE_CALL.search(text):
        return False
    prose = _prose(text)
    return prose is not None and "`" not in prose.rpartition("\n")[2] and not CALL_EDGE.search(prose)


def is_closed(text: str) -> bool:
    """Whether the closing tag at the end of marked text closes a call, well formed or not, and is not in a value."""
    if JSON_CALL.fullmatch(text):
        return True
    return bool(XML_CALL.fullmatch(text)) and not _is_unfinished(text, CALL_EDGE)


def _is_unfinished(text: str, edges: re.Pattern[str]) -> bool:
    depth = 0
    for edge in edges.finditer(text):
        depth = depth + 1 if edge["start"] else max(0, depth - 1)
    return depth > 0


def _prose(markdown: str) -> str | None:
    """The text outside code, or None if the text ends inside a code block.

    Unlike CommonMark, this reads fences as models write them: nested, and at any indentation.
    """
    lines: list[str] = []
    open_marks: list[str] = []
    for line in markdown.split("\n"):
        fence = FENCE.fullmatch(line)
        if fence and (fence["language"] or not open_marks):
            open_marks.append(fence["mark"])
        elif fence and fence["mark"].startswith(open_marks[-1]):
            open_marks.pop()
        elif not open_marks:
            lines.append(CODE_SPAN.sub(" ", line))
    return None if open_marks else "\n".join(lines)


def read_calls(text: str, tools: list[Json]) -> list[ToolCall]:
    """Rules 1 and 3: the calls that marked text consists of. The list is empty if any part is not a call."""
    calls, position = [], 0
    try:
        while position < len(text):
            if match := XML_CALL.match(text, position):
                if _is_unfinished(match[2], CALL_EDGE):  # the closing tags may be those of the call that a value began
                    return []
                call = _xml_call(unmarked(match[1]), unmarked(match[2]), tools)
            else:
                match = JSON_CALL.match(text, position) or _malformed()
                call = _json_call(unmarked(match[1]), tools, closed=bool(match[2]))
            # NaN and lone surrogates parse, but no client could be sent them.
            json.dumps([call.name, call.arguments], allow_nan=False, ensure_ascii=False).encode()
            calls.append(call)
            position = match.end()
    except (ValueError, RecursionError):
        return []
    return calls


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


def _loads(text: str, parse_float: Callable[[str], float] = float) -> Any:
    return json.loads(text, strict=False, object_pairs_hook=_object, parse_constant=_malformed, parse_float=parse_float)


def _json_call(body: str, tools: list[Json], closed: bool) -> ToolCall:
    """`closed` says that the model wrote the closing tag, so a missing last brace is a slip and can be repaired."""
    repaired = False
    try:
        call = _loads(body)
    except json.JSONDecodeError:
        if not (closed and body.rstrip().endswith("}")):
            raise
        call, repaired = _loads(body + "}"), True
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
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
        # The template puts a line break on each side of a value. With only one, a tag may be part of a longer value.
        if value.startswith("\n") != value.endswith("\n") and match[0] != body:
            _malformed()
        value = value.removeprefix("\n").removesuffix("\n")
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
    elements = 0  # of an XML file that the value holds, such as <parameter name="a">
    for tag in PARAMETER_TAG.finditer(value):
        at_line_start = tag["line_start"] is not None
        if tag["name"] is not None:
            unclosed.append(at_line_start or tag["name"] in declared)
        elif tag["element"] or elements:
            elements += 1 if tag["element"] else -1
        elif unclosed and (unclosed[-1] or not at_line_start):  # a mention in passing does not open a quoted pair
            unclosed.pop()
        elif at_line_start or not value.startswith(" ", tag.end()):
            return True
    return any(unclosed)


def typed(text: str, types: set[str]) -> Any:
    """Strings are written bare, so only the schema can tell 20 from "20". `types` is empty if it does not say."""
    may_be_text = not types or "string" in types
    try:
        value = _loads(text.lower() if text in ("True", "False") else text, _lossless if may_be_text else float)
    except json.JSONDecodeError:
        return text
    except (ValueError, RecursionError):  # JSON, but with a repeated key, a NaN, or a number such as 3.10
        return text if may_be_text else _malformed()
    if not may_be_text:
        return value
    prints_differently = type(value) in (int, float) and repr(value) != text
    if isinstance(value, str) or prints_differently or (types and not has_type(value, types)):
        return text
    return value


def _lossless(number: str) -> float:
    """As a float, the version 3.10 would be 3.1, and the commit 1234e56 would be 1.234e+59."""
    return float(number) if repr(float(number)) == number else _malformed()
