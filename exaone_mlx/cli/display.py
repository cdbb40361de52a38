"""What commands show. Answers go to stdout; reasoning, notes, progress and figures go to stderr."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Protocol, TextIO

from ..chat.events import Done, Event, Progress, Reasoning, Result, Text, ToolCall
from ..support.process import printable
from ..support.units import format_bytes

if TYPE_CHECKING:
    import rich.progress

LONG_PROMPT = 1024  # tokens to prefill; a longer prompt gets a progress bar

# JSON allows these as they are, but a terminal obeys the controls, and `splitlines` breaks at the separators.
UNESCAPED_CONTROLS = re.compile(r"[\x7f-\x9f\u2028\u2029]")


def printable_json(value: object, indent: int | None = None) -> str:
    """Korean stays readable, and every control character is escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return UNESCAPED_CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", text)


def say(text: str, file: TextIO, dim: bool = False, end: str = "") -> None:
    if file.isatty():
        text = printable(text)
        text = f"\x1b[2m{text}\x1b[0m" if dim else text
    print(text, end=end, file=file, flush=True)


def note(text: str) -> None:
    say(text, sys.stderr, dim=True, end="\n")


@contextmanager
def open_bar(*columns: Any) -> Iterator["rich.progress.Progress"]:
    """A progress bar of rich's, which is disabled unless stderr is a terminal. rich is slow to import."""
    from rich.console import Console
    from rich.progress import Progress as Bar

    stderr = sys.stderr
    bar = Bar(
        *columns,
        console=Console(stderr=True),
        disable=not stderr.isatty(),
        transient=True,
        speed_estimate_period=3600,
        refresh_per_second=2,  # drawing takes the GIL from the engine's thread
    )
    with bar, ExitStack() as restore:
        # The bar has replaced sys.stderr with a file that prints above it, and warnings must go there too.
        for handler in logging.root.handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is stderr:
                handler.setStream(sys.stderr)
                restore.callback(handler.setStream, stderr)
        yield bar


@contextmanager
def progress_bar(description: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how many items are done, and of how many."""
    if not shown or not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    with open_bar(*Bar.get_default_columns(), MofNCompleteColumn()) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class Writer(Protocol):
    """Shows text that arrives in pieces."""

    def write(self, text: str) -> None: ...

    def finish(self) -> None:
        """Ends the last line, if anything was written. More may be written afterwards."""


class Printer:
    """A `Writer` that shows the text as it is."""

    def __init__(self, file: TextIO, dim: bool = False) -> None:
        self.file, self.dim = file, dim
        self._line_open = False

    def write(self, text: str) -> None:
        self._line_open = True
        say(text, self.file, self.dim)

    def finish(self) -> None:
        if self._line_open:
            self._line_open = False
            say("\n", self.file)


def show(stream: Iterable[Event], answer: Writer | None, verbose: bool = True) -> Result:
    """With no `answer`, the reply is not shown. Unless `verbose`, neither are reasoning, progress and figures."""
    reasoning = Printer(sys.stderr, dim=True)
    with ExitStack() as writers, ExitStack() as prefill:
        writers.callback(reasoning.finish)
        if answer:
            writers.callback(answer.finish)
        advance = None
        for event in stream:
            if isinstance(event, Progress):
                if verbose and not advance and event.total - event.cached > LONG_PROMPT:
                    advance = prefill.enter_context(progress_bar("Reading the prompt"))
                if advance:
                    advance(event.read, event.total)
                continue
            prefill.close()
            if isinstance(event, Done):
                result = event.result
            elif answer and (verbose or not isinstance(event, Reasoning)):
                _show_piece(event, answer, reasoning)
    if verbose:
        note(figures(result))
    if result.loop_ended:
        note("The reasoning only repeated itself, so it was closed; --no-end-loops lets it go on.")
    if result.finish_reason == "length":
        note(_why_it_was_cut(result))
    elif result.finish_reason == "stop" and not result.text and result.stop_string is None:
        note("The model ended its turn without an answer.")
    return result


def _show_piece(piece: Reasoning | Text | ToolCall, answer: Writer, reasoning: Writer) -> None:
    if isinstance(piece, Reasoning):
        answer.finish()
        reasoning.write(piece.text)
        return
    reasoning.finish()
    if isinstance(piece, Text):
        answer.write(piece.text)
    else:
        answer.finish()
        say(printable_json(asdict(piece)), sys.stdout, end="\n")


def _why_it_was_cut(result: Result) -> str:
    if result.stop_string is not None:
        return "A --stop string cut the answer before it had its format."
    if result.context_full:
        return "The reply was cut short because the context is full."
    if result.reasoning and not result.text:
        return "The limit came before the reasoning ended; raise --max-tokens, or set --thinking-budget."
    return f"The reply was cut short at {len(result.tokens)} tokens; raise --max-tokens."


def figures(result: Result) -> str:
    stats = result.stats
    parts = [
        f"prompt {stats.prompt_tokens} tokens ({stats.cached_tokens} cached), {stats.prompt_tokens_per_second:.0f}/s",
        f"reply {stats.generated_tokens} tokens, {stats.tokens_per_second:.1f}/s",
    ]
    if stats.drafted:
        parts.append(f"{stats.accepted}/{stats.drafted} drafts accepted ({stats.acceptance:.0%})")
    else:
        parts.append("no drafts")
    if stats.expert_hit_rate is not None:
        parts.append(f"expert hit rate {stats.expert_hit_rate:.0%}, {format_bytes(stats.expert_bytes_read)} read")
    parts.append(f"peak memory {format_bytes(stats.peak_memory)}")
    return " | ".join(parts)
