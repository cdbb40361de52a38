"""A coding agent's task, written out in advance from a git repository's latest commits.

Each user turn asks for one commit. The agent reads around each change, makes it, runs a command, and sums up.
Reasoning, answers and the system prompt are stand-in prose, from the Python language reference that comes with Python.
"""

import difflib
import json
import subprocess
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from ..config import Json
from ..errors import require

SOURCE_FILES = ("*.py", "*.js", "*.ts", "*.go", "*.rs", "*.c")
MAX_FILE_LINES = 2000
QUOTED_LINES = 3  # around a change, as agents give them to make `old_string` unique
READ_LINES = 60  # on each side of a change
EDITS_PER_TURN = 2
# In characters.
SYSTEM_PROMPT, REASONING, ANSWER, MAX_COMMAND_OUTPUT = 40_000, 400, 500, 1000


def _tool(name: str, description: str, **types: str) -> Json:
    properties = {parameter: {"type": type} for parameter, type in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    _tool("read", "Read lines of a file.", path="string", offset="integer", limit="integer"),
    _tool("edit", "Replace a passage of a file.", path="string", old_string="string", new_string="string"),
    _tool("bash", "Run a command.", command="string"),
]


class Edit(NamedTuple):
    line: int  # where the old text starts, from 0
    old: str
    new: str


class Change(NamedTuple):
    """What one commit did to one file."""

    commit: str
    path: str
    lines: list[str]  # before the commit
    edits: list[Edit]


def git(repository: Path, *arguments: str) -> str:
    done = subprocess.run(["git", "-C", repository, *arguments], capture_output=True, text=True, errors="replace")
    require(done.returncode == 0, f"git cannot read --repository {repository.absolute()}: {done.stderr.strip()}")
    return done.stdout


def changes_in(repository: Path) -> Iterator[Change]:
    """The first modified source file of each commit, newest first."""
    modified = ["--no-merges", "--diff-filter=M", "--name-only", "--format=%x00%H", "--", *SOURCE_FILES]
    for entry in git(repository, "-c", "core.quotePath=false", "log", *modified).split("\0")[1:]:
        commit, path, *_ = filter(None, entry.splitlines())
        before = git(repository, "show", f"{commit}^:{path}").splitlines(keepends=True)
        after = git(repository, "show", f"{commit}:{path}").splitlines(keepends=True)
        if len(before) > MAX_FILE_LINES:
            continue
        edits = []
        for hunk in difflib.SequenceMatcher(None, before, after).get_grouped_opcodes(QUOTED_LINES):
            _, old_start, _, new_start, _ = hunk[0]
            _, _, old_end, _, new_end = hunk[-1]
            edits.append(Edit(old_start, "".join(before[old_start:old_end]), "".join(after[new_start:new_end])))
        if edits:
            yield Change(commit, path, before, edits)


def numbered(lines: list[str], first: int = 1) -> str:
    return "".join(f"{number:6}\t{line}" for number, line in enumerate(lines, first))


class Prose:
    """Hands out text that does not repeat itself, so that none of it can be drafted by copying."""

    def __init__(self) -> None:
        paragraphs = (" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
        sentences = (sentence for text in paragraphs if text[:1].isupper() for sentence in text.split(". "))
        self._sentences = cycle(dict.fromkeys(sentence.rstrip(".") for sentence in sentences))

    def take(self, characters: int) -> str:
        text = ""
        while len(text) < characters:
            text += f"{next(self._sentences)}. "
        return text[:characters].strip()


def conversation(repository: Path, turns: int) -> list[Json]:
    """The whole task, as the messages of OpenAI's chat API."""
    changes = list(islice(changes_in(repository), turns))
    wanted = f"an existing source file ({', '.join(SOURCE_FILES)}) of up to {MAX_FILE_LINES} lines"
    require(changes, f"no commit in --repository {repository.absolute()} changes {wanted}")
    prose = Prose()
    messages: list[Json] = [{"role": "system", "content": prose.take(SYSTEM_PROMPT)}]

    def reply(**fields: object) -> None:
        messages.append({"role": "assistant", "reasoning_content": prose.take(REASONING), **fields})

    def call(name: str, result: str, **arguments: object) -> None:
        id = f"call_{len(messages)}"
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        reply(content="", tool_calls=[{"id": id, "type": "function", "function": function}])
        messages.append({"role": "tool", "tool_call_id": id, "content": result})

    def run(*arguments: str) -> None:
        call("bash", git(repository, *arguments)[:MAX_COMMAND_OUTPUT], command=" ".join(["git", *arguments]))

    for commit, path, lines, edits in reversed(changes):
        messages.append({"role": "user", "content": git(repository, "log", "-1", "--format=%s", commit).strip()})
        run("log", "--oneline", "-10", f"{commit[:8]}^", "--", path)
        read_up_to = 0
        for edit in edits[:EDITS_PER_TURN]:
            end = edit.line + edit.old.count("\n")
            if end > read_up_to:
                start, read_up_to = max(0, edit.line - READ_LINES), end + READ_LINES
                text = numbered(lines[start:read_up_to], start + 1)
                call("read", text, path=path, offset=start + 1, limit=read_up_to - start)
            call("edit", f"Edited {path}.", path=path, old_string=edit.old, new_string=edit.new)
        run("diff", f"{commit[:8]}^", commit[:8], "--", path)
        reply(content=prose.take(ANSWER))
    return messages
