"""A Python function, described as a tool."""

import inspect
import re
from collections.abc import Callable
from typing import Any, cast

from ..config import Json
from ..errors import InputError

DOCSTRING_SECTION = re.compile(r"^(?:Args|Returns|Raises):", re.MULTILINE)
DOCUMENTED_ARGUMENT = re.compile(r"^\s+(\w+)(?: \(.*?\))?: *(.+)", re.MULTILINE)  # name (type): description


def describe_function(function: Callable[..., Any]) -> Json:
    """A schema from the signature, and descriptions from the docstring and its `Args:` section."""
    from pydantic import PydanticUserError, TypeAdapter

    name = getattr(function, "__name__", repr(function))
    try:
        signature = TypeAdapter(cast(Any, function)).json_schema()
    except (PydanticUserError, NameError) as error:
        raise InputError(f"the parameters of {name} have no JSON schema: {str(error).splitlines()[0]}") from None
    summary, *sections = DOCSTRING_SECTION.split(inspect.getdoc(function) or "")
    descriptions = dict(DOCUMENTED_ARGUMENT.findall("".join(sections)))

    properties = {}
    for argument, field in signature.get("properties", {}).items():
        properties[argument] = {key: value for key, value in field.items() if key != "title"}
        if argument in descriptions:
            properties[argument]["description"] = descriptions[argument]
    schema = {"type": "object", "properties": properties}
    schema |= {key: signature[key] for key in ("required", "$defs") if key in signature}
    return {"name": name, "description": summary.strip() or None, "parameters": schema}
