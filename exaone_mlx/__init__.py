"""K-EXAONE on MLX, with MTP self-speculation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .chat.events import Done, Event, Progress, Reasoning, Result, Stats, Text, ToolCall
from .errors import CapacityError, CheckpointError, ContextError, ExaoneError, InputError

# These are imported at their first use. Most programs only run a model, and the command line must be able to deal with
# Ctrl-C before MLX and numpy start to load.
_LAZY = {
    "ChatOptions": ".chat.options",
    "LLM": ".llm",
    "RequestOptions": ".chat.options",
    "Score": ".runtime.perplexity",
    "Stream": ".runtime.events",
    "add_mtp": ".converter.mtp",
    "convert": ".converter.conversion",
    "load": ".llm",
    "train_drafter": ".training.run",
    "upload": ".converter.publish",
}

if TYPE_CHECKING:
    from .chat.options import ChatOptions, RequestOptions
    from .converter.conversion import convert
    from .converter.mtp import add_mtp
    from .converter.publish import upload
    from .llm import LLM, load
    from .runtime.events import Stream
    from .runtime.perplexity import Score
    from .training.run import train_drafter
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)


__all__ = [
    "LLM",
    "CapacityError",
    "ChatOptions",
    "CheckpointError",
    "ContextError",
    "Done",
    "Event",
    "ExaoneError",
    "InputError",
    "Progress",
    "Reasoning",
    "RequestOptions",
    "Result",
    "Score",
    "Stats",
    "Stream",
    "Text",
    "ToolCall",
    "add_mtp",
    "convert",
    "load",
    "train_drafter",
    "upload",
]
