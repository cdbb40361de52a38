"""Draws an answer as it arrives. Lines that have ended are printed once; only the open line is redrawn."""

from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.segment import Segment

from ...chat.markdown import Line, State, parse
from ...process import printable
from .markdown import Highlighter, Prose, Rows

REDRAWS_PER_SECOND = 15
# What is held back is bounded, so a redraw costs no more at the end of a long reply than at its start.
MAX_UNPARSED = 500  # characters
MAX_TABLE_ROWS = 100
TABLE_ROWS_SHOWN = 4  # until the table ends, and its columns can be measured


@dataclass(frozen=True)
class HeldBack:
    """What cannot be printed for good yet. It is parsed only when it is drawn, which is far less often than a token."""

    table: list[Line]
    text: str
    state: State

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        parsed = parse(self.text, self.state)
        lines = self.table + parsed.finished + parsed.open
        room = max(1, console.height - 2)  # rows that scroll off the screen could not be erased again
        for row in console.render_lines(Group(*map(Prose, lines)), options, pad=False)[-room:]:
            yield from row
            yield Segment.line()


class LiveMarkdown:
    """A `Writer`. The model's text reaches rich only as `Text`, so none of it is read as rich's markup."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._live: Live | None = None
        self._state = State()
        self._unparsed = ""
        self._highlighter = Highlighter.after("")
        self._table: list[Line] = []

    def write(self, text: str) -> None:
        if self._live is None:
            self._live = Live(
                console=self.console,
                transient=True,
                refresh_per_second=REDRAWS_PER_SECOND,
                redirect_stdout=False,
            )
            self._live.start()
        self._unparsed += printable(text)
        if "\n" in text or len(self._unparsed) > MAX_UNPARSED:
            self._live.update(Group(), refresh=True)  # or the old open line is drawn again under each print
            self._print_finished()
        self._live.update(HeldBack(self._table[-TABLE_ROWS_SHOWN:], self._unparsed, self._state))

    def finish(self) -> None:
        if self._live is None:
            return
        self._live.update(Group())
        self._live.stop()
        self._live = None
        for line in self._print_finished():
            self._print(line)
        self._end_table()
        self._state = State()

    def _print_finished(self) -> list[Line]:
        """Returns the lines that are still open."""
        parsed = parse(self._unparsed, self._state)
        self._unparsed, self._state = "", parsed.state
        for line in parsed.finished:
            self._print(line)
        return parsed.open

    def _print(self, line: Line) -> None:
        if line.kind != "row":
            self._end_table()
        if line.gap:
            self.console.print()
        if line.kind == "fence":
            self._highlighter = Highlighter.after(line.text)

        if line.kind == "code":
            highlighted, self._highlighter = self._highlighter.highlight(line.text)
            self.console.print(highlighted, soft_wrap=True)  # no margin and no added breaks, so that it can be copied
        elif line.kind in ("header", "row"):
            if len(self._table) == MAX_TABLE_ROWS:
                self.console.print(Rows(self._table))
                self._table = self._table[:1]
            self._table.append(line)
        else:
            self.console.print(Prose(line))

    def _end_table(self) -> None:
        if self._table:
            self.console.print(Rows(self._table))
            self._table = []
