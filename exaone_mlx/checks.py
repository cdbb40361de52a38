"""Checks of numbers that users give."""

import math
from typing import Any

from .errors import require


def check_number(name: str, value: Any, low: float, high: float = math.inf, whole: bool = False) -> None:
    kind, types = ("an integer", (int,)) if whole else ("a number", (int, float))
    bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    valid = isinstance(value, types) and not isinstance(value, bool) and low <= value <= high
    require(valid, f"{name} must be {kind} {bounds}, not {value!r}")
