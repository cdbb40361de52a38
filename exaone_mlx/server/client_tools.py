"""Tools that a request declares only by their type, and that its client runs.

OpenAI's and Anthropic's models learnt these tools in training. K-EXAONE knows only functions, so it is shown each
class below as one: the docstring describes the function, and the fields are its parameters.
"""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ..chat.messages import describe_function
from ..config import Json
from ..errors import require

# Tools that show the model a screen or a video.
VISUAL_TOOLS = ("computer", "browser", "video_read")


class Arguments(BaseModel):
    """No argument is dropped or converted, since the client would then run a command that the model did not write."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def as_function(cls, name: str) -> Json:
        return describe_function(cls) | {"name": name}

    @classmethod
    def accepts(cls, arguments: Json) -> bool:
        try:
            cls.model_validate(arguments)
        except ValidationError:
            return False
        return True


class ToolSearch(Arguments):
    """Search for more tools. The tools that are found can then be called."""

    query: str


class Shell(Arguments):
    """Run shell commands in order. Each string is a whole command line."""

    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class LocalShell(Arguments):
    """Run a program. `command` is the program and its arguments, such as ["bash", "-c", "ls | wc -l"]."""

    command: list[str]
    env: dict[str, str] = {}
    working_directory: str | None = None
    timeout_ms: int | None = None
    user: str | None = None


class ApplyPatch(Arguments):
    """Create, update or delete one file.

    To create a file, `diff` is its lines, each starting with "+". To update a file, `diff` is one or more hunks. A
    hunk starts with the line "@@", and its other lines start with " " (unchanged), "-" (removed) or "+" (added). To
    delete a file, give no `diff`.
    """

    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    @model_validator(mode="after")
    def _diff_suits_type(self) -> Self:
        if (self.diff is None) != (self.type == "delete_file"):
            raise ValueError("only delete_file has no diff")
        return self


class Bash(Arguments):
    """Run `command` in a bash shell that keeps its state between calls, or `restart` the shell."""

    command: str | None = None
    restart: bool | None = None


class TextEditor(Arguments):
    """View, create and edit files.

    `view` lists a folder, or shows a file or its lines `view_range` [first, last], counted from 1. `create` writes
    `file_text`. `str_replace` replaces `old_str`, which must occur exactly once, with `new_str`. `insert` adds
    `insert_text` after the line `insert_line`.
    """

    command: Literal["view", "create", "str_replace", "insert"]
    path: str
    view_range: list[int] | None = None
    file_text: str | None = None
    old_str: str | None = None
    new_str: str | None = None
    insert_line: int | None = None
    insert_text: str | None = None


class Memory(TextEditor):
    __doc__ = f"""{TextEditor.__doc__}
    The files are notes under /memories, which last between conversations: view that folder before you start a task.
    `delete` removes `path`, and `rename` moves `old_path` to `new_path`.
    """

    command: Literal["view", "create", "str_replace", "insert", "delete", "rename"]  # type: ignore[assignment]
    path: str | None = None  # type: ignore[assignment]
    old_path: str | None = None
    new_path: str | None = None


class Wait(Arguments):
    """Wait until a tool call that is still running has a result."""

    timeout_seconds: int | None = None


# By type. Anthropic's types end with a date, which is left out here.
OPENAI_TOOLS: dict[str, type[Arguments]] = {
    "tool_search": ToolSearch,
    "shell": Shell,
    "local_shell": LocalShell,
    "apply_patch": ApplyPatch,
}
ANTHROPIC_TOOLS: dict[str, type[Arguments]] = {"bash": Bash, "text_editor": TextEditor, "memory": Memory, "wait": Wait}


def check_left_out(types: list[str], any_offered: bool) -> None:
    """`types` names the tools that the model is not offered, such as web search, which a host would run.

    Codex declares web search beside its own tools by default, and works without it. But a request that has no other
    tool relies on the hosted one, and the model would make up its results.
    """
    for kind in types:
        require(not kind.startswith(VISUAL_TOOLS), f"the tool {kind} is not supported: this model reads only text")
        require(any_offered, f"the tool {kind} is not supported: this server runs no tools itself")


def custom_input(arguments: Json) -> str:
    """The text for a custom tool, whatever the model called its one argument."""
    if not arguments:
        return ""
    value: Any = arguments  # of several arguments none is dropped: the tool gets them all and can say what is wrong
    if len(arguments) == 1:
        (value,) = arguments.values()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
