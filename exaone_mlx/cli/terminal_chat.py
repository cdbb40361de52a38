"""A multi-turn chat in the terminal."""

import re
import signal
from collections.abc import Callable
from functools import partial

from ..chat.events import Result
from ..config import Json
from ..errors import ExaoneError
from ..llm import LLM
from .display import note, show

Ask = Callable[[str], str]  # shows a prompt, and returns what was typed
# One line that begins with /word. A path such as /usr/bin or a comment such as // is no command.
COMMAND = re.compile(r"/[\w?-]*([ \t].*)?")
HELP = """\
/clear  start over
/exit   leave; so does Ctrl-D
/help   show this
Ctrl-C stops a reply. Pasted lines are one message, which Enter sends.
To send a line that looks like a command, put a space before it."""


class StartOver(Exception):
    """The user typed /clear."""


def chat(llm: LLM, opening: list[Json], options: Json) -> None:
    # Imported here, since it would delay every command that is not a chat.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.output import create_output

    note("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands.")
    with create_app_session(output=create_output(always_prefer_tty=True)):  # stdout may be a file of answers
        session: PromptSession[str] = PromptSession()
        _converse(llm, opening, options, partial(_read_message, session.prompt))


def _converse(llm: LLM, opening: list[Json], options: Json, ask: Ask) -> None:
    messages = list(opening)
    while True:
        try:
            text = ask(">>> ")
            if text.strip():
                messages = _exchange(llm, [*messages, {"role": "user", "content": text}], options, ask)
        except StartOver:
            messages = list(opening)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        except ExaoneError as error:
            note(f"error: {error}")


def _read_message(ask: Ask, prompt: str) -> str:
    """Carries out commands until something is typed that is meant for the model."""
    while True:
        text = ask(prompt).rstrip()
        command = text.lstrip()
        if command == "/exit":
            raise EOFError
        if command == "/clear":
            raise StartOver
        if command == "/help":
            note(HELP)
        elif COMMAND.fullmatch(text):
            note(f"Unknown command: {command}\n{HELP}")
        else:
            return text


def _exchange(llm: LLM, messages: list[Json], options: Json, ask: Ask) -> list[Json]:
    """The user plays the tools."""
    while True:
        result = _reply(llm, messages, options)
        messages = [*messages, result.message]
        if result.finish_reason != "tool_calls":
            return messages
        messages += [{"role": "tool", "content": ask(f"result of {call.name}> ")} for call in result.tool_calls]
        options = options | {"tool_choice": None}


def _reply(llm: LLM, messages: list[Json], options: Json) -> Result:
    stream = llm.stream(messages, **options)
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        return show(stream)
    finally:
        signal.signal(signal.SIGINT, previous)
