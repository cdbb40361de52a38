"""Draws an answer as Markdown while it arrives."""

from dataclasses import dataclass, replace
from itertools import zip_longest

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.rule import Rule
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Column, Table
from rich.text import Text

from ...chat.markdown import QUOTE, Inline, Line, State, parse
from ...support.process import printable

STYLES = {"strong": "bold", "em": "italic", "s": "strike", "code": "cyan"}
THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colours, which suit its background
SPANS_LINES = ("Token.Literal.String", "Token.Comment.Multiline")
MAX_CODE_CONTEXT = 4000  # characters
MIN_COLUMN_WIDTH = 8

REDRAWS_PER_SECOND = 15
# What is held back is bounded, so a redraw costs no more at the end of a long reply than at its start.
MAX_UNPARSED = 500  # characters
MAX_TABLE_ROWS = 100
TABLE_ROWS_SHOWN = 4  # until the table ends, and its columns can be measured


def inline(spans: list[Inline]) -> Text:
    text = Text()
    for span, following in zip_longest(spans, spans[1:]):
        text.append(span.text, " ".join(STYLES[style] for style in span.styles))
        ends_link = span.link and not (following and following.link == span.link)
        if ends_link and span.text != span.link:
            text.append(f" ({span.link})")
    return text


def cells(row: Line) -> Text:
    return Text(" | ").join(map(inline, row.cells))


def margin(line: Line, kept: int) -> str:
    """The marks of the line's quotations and list items. The first `kept` of those have shown their markers."""
    marks = []
    for depth, parent in enumerate(line.parents):
        if parent == QUOTE:
            marks.append("▌ ")
        else:
            marks.append((" " * len(parent) if depth < kept else parent) + " ")
    return "".join(marks)


@dataclass(frozen=True)
class Prose:
    """A line that is wrapped between words, with its later rows under its first word."""

    line: Line

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line = self.line
        text = inline(line.spans) if line.spans else Text(line.text) + cells(line)
        text.expand_tabs(4)
        if line.kind == "heading":
            text.stylize("bold underline" if line.level <= 2 else "bold")
        elif line.kind not in ("text", "code"):
            text.stylize("dim")

        lead = margin(line, line.kept)
        if line.kind == "rule":
            yield Rule(Text(lead), style="dim", align="left")
        elif not lead or len(lead) > options.max_width // 2:
            yield Text(lead) + text
        else:
            for row in text.wrap(console, options.max_width - len(lead)):
                yield Text(lead) + row
                lead = margin(line, len(line.parents))


@dataclass(frozen=True)
class Highlighter:
    """Colours a code block a line at a time."""

    syntax: Syntax
    context: str = ""  # the earlier lines of a string or a comment that is still open

    @classmethod
    def after(cls, fence: str) -> "Highlighter":
        language, *_ = fence.lstrip("`~").split() or ["text"]
        named = Syntax("", language)
        return cls(Syntax("", named.lexer or named.default_lexer))

    def highlight(self, line: str) -> tuple[Text, "Highlighter"]:
        """The line in colour, and the highlighter for the next line."""
        assert self.syntax.lexer
        source = f"{self.context}{line}\n"
        text, still_open = Text(line), False
        for position, kind, token in self.syntax.lexer.get_tokens_unprocessed(source):
            start = position - len(self.context)
            if start + len(token) > 0:
                text.stylize(THEME.get_style_for_token(kind), max(start, 0), start + len(token))
            still_open = str(kind).startswith(SPANS_LINES)
        keeps_context = still_open and len(source) <= MAX_CODE_CONTEXT
        return text, replace(self, context=source if keeps_context else "")


@dataclass(frozen=True)
class Rows:
    """A header and its rows: a table if there is room for every column, and otherwise a line for each."""

    lines: list[Line]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        header, *rows = self.lines
        count = max(len(line.cells) for line in self.lines)
        if lead := margin(header, header.kept).rstrip(" ▌"):
            yield Text(lead)  # the marker of a list item that starts with the table
        if count * MIN_COLUMN_WIDTH > options.max_width:
            yield from map(cells, self.lines)
            return

        columns = [Column(overflow="fold") for _ in range(count)]
        for column, title in zip(columns, header.cells, strict=False):
            column.header = inline(title)
        for column, alignment in zip(columns, header.alignments, strict=False):
            column.justify = alignment
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*map(inline, row.cells))
        yield table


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
