"""Checks the fields of a request against a pydantic model, with errors that name the field."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import InputError

F = TypeVar("F", bound="Fields")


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


def each_validated(model: type[F], items: list[Any], where: str) -> list[F]:
    """One at a time: pydantic stops every other thread while it checks a list, and lists all of its errors."""
    return [validated(model, item, f"{where}[{i}]") for i, item in enumerate(items)]
