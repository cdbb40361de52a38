"""Shows a reply: the answer on stdout; reasoning, progress and figures on stderr."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import TextIO

from ..chat.events import Done, Progress, Reasoning, Result, Text, ToolCall
from ..llm import Stream
from ..units import format_bytes

LONG_PROMPT = 1024
TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    console = Console(stderr=True)
    columns = (*Bar.get_default_columns(), MofNCompleteColumn())
    with Bar(
        *columns, console=console, transient=True, speed_estimate_period=3600, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def say(text: str, file: TextIO, dim: bool = False, end: str = "") -> None:
    if file.isatty():
        # What the model writes must not be able to drive the terminal.
        text = TERMINAL_CONTROLS.sub("", text)
        text = f"\x1b[2m{text}\x1b[0m" if dim else text
    print(text, end=end, file=file, flush=True)


def note(text: str) -> None:
    say(text, sys.stderr, dim=True, end="\n")


def show(stream: Stream, quiet: bool = False) -> Result:
    """With `quiet`, only progress and the closing figures."""
    line_open: TextIO | None = None

    def write(text: str, file: TextIO | None) -> None:
        nonlocal line_open
        if line_open and line_open is not file:
            say("\n", line_open)
        line_open = file
        if file:
            say(text, file, dim=file is sys.stderr)

    with ExitStack() as reading:
        advance = None
        for event in stream:
            if isinstance(event, Progress):
                if not advance and event.total - event.cached > LONG_PROMPT:
                    advance = reading.enter_context(progress_bar("Reading the prompt"))
                if advance:
                    advance(event.read, event.total)
                continue
            reading.close()
            if isinstance(event, Done):
                result = event.result
            elif quiet:
                continue
            elif isinstance(event, Reasoning | Text):
                write(event.text, sys.stderr if isinstance(event, Reasoning) else sys.stdout)
            elif isinstance(event, ToolCall):
                write("", None)
                write(json.dumps(asdict(event), ensure_ascii=False), sys.stdout)
    write("", None)
    note(figures(result))
    if result.finish_reason == "length" and result.reasoning and not result.text:
        note("The limit came before the reasoning ended; raise --max-tokens, or set --thinking-budget.")
    return result


def figures(result: Result) -> str:
    stats = result.stats
    drafts = (
        f"{stats.accepted}/{stats.drafted} drafts accepted ({stats.acceptance:.0%})" if stats.drafted else "no drafts"
    )
    return (
        f"prompt {stats.prompt_tokens} tokens ({stats.cached_tokens} cached), {stats.prompt_tokens_per_second:.0f}/s | "
        f"reply {stats.generated_tokens} tokens, {stats.tokens_per_second:.1f}/s | {drafts} | "
        f"peak memory {format_bytes(stats.peak_memory)}"
    )
