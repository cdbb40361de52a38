"""A multi-turn chat in the terminal."""

import signal
from contextlib import suppress

from ..chat.events import Result
from ..config import Json
from ..errors import ExaoneError
from ..llm import LLM
from .display import note, show


def chat(llm: LLM, opening: list[Json], options: Json) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing and history)

    note("Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves.")
    messages = list(opening)
    while True:
        try:
            line = input(">>> ")
            if line.strip() == "/exit":
                return
            if line.strip() == "/clear":
                messages = list(opening)
            elif line.strip():
                messages = _exchange(llm, [*messages, {"role": "user", "content": line}], options)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
        except ExaoneError as error:
            note(f"error: {error}")


def _exchange(llm: LLM, messages: list[Json], options: Json) -> list[Json]:
    """The user plays the tools."""
    while True:
        result = _reply(llm, messages, options)
        messages = [*messages, result.message]
        if result.finish_reason != "tool_calls":
            return messages
        messages += [{"role": "tool", "content": input(f"result of {call.name}> ")} for call in result.tool_calls]
        options = options | {"tool_choice": None}


def _reply(llm: LLM, messages: list[Json], options: Json) -> Result:
    stream = llm.stream(messages, **options)
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        return show(stream)
    finally:
        signal.signal(signal.SIGINT, previous)
