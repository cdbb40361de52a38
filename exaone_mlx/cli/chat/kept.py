"""The recent chats, which are saved without being asked so that one can be continued."""

import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...support.folders import state_folder
from ..display import note
from . import saved
from .saved import OwnFile, Transcript

MAX_CHATS = 50
MAX_BYTES = 64 * 2**20  # of all the chats; the newest stays whatever its size
TITLE_CHARACTERS = 60


class Recent(NamedTuple):
    path: Path
    changed: float
    size: int


class KeptChats:
    def __init__(self) -> None:
        self._folder = state_folder() / "chats"
        self._file: OwnFile | None = None  # the present chat's
        self._has_warned = False

    def keep(self, transcript: Transcript, model: str) -> None:
        """A chat goes on even if it cannot be kept."""
        try:
            if transcript.turns:
                self._save(transcript, model)
                self._drop_oldest()
            elif self._file and self._file.is_unchanged:  # every message has been undone
                self._file.path.unlink()
        except (OSError, InputError) as error:
            if not self._has_warned:
                note(f"This chat cannot be kept for --resume: {error}")
            self._has_warned = True

    def start_another(self) -> None:
        self._file = None

    def resume(self, number: int) -> Transcript:
        """1 is the newest chat other than the present one."""
        others = self._others()
        if not 1 <= number <= len(others):
            raise InputError(f"there is no chat {number}; /resume lists them" if others else "no earlier chat is kept")
        transcript, self._file = saved.load(others[number - 1].path)
        return transcript

    def listing(self) -> list[str]:
        """A line for each chat that `resume` takes, with the newest last, next to the prompt."""
        lines = []
        for number, chat in enumerate(self._others(), 1):
            lines.append(f"{number:2}  {time.strftime('%Y-%m-%d %H:%M', time.localtime(chat.changed))}  {_title(chat)}")
        return lines[::-1]

    def _save(self, transcript: Transcript, model: str) -> None:
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        if self._file and self._file.is_unchanged:
            path = self._file.path
        else:  # a new chat, or one that a second terminal has also continued
            path = self._folder / f"chat-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.json"
        self._file = saved.save(transcript, model, path, self._file)

    def _drop_oldest(self) -> None:
        total = 0
        for count, chat in enumerate(self._newest_first(), 1):
            total += chat.size
            if count > 1 and (count > MAX_CHATS or total > MAX_BYTES):
                chat.path.unlink(missing_ok=True)

    def _others(self) -> list[Recent]:
        return [chat for chat in self._newest_first() if not (self._file and self._file.path.name == chat.path.name)]

    def _newest_first(self) -> list[Recent]:
        """Only the names that `_save` gives, so that a file that the user saved in this folder is never dropped."""
        chats = []
        for path in self._folder.glob("chat-????????-??????-????????.json"):
            with suppress(FileNotFoundError):  # another chat has just dropped it
                status = path.stat()
                chats.append(Recent(path, status.st_mtime, status.st_size))
        return sorted(chats, key=lambda chat: -chat.changed)


def _title(chat: Recent) -> str:
    try:
        transcript, _ = saved.load(chat.path)
    except InputError:
        return "(damaged)"
    first = transcript.turns[0]["content"] if transcript.turns else ""
    return " ".join(first[: 2 * TITLE_CHARACTERS].split())[:TITLE_CHARACTERS]
