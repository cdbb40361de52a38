"""K-EXAONE on MLX, with MTP self-speculation."""

from typing import TYPE_CHECKING, Any

from .chat.events import Done, Event, Progress, Reasoning, Result, Stats, Text, ToolCall
from .chat.options import ChatOptions, RequestOptions
from .errors import CapacityError, CheckpointError, ContextError, ExaoneError, InputError
from .event_stream import Stream
from .llm import LLM, load
from .perplexity import Score

if TYPE_CHECKING:
    from .quantize.conversion import add_mtp, convert
else:

    def __getattr__(name: str) -> Any:
        """The converter is imported at its first use, since most programs only run a model."""
        if name not in ("add_mtp", "convert"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .quantize import conversion

        return getattr(conversion, name)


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
]
