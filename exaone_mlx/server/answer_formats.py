"""What an answer must follow, in the spelling of any protocol or server."""

from typing import Any, NamedTuple

from ..config import Json
from ..errors import require
from .access import parse_json
from .validation import Fields, validated


class Formats(Fields):
    response_format: Json | None = None
    output_format: Json | None = None
    structured_outputs: Json = {}


class AnswerFormat(NamedTuple):
    field: str  # as the request spells it
    option: str
    value: Any


def format_option(body: Json) -> Json:
    formats = answer_formats(body)
    if not formats:
        return {}
    first, *others = formats
    for other in others:
        agreed = (other.option, other.value) == (first.option, first.value)
        require(agreed, f"{first.field} and {other.field} ask for different formats; give only one")
    return {first.option: first.value}


def answer_formats(body: Json) -> list[AnswerFormat]:
    """What a request asks its answer to follow, in any spelling."""
    given = validated(Formats, body)
    structured = given.structured_outputs
    for name, value in structured.items():
        known = name in ("json", "json_object", "regex", "choice")
        require(known or not value, f"structured_outputs.{name} is not supported")
    schemas = {
        "response_format": _format_schema(given.response_format),
        "output_format": _format_schema(given.output_format),
        "text.format": _format_schema(_inner_format(body, "text")),
        "output_config.format": _format_schema(_inner_format(body, "output_config")),
        "guided_json": body.get("guided_json"),
        "json_schema": body.get("json_schema"),
        "structured_outputs.json": structured.get("json"),
        "structured_outputs.json_object": {"type": "object"} if structured.get("json_object") else None,
    }
    formats = [
        AnswerFormat(field, "json_schema", _schema(schema, field))
        for field, schema in schemas.items()
        if schema is not None
    ]
    for option in ("regex", "choice"):
        spellings = {
            option: body.get(option),
            f"guided_{option}": body.get(f"guided_{option}"),
            f"structured_outputs.{option}": structured.get(option),
        }
        formats += [AnswerFormat(field, option, value) for field, value in spellings.items() if value is not None]
    return formats


def _inner_format(body: Json, field: str) -> Json | None:
    outer = body.get(field)
    format = outer.get("format") if isinstance(outer, dict) else None
    require(isinstance(format, dict | None), f"{field}.format must be an object")
    return format


def _schema(given: Any, field: str) -> Json:
    """vLLM also takes a schema as a string of JSON."""
    schema = parse_json(given.encode(errors="replace"), field) if isinstance(given, str) else given
    require(isinstance(schema, dict), f"{field} must be a JSON schema")
    return dict(schema)


def _format_schema(format: Json | None) -> Json | None:
    """From `response_format` or `text.format`, which nest the schema differently."""
    if not format:
        return None
    kind = format.get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return format.get("schema") or {"type": "object"}  # llama.cpp takes a schema here
    require(kind == "json_schema", f"the output format {kind!r} is not supported")
    inner = format.get("json_schema", format)
    require(isinstance(inner, dict) and isinstance(inner.get("schema"), dict), "a json_schema format needs a schema")
    return dict(inner["schema"])
