"""The loop of a chat in the terminal, and its slash commands."""

import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from ...config import Json
from ...errors import ExaoneError, InputError, require
from ...support.process import printable
from ...support.textfile import read_text
from ..display import Printer, Writer, note, say, show
from ..remote import Model, measure
from . import saved
from .drawing import LiveMarkdown
from .kept import KeptChats
from .keyboard import Keyboard, Pipe, as_stored
from .saved import Transcript, unanswered_calls

# A first word such as /usr/bin, // or /* is a path or a comment, and no command.
COMMAND = re.compile(r"(?P<name>/[^\s/*]*)(?:\s+(?P<argument>.*))?", re.DOTALL)
KEYS = """\
Enter sends. Ctrl-J or Alt-Enter starts a new line. A paste stays one message.
Up and Ctrl-R find earlier messages, and Tab completes.
Ctrl-N ends the reasoning, so that the model answers now. Ctrl-C stops a reply.
To send a line that looks like a command, put a space before it."""
RECALLED_CHARACTERS = 2000  # of each message that is shown after loading


class Session:
    def __init__(
        self,
        llm: Model,
        keyboard: Keyboard,
        options: Json,
        transcript: Transcript,
        file: saved.OwnFile | None,
        kept: KeptChats | None,
        markdown: bool,
        verbose: bool,
    ) -> None:
        self.llm, self.keyboard, self.options, self.verbose = llm, keyboard, dict(options), verbose
        self.transcript, self.file, self.kept = transcript, file, kept
        self.export: saved.OwnFile | None = None  # the Markdown file that this chat last wrote
        self.attachments: list[str] = []  # for the next message
        console = Console()
        can_redraw = sys.stdout.isatty() and not console.is_dumb_terminal
        self.answers: Writer = LiveMarkdown(console) if markdown and can_redraw else Printer(sys.stdout)

    def run(self) -> None:
        # A person at a terminal sees each error as it comes. A script has only the exit status.
        piped, errors = isinstance(self.keyboard, Pipe), []
        answer_now = "" if piped else "Ctrl-N gets the answer now, "
        note(f"{answer_now}Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands.")
        self._recall()
        while True:
            try:
                self._take_a_line()
            except KeyboardInterrupt:
                if piped:
                    raise
            except EOFError:
                break
            except ExaoneError as error:
                note(f"error: {error}")
                errors.append(str(error))
        if piped and errors:
            raise InputError(f"{len(errors)} of the chat's lines failed. The first: {errors[0]}")

    def _take_a_line(self) -> None:
        """While a tool call has no result, the user plays the tool."""
        calls = unanswered_calls(self.transcript.turns)
        prompt = f"result of {printable(calls[0]['function']['name'])}> " if calls else ">>> "
        text = self.keyboard.read(prompt).rstrip()
        if command := COMMAND.fullmatch(text):
            self._run_command(command["name"], command["argument"] or "")
        elif calls:
            self._advance([*self.transcript.turns, {"role": "tool", "tool_call_id": calls[0]["id"], "content": text}])
        elif text:
            self._advance(self._with_message([*self.attachments, text]))
            self.attachments = []

    def _run_command(self, name: str, argument: str) -> None:
        command = COMMANDS.get(name)
        if command is None:
            raise InputError(f"Unknown command: {name}. Nothing was sent; /help lists the commands.")
        if command.argument:
            command.run(self, argument)
        else:
            require(not argument, f"{name} takes nothing after it")
            command.run(self)

    def _with_message(self, parts: list[str]) -> list[Json]:
        return [*self.transcript.turns, {"role": "user", "content": "\n\n".join(parts)}]

    def _advance(self, turns: list[Json]) -> None:
        """Makes `turns` the conversation, with the model's reply if one is due. An error leaves the chat as it was."""
        if not unanswered_calls(turns):
            turns = [*turns, self._reply(turns)]
        self.transcript.turns = turns
        self._keep()

    def _keep(self) -> None:
        if self.kept:
            self.kept.keep(self.transcript, self.llm.name)

    def _reply(self, turns: list[Json]) -> Json:
        options: Json = self.options | {"thinking": self.transcript.thinking}
        if turns[-1]["role"] == "tool":
            options["tool_choice"] = None  # or a forced call would be made for ever
        stream = self.llm.stream(self.transcript.with_system(turns), **options)
        previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
        try:
            with self.keyboard.during_reply(stream.answer_now):
                result = show(stream, self.answers, self.verbose)
        finally:
            signal.signal(signal.SIGINT, previous)
        if result.finish_reason == "cancelled":
            note("Stopped. The reply so far stays in the chat; /retry or /undo drops it.")
        return result.message

    def _recall(self) -> None:
        """Shows where a loaded chat left off."""
        turns = self.transcript.turns
        if not turns:
            return
        note(f"Loaded {len(turns)} messages. The last were:")
        for turn in turns[self.transcript.last_question() :]:
            text = turn["content"]
            if turn["role"] == "assistant":
                self.answers.write(text)
                self.answers.finish()
            else:
                ending = text if len(text) <= RECALLED_CHARACTERS else f"...{text[-RECALLED_CHARACTERS:]}"
                note(f">>> {ending}")

    # The slash commands.

    def help(self) -> None:
        lines = [f"{name} {command.argument}".ljust(20) + command.help for name, command in COMMANDS.items()]
        say("\n".join([*lines, KEYS]), sys.stderr, end="\n")

    def think(self, setting: str) -> None:
        require(setting in ("", "on", "off"), "/think takes on or off")
        was_on = self.transcript.thinking is not False
        self.transcript.thinking = setting == "on" if setting else not was_on
        note(f"Thinking is {'on' if self.transcript.thinking else 'off'}.")
        self._keep()

    def system(self, text: str) -> None:
        if text:
            self.transcript.system = "" if text == "off" else text
            self._keep()
        note(f"The system prompt is: {self.transcript.system}" if self.transcript.system else "No system prompt.")

    def attach(self, name: str) -> None:
        require(name, "/attach takes a file")
        path = _readable(name)
        text = read_text(path).strip("\n").rstrip()
        require(text, f"{path} is empty")
        attachments = [*self.attachments, f'<file name="{path.name}">\n{text}\n</file>']
        # A file that cannot fit is refused now, before a question has been typed for it.
        used, context = measure(self.llm, self.transcript.with_system(self._with_message(attachments)), self.options)
        self.attachments = attachments
        note(f"{path.name} will go with your next message. With it the chat has {used} of {context} tokens.")

    def retry(self) -> None:
        question = self.transcript.last_question()
        if question is None:
            raise InputError("there is no message to answer again")
        if "seed" in self.options:
            self.options["seed"] += 1  # the same seed would give the same reply
        self._advance(self.transcript.turns[: question + 1])

    def undo(self) -> None:
        question = self.transcript.last_question()
        if self.attachments:
            self.attachments = []
            note("Dropped the attached files.")
        elif question is not None:
            self.transcript.turns = self.transcript.turns[:question]
            self._keep()
            note("Dropped your last message and its reply.")
        else:
            note("There is nothing to undo.")

    def save(self, name: str) -> None:
        if name:
            path = _path(name)
        elif self.file:
            path = self.file.path
        else:
            path = Path(time.strftime("chat-%Y%m%d-%H%M%S.json"))
        if saved.is_export(path, self.file):
            self.export = saved.export(self.transcript, self.llm.name, path, self.export)
            note(f"Saved to {self.export.path}, as Markdown. To load the chat later, also /save it as JSON.")
        else:
            self.file = saved.save(self.transcript, self.llm.name, path, self.file)
            note(f"Saved to {self.file.path}")

    def load(self, name: str) -> None:
        require(name, "/load takes a file")
        self.transcript, self.file = saved.load(_readable(name))
        self.attachments, self.export = [], None
        if self.kept:
            self.kept.start_another()
        self._recall()

    def resume(self, number: str) -> None:
        if self.kept is None:
            raise InputError("chats are kept only at a terminal, and not with --no-history")
        if not number:
            say("\n".join(self.kept.listing()) or "No earlier chat is kept.", sys.stderr, end="\n")
            return
        require(re.fullmatch(r"[0-9]{1,9}", number), "/resume takes a number from its list")
        self.transcript = self.kept.resume(int(number))
        self.attachments, self.file, self.export = [], None, None
        self._recall()

    def clear(self) -> None:
        self.transcript.turns, self.attachments = [], []
        self.file = self.export = None  # a new chat must not be saved over the old one
        if self.kept:
            self.kept.start_another()
        note("This is a new chat.")

    def exit(self) -> None:
        raise EOFError


class SlashCommand(NamedTuple):
    run: Callable[..., None]
    argument: str
    help: str


COMMANDS = {
    "/help": SlashCommand(Session.help, "", "show this"),
    "/think": SlashCommand(Session.think, "[on|off]", "reason before answering, or not"),
    "/system": SlashCommand(Session.system, "[TEXT|off]", "show, set or remove the system prompt"),
    "/attach": SlashCommand(Session.attach, "FILE", "send a text file with your next message"),
    "/retry": SlashCommand(Session.retry, "", "answer your last message again"),
    "/undo": SlashCommand(Session.undo, "", "drop the attached files, or else your last message"),
    "/save": SlashCommand(Session.save, "[FILE]", "save the chat; a name that ends in .md gets Markdown"),
    "/load": SlashCommand(Session.load, "FILE", "continue a saved chat, in place of this one"),
    "/resume": SlashCommand(Session.resume, "[NUMBER]", "list your recent chats, or continue one"),
    "/clear": SlashCommand(Session.clear, "", "start over"),
    "/exit": SlashCommand(Session.exit, "", "leave; so does Ctrl-D"),
}


def _path(name: str) -> Path:
    """A file that is dragged into the terminal arrives quoted as for a shell."""
    require("\0" not in name and "\n" not in name, "a file's name must be one line of text")
    if not os.path.lexists(as_stored(name)):
        with suppress(ValueError):  # not one quoted word, so its spaces and apostrophes are its own
            [name] = shlex.split(name)
    return as_stored(name)


def _readable(name: str) -> Path:
    """Reading a device or a named pipe might never end."""
    path = _path(name)
    require(os.path.isfile(path), f"{path} is not a file" if os.path.exists(path) else f"{path} does not exist")
    return path
