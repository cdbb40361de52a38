"""Draws an answer as it arrives. Lines that have ended are printed once; only the open line is redrawn."""

from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.segment import Segment
from rich.text import Text

from ...process import printable
from . import markdown

REDRAWS_PER_SECOND = 15
# What is held back is bounded, so a redraw costs no more at the end of a long reply than at its start.
MAX_LINE = 2000  # characters
MAX_TABLE_ROWS = 100
TABLE_ROWS_SHOWN = 8  # until the table ends, and its columns can be measured


@dataclass(frozen=True)
class LastRows:
    """Rows that scroll off the screen could not be erased again."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        room = max(1, console.height - 2)
        for row in console.render_lines(self.content, options, pad=False)[-room:]:
            yield from row
            yield Segment.line()


class LiveMarkdown:
    """A `Writer`. The model's text reaches rich only as `Text`, so none of it is read as rich's markup."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._live: Live | None = None
        self._line = ""  # not yet ended
        self._code: markdown.CodeBlock | None = None
        self._table: list[str] = []

    def write(self, text: str) -> None:
        if self._live is None:
            self._live = Live(
                console=self.console,
                transient=True,
                refresh_per_second=REDRAWS_PER_SECOND,
                redirect_stdout=False,
            )
            self._live.start()
        lines: list[str] = []
        for line in (self._line + printable(text)).split("\n"):
            lines += _split_long(line)
        *ended, self._line = lines
        if ended:
            self._live.update(Group(), refresh=True)  # or the old open line is drawn again under each print
        for line in ended:
            self._end_line(line)
        self._live.update(self._held_back())

    def finish(self) -> None:
        if self._live is None:
            return
        self._live.update(Group())
        self._live.stop()
        self._live = None
        if self._line:
            self._end_line(self._line)
        self._end_table()
        self._line, self._code = "", None

    def _held_back(self) -> RenderableType:
        rows = [Text(row, "dim") for row in self._table[-TABLE_ROWS_SHOWN:]]
        is_literal = self._code or markdown.is_table_row(self._line)
        return LastRows(Group(*rows, Text(self._line) if is_literal else markdown.Prose(self._line)))

    def _end_line(self, line: str) -> None:
        if self._code and self._code.is_closed_by(line):
            self._code = None
            self.console.print(Text(line, "dim"))
        elif self._code:
            highlighted, self._code = self._code.highlight(line)
            self.console.print(highlighted, soft_wrap=True)  # no margin and no added breaks, so that it can be copied
        elif markdown.is_table_row(line):
            self._add_table_row(line)
        else:
            self._end_table()
            self._code = markdown.CodeBlock.opened_by(line)
            self.console.print(Text(line, "dim") if self._code else markdown.Prose(line))

    def _add_table_row(self, line: str) -> None:
        if len(self._table) == MAX_TABLE_ROWS:
            header = self._table[:2] if markdown.is_table(self._table) else []
            self._end_table()
            self._table = header
        self._table.append(line)

    def _end_table(self) -> None:
        if self._table:
            self.console.print(markdown.table(self._table, self.console.width))
            self._table = []


def _split_long(line: str) -> list[str]:
    """Between words, where there are any."""
    parts, start = [], 0
    while len(line) - start > MAX_LINE:
        space = line.rfind(" ", start, start + MAX_LINE)
        end = space + 1 if space > start else start + MAX_LINE
        parts.append(line[start:end])
        start = end
    return [*parts, line[start:]]
