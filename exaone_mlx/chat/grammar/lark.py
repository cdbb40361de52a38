"""Text, patterns, schemas and the arguments of a call, spelled in llguidance's Lark syntax."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ...config import Json
from ...engine.constraint import compile_matcher, first_problem
from ...errors import InputError, require
from ..calls import CLOSING_TAG, OPENING_TAG, typed
from ..schema import check_limits, constants, has_type, listed, properties, referenced, schema_types
from .dialects import FORMATS, rewritten, subschemas

if TYPE_CHECKING:
    from llguidance import LLTokenizer

ANY_TEXT = "/(?s:.*)/"
MAX_GRAMMAR_CHARACTERS = 2**21
MAX_PATTERN_CHARACTERS = 2**13
# Bounded, so that a reply cannot fill its length with blanks.
ANSWER_STYLE = {"whitespace_pattern": r"[ \n\t]{1,24}"}
CALL_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
STRING_RULES = ("pattern", "minLength", "maxLength", "format")

# For `XmlArguments`.
VALUE_END = f"\n{CLOSING_TAG}"
# A value that held one of the tags could be read in two ways.
BARE_TEXT = rf"{ANY_TEXT} & ~/(?s:.*)(<parameter=|<\/parameter>)(?s:.*)/"
XML_RULES = [
    f"BARE_VALUE: ({BARE_TEXT}) {json.dumps(VALUE_END)}",
    rf'any_parameter: "{OPENING_TAG}" /[^<>\n]+>\n/ BARE_VALUE "\n"',
]
# Keywords that say what a value may be. Any other is a note to the reader.
RULES = {
    *("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if", *STRING_RULES),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
PARAMETER_LIST_RULES = {"type", "properties", "required", "additionalProperties"}
# How JSON of each type begins. A bare string that began so could be read as that type.
JSON_STARTS = {
    "object": r"\{",
    "array": r"\[",
    "integer": "[-0-9]",
    "number": "[-0-9]",
    "boolean": "[tfTF]",
    "null": "n",
}
SCALARS = ("null", "boolean", "integer", "number")
MAX_OPTIONS = 256  # of one parameter


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # the one control that JSON leaves bare


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    require(len(pattern) <= MAX_PATTERN_CHARACTERS, f"a regex can have at most {MAX_PATTERN_CHARACTERS} characters")
    require(not any("\ud800" <= character <= "\udfff" for character in pattern), "the regex is not valid Unicode")
    return f"/{regex_to_lark(pattern)}/"


def json_value(schema: Json, style: Json, strict: bool) -> str:
    """Without `strict`, keywords that cannot be enforced are passed over."""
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


class XmlArguments:
    """The rule for one tool's parameters in a K-EXAONE 2.0 call, where strings are bare and other values are JSON.

    Terminals cannot be written inside a rule, so they are added to `rules`.
    """

    def __init__(self, root: Json, strict: bool, rules: list[str]) -> None:
        self.root, self.strict, self.rules = root, strict, rules

    def rule(self) -> str:
        declared = properties(self.root)
        required = listed(self.root, "required")
        unenforced = sorted(self.root.keys() & RULES - PARAMETER_LIST_RULES)
        self._require(not unenforced, f"{', '.join(unenforced)} beside the parameters")
        self._require(all(isinstance(name, str) and name in declared for name in required), "an undeclared parameter")
        others = self.root.get("additionalProperties")
        allows_others = bool(others) or others == {}  # the empty schema allows any value
        if not declared and (unenforced or allows_others):
            self._require(others is True or others == {}, "a schema in additionalProperties")
            return "any_parameter*"
        parts, length = [], 0
        for name, schema in declared.items():
            self._require(name and set(name).isdisjoint("<>\n"), f"the parameter name {name!r}")
            if schema is False and name not in required:
                continue
            opening = literal(f"{OPENING_TAG}{name}>\n")
            part = rf'({opening} ({self._value(schema)}) "\n")'
            parts.append(part if name in required else f"{part}?")
            length += len(part)
            check_length(length)
        return " ".join(parts)

    def _require(self, condition: object, what: str) -> None:
        require(condition or not self.strict, f"this model's calls are not JSON, so they cannot be held to {what}")

    def _value(self, schema: Any) -> str:
        if schema is True or (isinstance(schema, dict) and RULES.isdisjoint(schema)):
            return "BARE_VALUE"
        types = schema_types(schema, self.root)
        if "string" not in types:
            return self._json(schema)
        options = self._options(schema)
        self._require(options, "this combination of rules on a string")
        if not options:
            return "BARE_VALUE"
        # Any text that reads as a plain scalar is a valid one. Other types have rules that a bare string would evade.
        plain = {option["type"] for option in options if option.keys() == {"type"} and option["type"] in SCALARS}
        reserved = sorted(JSON_STARTS[name] for name in types - plain if name in JSON_STARTS)
        spelled = []
        for option in options:
            if "const" in option:
                spelled += self._constant(option["const"], types)
            elif option["type"] == "null":
                spelled += self._constant(None, types)
            elif option["type"] == "string":
                spelled.append(self._string(option, reserved))
            else:
                spelled.append(self._json(option))
        require(spelled, "none of a parameter's values can be written in this model's calls")
        return " | ".join(spelled)

    def _options(self, schema: Any) -> list[Json]:
        """A schema as a union of constants and of single types. Empty if the schema is no such union."""
        options: list[Json] = []
        pending = [schema]
        for _ in range(MAX_OPTIONS):
            if not pending:
                return options
            schema = pending.pop()
            if schema is False:
                continue
            if not isinstance(schema, dict):
                return []
            rules = {key: value for key, value in schema.items() if key in RULES}
            types = listed(rules, "type")
            if rules.keys() == {"$ref"}:
                pending.append(referenced(rules, self.root))
            elif rules.keys() == {"anyOf"} or (rules.keys() == {"allOf"} and len(listed(rules, "allOf")) == 1):
                pending += listed(rules, "anyOf", "allOf")
            elif rules.keys() - {"type"} in ({"enum"}, {"const"}):
                options += [{"const": value} for value in constants(rules) if not types or has_type(value, types)]
            elif types and rules.keys().isdisjoint({"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const"}):
                options += [rules | {"type": str(name)} for name in types]
            else:
                return []
        return []

    def _constant(self, value: Any, types: set[str]) -> list[str]:
        """The value's rule, or no rule if the parser would read its text as another value."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        readable = typed(text, types) == value and OPENING_TAG not in text and CLOSING_TAG not in text
        return [literal(text + VALUE_END)] if readable else []

    def _string(self, schema: Json, reserved: list[str]) -> str:
        conditions = []
        if isinstance(pattern := schema.get("pattern"), str):
            # A schema's pattern may match anywhere in the string.
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            conditions.append(regex(before + pattern + after))
        # llguidance gives up on counting characters together with BARE_TEXT, so a counted string has no "<" at all.
        # That is too high a price for a tool that is not strict.
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
        is_counted = self.strict and (shortest not in (0, 1) or longest != "")
        if is_counted:
            conditions.append(regex(f"[^<]{{{shortest},{longest}}}"))
        elif shortest:
            conditions.append(regex("(?s:.+)"))
        if schema.get("format") in FORMATS:
            conditions.append(regex(FORMATS[schema["format"]]))
        if reserved:
            conditions.append("~" + regex(rf"\s*({'|'.join(reserved)})(?s:.*)"))
        if not conditions:
            return "BARE_VALUE"
        if not is_counted:
            conditions.append(BARE_TEXT)
        name = f"STRING_{len(self.rules)}"
        self.rules.append(f"{name}: ({' & '.join(conditions)}) {literal(VALUE_END)}")
        return name

    def _json(self, schema: Any) -> str:
        if '"$ref"' in json.dumps(schema):
            # References point into the tool's whole schema, so that is compiled along with the parameter's.
            tool = {key: value for key, value in self.root.items() if key != "$id"}
            both = json.dumps({"allOf": [schema], "$defs": {"tool": tool}})
            schema = json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        elif not isinstance(schema, dict):
            schema = {"allOf": [schema]}
        return f"{json_value(schema, CALL_STYLE, self.strict)} {literal(VALUE_END)}"
