"""Answers a file of requests, and resumes."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
