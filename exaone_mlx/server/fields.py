"""Reading the fields of a request that mean the same on every protocol."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ..config import Json
from ..errors import InputError, require

F = TypeVar("F", bound="Fields")
THINKING_BUDGETS = {"none": 0, "minimal": 256, "low": 2048, "medium": 8192, "high": None, "xhigh": None, "max": None}


class Fields(BaseModel):
    """Clients send much that does not concern this server, so unknown fields pass."""

    model_config = ConfigDict(extra="ignore", strict=True)


def validated(model: type[F], data: Any, where: str = "") -> F:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(filter(None, [where, *map(str, first["loc"])]))
        raise InputError(f"{place}: {first['msg']}") from None


def effort_options(effort: str | None) -> Json:
    require(effort in (None, *THINKING_BUDGETS), f"the reasoning effort must be one of {', '.join(THINKING_BUDGETS)}")
    return {"thinking": effort != "none", "thinking_budget": THINKING_BUDGETS[effort]} if effort else {}


def format_schema(format: Json | None) -> Json | None:
    """From `response_format` or `text.format`, which nest the schema differently."""
    kind = format.get("type") if format else "text"
    require(kind in ("text", "json_object", "json_schema"), f"the output format {kind!r} is not supported")
    if format is None or kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    inner = format.get("json_schema", format)
    require(isinstance(inner, dict) and isinstance(inner.get("schema"), dict), "a json_schema format needs a schema")
    return dict(inner["schema"])
