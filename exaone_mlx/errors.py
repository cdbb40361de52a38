"""Errors that the user can act on. The command line prints them without a traceback."""

import math
from typing import Any


class ExaoneError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(ExaoneError, ValueError):
    """A prompt, message or option is invalid."""


class ContextError(InputError):
    """A prompt does not fit in the context.

    `prompt_tokens` is only a lower bound for a prompt so long that it was not tokenized to its end.
    """

    def __init__(self, message: str, prompt_tokens: int = 0, context_length: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length


class CheckpointError(ExaoneError):
    """A checkpoint is damaged, incomplete, or uses something that is not implemented."""


class CapacityError(ExaoneError):
    """The machine lacks the memory or disk space for the job."""


class ClosedError(ExaoneError):
    """The model has been closed, and takes no more requests."""


def require(condition: object, message: str, error: type[ExaoneError] = InputError) -> None:
    if not condition:
        raise error(message)


def check_number(name: str, value: Any, low: float, high: float = math.inf, whole: bool = False) -> None:
    kind, types = ("an integer", (int,)) if whole else ("a number", (int, float))
    bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    valid = isinstance(value, types) and not isinstance(value, bool) and low <= value <= high
    require(valid, f"{name} must be {kind} {bounds}, not {value!r}")
