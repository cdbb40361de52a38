"""Where the user's messages come from: a line editor with history, or the lines of a pipe."""

import os
import select
import sys
import termios
import threading
import tty
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ...chat.tokenizer import valid_unicode
from ...errors import require
from ...support.folders import state_folder
from ...support.textfile import read_lines
from ..display import note
from .saved import PRIVATE

FILE_COMMANDS = ("/attach", "/save", "/load")
MAX_HISTORY_ENTRY = 16_384  # characters; the whole history is read at each start, so pasted documents stay out
ANSWER_NOW_KEY = Keys.ControlN
KEY_POLL_SECONDS = 0.05


class PrivateHistory(FileHistory):
    def __init__(self) -> None:
        self.path = state_folder() / "history"
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.touch(PRIVATE)
        self.path.chmod(PRIVATE)
        super().__init__(self.path)

    def store_string(self, string: str) -> None:
        if len(string) <= MAX_HISTORY_ENTRY:
            with suppress(OSError):  # a full disk must not cost the message
                self.path.touch(PRIVATE)  # in case the user has deleted it
                super().store_string(valid_unicode(string))


class CommandCompleter(Completer):
    def __init__(self, commands: list[str]) -> None:
        self.commands = commands

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        word, space, argument = document.text_before_cursor.partition(" ")
        if space and word in FILE_COMMANDS:
            yield from _file_completions(argument)
        elif word and not space:
            yield from (Completion(command, -len(word)) for command in self.commands if command.startswith(word))


def _composed(name: str) -> str:
    """A keyboard types Hangul as whole syllables (NFC), but the Finder stores names as separate letters (NFD)."""
    return unicodedata.normalize("NFC", name)


def _names_in(folder: Path) -> dict[str, str]:
    """Each name as it is stored, by the name as it is typed."""
    try:
        return {_composed(name): name for name in sorted(os.listdir(folder))}
    except (OSError, ValueError):
        return {}


def as_stored(typed: str) -> Path:
    """The path that looks like `typed`. Not every file system takes the two forms of a name for the same."""
    path = Path()
    for part in Path(os.path.expanduser(typed)).parts:
        path /= part if os.path.lexists(path / part) else _names_in(path).get(_composed(part), part)
    return path


def _file_completions(typed: str) -> Iterator[Completion]:
    folder_name, start = os.path.split(_composed(typed))
    folder = as_stored(folder_name)
    for name, stored in _names_in(folder).items():
        if name.startswith(start):
            shown = f"{name}/" if os.path.isdir(folder / stored) else name
            yield Completion(name.removeprefix(start), display=shown)


class Editor:
    def __init__(self, commands: list[str], history: History) -> None:
        self._session: PromptSession[str] = PromptSession(
            history=history,
            multiline=True,
            key_bindings=_enter_sends(),
            prompt_continuation="... ",
            completer=CommandCompleter(commands),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
        )

    def read(self, prompt: str) -> str:
        return self._session.prompt(prompt)

    @contextmanager
    def during_reply(self, answer_now: Callable[[], None]) -> Iterator[None]:
        """Other keys wait for the next prompt unseen. Their echo would move the cursor under the reply."""
        before, ended = termios.tcgetattr(sys.stdin), threading.Event()
        reader = threading.Thread(target=self._read_keys, args=(answer_now, ended), daemon=True)
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        reader.start()
        try:
            yield
        finally:
            ended.set()
            reader.join()
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

    def _read_keys(self, answer_now: Callable[[], None], ended: threading.Event) -> None:
        keys = self._session.input
        while not ended.is_set() and not keys.closed:
            if select.select([keys.fileno()], [], [], KEY_POLL_SECONDS)[0]:
                for press in keys.read_keys():
                    if press.key == ANSWER_NOW_KEY:
                        answer_now()
                    else:
                        store_typeahead(keys, [press])


class Pipe:
    """A message a line. mlx.launch passes the keyboard on in this way."""

    def __init__(self) -> None:
        self._lines = read_lines("-")

    def read(self, prompt: str) -> str:
        print(prompt, end="", file=sys.stderr, flush=True)
        line = next(self._lines, None)
        if line is None:
            raise EOFError
        require(not line.fault, f"line {line.number} {line.fault}")
        return line.text

    def during_reply(self, answer_now: Callable[[], None]) -> AbstractContextManager[None]:
        return nullcontext()


Keyboard = Editor | Pipe


@contextmanager
def open_keyboard(commands: list[str], keep_history: bool) -> Iterator[Keyboard]:
    if sys.stdin is None or not sys.stdin.isatty():
        yield Pipe()
        return
    history: History = InMemoryHistory()
    if keep_history:
        try:
            history = PrivateHistory()
        except OSError as error:
            note(f"What you type will not be remembered: {error}")
    with create_app_session(output=create_output(always_prefer_tty=True)):  # stdout may be a file of answers
        yield Editor(commands, history)


def _enter_sends() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys
