"""Finds the parts of a recursive schema that no finite value can satisfy."""

from collections import defaultdict
from typing import Any

from ..config import Json
from .schema import listed, properties, referenced


def endless(schemas: list[Json], root: Json) -> list[Json]:
    """Those of `schemas` whose every value would have to contain, or be defined by, another one for ever."""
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
