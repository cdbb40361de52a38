"""Schemas as pydantic and zod write them, put into keywords and patterns that llguidance enforces.

A rewrite may allow fewer values than the schema does, never more.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...config import Json
from ..schema import constants, listed, properties, referenced, schema_types

SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
SCHEMA_HOLDERS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# Tools are often described with Python's names for types.
PYTHON_TYPES = {
    "int": "integer",
    "float": "number",
    "str": "string",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

PYDANTIC_DECIMAL_START = r"^(?!^[-+.]*$)"
ZOD_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + ZOD_DOMAIN
WITHOUT_LOOK_AHEAD = {
    PYDANTIC_DECIMAL_START + r"[+-]?0*\d*\.?\d*$": r"^[+-]?[0-9]+(\.[0-9]+)?$",
    ZOD_EMAIL: r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]" + ZOD_DOMAIN,
}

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


def subschemas(root: Json) -> Iterator[Json]:
    """`root` and the schemas in it. The caller may edit each before its children are looked up."""
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict):
            yield schema
            pending += listed(schema, *SCHEMA_HOLDERS)
            for key in SCHEMA_MAPS:
                if isinstance(schema.get(key), dict):
                    pending += schema[key].values()


def rewritten(given: Json) -> Json:
    root = copy.deepcopy(given)
    for schema in subschemas(root):
        _rewrite_type(schema)
        _drop_empty_rules(schema)
        _rewrite_look_ahead(schema)
        _rewrite_property_names(schema, root)
        _rewrite_one_of(schema, root)
    _forbid_endless_references(root)
    return root


def _forbid_endless_references(root: Json) -> None:
    """llguidance would notice an endless reference only when a reply got there, but sees a `false` as it compiles."""
    for schema in endless(list(subschemas(root)), root):
        if "$ref" in schema:
            del schema["$ref"]
            schema["allOf"] = [False]


def _rewrite_type(schema: Json) -> None:
    if isinstance(schema.get("type"), str):
        schema["type"] = PYTHON_TYPES.get(schema["type"], schema["type"])


def _drop_empty_rules(schema: Json) -> None:
    if str(schema.get("format")) not in FORMATS:
        schema.pop("format", None)
    if not schema.get("uniqueItems") or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    for bound in BOUNDS:
        if schema.get(bound) in (sys.float_info.max, -sys.float_info.max):
            del schema[bound]
    if schema.get("not") == {}:  # zod's "never", which it also writes for "undefined"
        del schema["not"]
        schema["allOf"] = [False]


def _rewrite_look_ahead(schema: Json) -> None:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = WITHOUT_LOOK_AHEAD.get(schema["pattern"], schema["pattern"])
    # pydantic takes a Decimal as a number or as a string, and the number will do.
    options = listed(schema, "anyOf")
    if any(isinstance(option, dict) and option.get("type") == "number" for option in options):
        schema["anyOf"] = [option for option in options if not _is_decimal_string(option)]


def _is_decimal_string(schema: Any) -> bool:
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith(PYDANTIC_DECIMAL_START)


def _rewrite_property_names(schema: Json, root: Json) -> None:
    """A dict or a record, whose keys are any string, those of an enum, or those that match a pattern."""
    given = schema.get("propertyNames")
    names = referenced(given, root)
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    has_rules_beside_reference = names is not given and len(schema["propertyNames"]) > 1
    if has_rules_beside_reference:
        return
    rules = names.keys() - {"type", "title", "description", "format"}
    values = schema.get("additionalProperties", True)
    if rules:
        if "properties" in schema or "patternProperties" in schema:
            return
        if rules in ({"enum"}, {"const"}):
            schema["properties"] = {name: values for name in constants(names) if isinstance(name, str)}
        elif rules == {"pattern"} and isinstance(names["pattern"], str):
            schema["patternProperties"] = {names["pattern"]: values}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _rewrite_one_of(schema: Json, root: Json) -> None:
    """`oneOf` is `anyOf` where no value can match two options. llguidance cannot see that through a `$ref`."""
    if "oneOf" not in schema or "anyOf" in schema:
        return
    options = [referenced(option, root) for option in listed(schema, "oneOf")]
    if not options or not all(isinstance(option, dict) for option in options):
        return
    tag = next((name for name in properties(options[0]) if _tells_apart(name, options, root)), None)
    if tag is not None:
        for option in options:  # pydantic leaves a tag that has a default optional, yet cannot parse without it
            option["required"] = list(dict.fromkeys([*map(str, listed(option, "required")), tag]))
    if tag is not None or _differ_in_type(options, root):
        schema["anyOf"] = schema.pop("oneOf")


def _tells_apart(name: str, options: list[Json], root: Json) -> bool:
    seen: set[Any] = set()
    for option in options:
        field = referenced(properties(option).get(name), root)
        values = constants(field) if isinstance(field, dict) and option.get("type") == "object" else []
        if not values or not all(isinstance(value, str | int) for value in values) or not seen.isdisjoint(values):
            return False
        seen.update(values)
    return True


def _differ_in_type(options: list[Json], root: Json) -> bool:
    seen: set[str] = set()
    for option in options:
        types = {"number" if name == "integer" else name for name in schema_types(option, root)}
        if "type" not in option or not seen.isdisjoint(types):
            return False
        seen |= types
    return True


def endless(schemas: list[Json], root: Json) -> list[Json]:
    """The schemas whose every value would have to contain, or be defined by, another one for ever."""
    known = set(map(id, schemas))
    unmet: dict[int, set[int]] = {}  # for each schema, the numbers of its needs that are not yet known to end
    needed_by: dict[int, list[tuple[Json, int]]] = defaultdict(list)
    for schema in schemas:
        unmet[id(schema)] = set()
        for number, options in enumerate(_needs(schema, root)):
            if options and all(id(option) in known for option in options):
                unmet[id(schema)].add(number)
                for option in options:
                    needed_by[id(option)].append((schema, number))

    # Work outwards from the schemas that need nothing, so that each is visited once.
    finite = [schema for schema in schemas if not unmet[id(schema)]]
    while finite:
        for schema, number in needed_by.pop(id(finite.pop()), []):
            unmet[id(schema)].discard(number)
            if not unmet[id(schema)]:
                finite.append(schema)
    return [schema for schema in schemas if unmet[id(schema)]]


def _needs(schema: Json, root: Json) -> list[list[Any]]:
    """A value of `schema` needs a value of one schema from each of these lists."""
    parts = listed(schema, "allOf")
    if "$ref" in schema:
        parts.append(referenced(schema, root))
    if schema.get("type") == "object":
        parts += [properties(schema).get(str(name)) for name in listed(schema, "required")]
    fewest_items = schema.get("minItems")
    if schema.get("type") == "array" and isinstance(fewest_items, int) and fewest_items > 0:
        parts += listed(schema, "prefixItems", "items")[:fewest_items]
    return [listed(schema, "anyOf"), listed(schema, "oneOf"), *([part] for part in parts)]
