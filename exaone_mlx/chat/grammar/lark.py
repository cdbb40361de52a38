"""Schemas, patterns and text, spelled in llguidance's Lark syntax."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING

from ...config import Json
from ...engine.constraint import compile_matcher, first_problem
from ...errors import InputError, require
from ..schema import check_limits
from .dialects import rewritten, subschemas

if TYPE_CHECKING:
    from llguidance import LLTokenizer

ANY_TEXT = "/(?s:.*)/"
MAX_GRAMMAR_CHARACTERS = 2**21
MAX_PATTERN_CHARACTERS = 2**13
# Bounded, so that a reply cannot fill its length with blanks.
ANSWER_STYLE = {"whitespace_pattern": r"[ \n\t]{1,24}"}
CALL_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
STRING_RULES = ("pattern", "minLength", "maxLength", "format")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # the one control that JSON leaves bare


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    require(len(pattern) <= MAX_PATTERN_CHARACTERS, f"a regex can have at most {MAX_PATTERN_CHARACTERS} characters")
    require(not any("\ud800" <= character <= "\udfff" for character in pattern), "the regex is not valid Unicode")
    return f"/{regex_to_lark(pattern)}/"


def json_value(schema: Json, style: Json, strict: bool) -> str:
    """Unless it is strict, keywords that cannot be enforced are passed over."""
    leniency = {} if strict else {"lenient": True, "coerce_one_of": True}
    return f"%json {json.dumps(schema | {'x-guidance': style | leniency})}"


def check_length(characters: int) -> None:
    message = f"what is to be enforced comes to more than {MAX_GRAMMAR_CHARACTERS} characters"
    require(characters <= MAX_GRAMMAR_CHARACTERS, message)


def enforceable(given: Json, what: str, strict: bool, vocabulary: "LLTokenizer") -> Json:
    """A copy of a schema, ready for `json_value`. A pattern that cannot be enforced is refused, or else dropped."""
    check_limits(given, what)
    root = rewritten(given)
    check_limits(root, what)  # a rewrite can repeat a part
    for schema in subschemas(root):
        if not isinstance(pattern := schema.get("pattern"), str):
            continue
        problem: str | None
        if len(pattern) > MAX_PATTERN_CHARACTERS:
            problem = f"it has more than {MAX_PATTERN_CHARACTERS} characters"
        else:
            string = {"type": "string"} | {key: schema[key] for key in STRING_RULES if key in schema}
            problem = _string_problem(json_value(string, CALL_STYLE, strict=True), vocabulary)
        if problem and strict:
            raise InputError(f"{what} cannot be enforced: the pattern {pattern[:80]!r}: {problem}")
        if problem:
            del schema["pattern"]
    return root


@lru_cache(maxsize=256)
def _string_problem(rule: str, vocabulary: "LLTokenizer") -> str | None:
    """Patterns are expanded only as they are used, so one is tried here before a reply depends on it."""
    matcher = compile_matcher(vocabulary, f"start: {rule}")
    return first_problem(matcher, []) or first_problem(matcher, vocabulary.tokenize_str('"'))
