"""The chat in the terminal."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
