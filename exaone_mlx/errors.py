"""Errors that the user can act on. The command line prints them without a traceback."""


class ExaoneError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(ExaoneError, ValueError):
    """A prompt, message or option is invalid."""


class ContextError(InputError):
    """A prompt does not fit in the model's context."""


class CheckpointError(ExaoneError):
    """A checkpoint is damaged, incomplete, or uses something that is not implemented."""


class CapacityError(ExaoneError):
    """The machine lacks the memory or disk space for the job."""


def require(condition: object, message: str, error: type[ExaoneError] = InputError) -> None:
    if not condition:
        raise error(message)
