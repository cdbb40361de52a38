"""A chat, and its form on disk. A later version must go on reading what this one writes."""

import hashlib
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...chat.messages import normalize_messages
from ...config import Json
from ...errors import InputError, require
from ...support.process import printable
from ...support.textfile import read_text
from ..display import printable_json

FORMAT, VERSION = "exaone-mlx chat", 1
PRIVATE = 0o600
MARKDOWN_SUFFIXES = (".md", ".markdown")


@dataclass
class Transcript:
    system: str = ""
    turns: list[Json] = field(default_factory=list)  # the messages after the system prompt
    thinking: bool | None = None  # None leaves it to the chat template

    def with_system(self, turns: list[Json]) -> list[Json]:
        return [{"role": "system", "content": self.system}, *turns] if self.system else turns

    def last_question(self) -> int | None:
        """The index of the user's last message."""
        return max((index for index, turn in enumerate(self.turns) if turn["role"] == "user"), default=None)


def unanswered_calls(turns: list[Json]) -> list[Json]:
    """The tool calls at the end of a conversation that have no result yet."""
    for results, turn in enumerate(reversed(turns)):
        if turn["role"] != "tool":
            return turn.get("tool_calls", [])[results:]
    return []


class OwnFile(NamedTuple):
    """The file that a chat was loaded from or last saved to: the only one that saving may replace."""

    path: Path
    digest: bytes  # of its text at that time

    @classmethod
    def of(cls, path: Path, text: str) -> "OwnFile":
        return cls(path, hashlib.sha256(text.encode()).digest())

    @property
    def is_unchanged(self) -> bool:
        return self.path.exists() and OwnFile.of(self.path, read_text(self.path)) == self


def load(path: Path) -> tuple[Transcript, OwnFile | None]:
    """Also reads another program's list of messages, bare or under "messages", but does not make that file its own."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        require(not _is_markdown(path), f"{path} is Markdown, which is only for reading; load a chat saved as JSON")
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if isinstance(content, list):
        content = {"messages": content}
    try:
        transcript = _transcript(content)
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    is_ours = content.get("format") == FORMAT
    return transcript, OwnFile.of(_real(path), text) if is_ours else None


def _transcript(content: Any) -> Transcript:
    require(isinstance(content, dict) and "messages" in content, "it is not a saved chat")
    if content.get("format") == FORMAT:
        version = content.get("version")
        require(version == VERSION, f"its format is version {version!r}, and this exaone-mlx reads only {VERSION}")
    thinking = content.get("thinking")
    require(isinstance(thinking, bool | None), "thinking must be true, false or null")
    turns = normalize_messages(content["messages"])
    system = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
    return Transcript(system, turns, thinking)


def is_export(path: Path, own: OwnFile | None) -> bool:
    """Whether `path` asks for Markdown. A chat's own file stays JSON whatever its name, so that it still loads."""
    return _is_markdown(path) and not (own and own.path == _real(path))


def _is_markdown(path: Path) -> bool:
    return path.suffix.lower() in MARKDOWN_SUFFIXES


def save(transcript: Transcript, model: str, path: Path, own: OwnFile | None) -> OwnFile:
    content = {"format": FORMAT, "version": VERSION, "model": model, "thinking": transcript.thinking}
    return _store(printable_json(content | {"messages": _messages(transcript)}, indent=1) + "\n", path, own)


def export(transcript: Transcript, model: str, path: Path, own: OwnFile | None) -> OwnFile:
    """As Markdown, for people to read."""
    sections = [f"# A chat with {model}", *map(_section, _messages(transcript))]
    return _store(printable("\n\n".join(sections)) + "\n", path, own)


def _messages(transcript: Transcript) -> list[Json]:
    messages = transcript.with_system(transcript.turns)
    require(messages, "there is nothing to save yet")
    return messages


def _section(message: Json) -> str:
    reasoning = message.get("reasoning_content", "").strip()
    quoted = "\n".join(f"> {line}" for line in reasoning.splitlines())
    calls = [f"```json\n{printable_json(call['function'])}\n```" for call in message.get("tool_calls", [])]
    return "\n\n".join(filter(None, [f"## {message['role'].capitalize()}", quoted, message["content"], *calls]))


def _store(text: str, path: Path, own: OwnFile | None) -> OwnFile:
    data = text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape

    target = _real(path)
    may_replace = own is not None and own.path == target and target.exists()
    if own and may_replace:
        require(own.is_unchanged, f"{path} has been changed by something else; save under another name")
    try:
        _write_whole(target, data, may_replace)
    except FileExistsError:
        raise InputError(f"{path} exists, and is not this chat's file; save under another name") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return OwnFile.of(target, data.decode())


def _real(path: Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _write_whole(path: Path, data: bytes, may_replace: bool) -> None:
    """A full disk or a kill leaves the earlier save as it was."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".chat-")  # only the user can read it
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if not may_replace:
            path.touch(PRIVATE, exist_ok=False)  # claims the name, in one step with checking it
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
