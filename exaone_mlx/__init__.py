"""K-EXAONE on MLX, with MTP self-speculation."""

from .chat.events import Done, Event, Progress, Reasoning, Result, Stats, Text, ToolCall
from .errors import CapacityError, CheckpointError, ContextError, ExaoneError, InputError
from .llm import LLM, load
from .quantize.conversion import convert
from .quantize.mtp import add_mtp

__all__ = [
    "LLM",
    "CapacityError",
    "CheckpointError",
    "ContextError",
    "Done",
    "Event",
    "ExaoneError",
    "InputError",
    "Progress",
    "Reasoning",
    "Result",
    "Stats",
    "Text",
    "ToolCall",
    "add_mtp",
    "convert",
    "load",
]
