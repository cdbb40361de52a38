"""Markdown, a line at a time, so that a line that has ended never needs drawing again.

rich's own renderer takes whole documents, and hides what a model often means literally: `List<int>` as HTML, the stars
of 2*3*4 and the underscores of __init__. It also follows CommonMark in not closing **(bold)** before a Korean particle.
Here only the marks of emphasis, code, headings and tables are ever left out.
"""

import re
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.rule import Rule
from rich.syntax import Syntax
from rich.table import Column, Table
from rich.text import Text

INLINE = re.compile(
    r"(?<!`)(?P<ticks>`++)(?P<code>.+?)(?<!`)(?P=ticks)(?!`)"
    r"|(?<![A-Za-z0-9*)\\])(?P<stars>\*{1,3})(?![\s*,./)])(?P<stressed>.+?)(?<![\s*\\])(?P=stars)(?![A-Za-z0-9*])"
    r"|~~(?P<struck>[^\s~][^~]*)~~"
)
STRESS = {"*": "italic", "**": "bold", "***": "bold italic"}
HEADING = re.compile(r"(?P<hashes>#{1,6}) +(?P<title>.*)")
RULE = re.compile(r" *([-*_])(?: *\1){2,} *")
LEAD = re.compile(r"(?P<quote>(?:> |>$)*)(?P<indent> *)(?P<marker>(?:[-*+]|\d{1,9}[.)]) +)?")
FENCE = re.compile(r" *(?P<mark>`{3,}+|~{3,}+) *(?P<language>[^\s`]*)[^`]*")
TABLE_RULE = re.compile(r" *\|(?: *:?-+:? *\|)+ *")
CELL = re.compile(r"(?:`[^`]*`|\\\||[^|])*\|")
THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colours, which suit its background
SPANS_LINES = ("Token.Literal.String", "Token.Comment.Multiline")
MAX_CODE_CONTEXT = 4000  # characters
MIN_COLUMN_WIDTH = 8


def inline(source: str) -> Text:
    text, position = Text(), 0
    for match in INLINE.finditer(source):
        text.append(source[position : match.start()])
        if match["code"]:
            text.append(match["code"], "cyan")
        elif match["stressed"]:
            text.append(_styled(match["stressed"], STRESS[match["stars"]]))
        else:
            text.append(_styled(match["struck"], "strike"))
        position = match.end()
    return text.append(source[position:])


def _styled(source: str, style: str) -> Text:
    text = inline(source)
    text.stylize(style)
    return text


@dataclass(frozen=True)
class Prose:
    """A line outside code and tables, wrapped between words."""

    source: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        source = self.source.expandtabs(4)
        if heading := HEADING.fullmatch(source):
            yield _styled(heading["title"], "bold underline" if len(heading["hashes"]) <= 2 else "bold")
        elif RULE.fullmatch(source):
            yield Rule(style="dim")
        else:
            yield from _hanging(source, console, options.max_width)


def _hanging(source: str, console: Console, width: int) -> RenderResult:
    """The later rows of a list item or a quotation line up under its first word."""
    lead = LEAD.match(source)
    assert lead
    if lead.end() > width // 2:
        yield inline(source)
        return
    margin = "▌ " * lead["quote"].count(">") + lead["indent"]
    marker = re.sub(r"^[-*+]", "•", lead["marker"] or "")
    rows = inline(source[lead.end() :]).wrap(console, width - len(margin + marker))
    for row in rows:
        yield Text(margin + marker) + row
        marker = " " * len(marker)


@dataclass(frozen=True)
class CodeBlock:
    """An open fence."""

    mark: str
    syntax: Syntax
    context: str = ""  # the earlier lines of a string or a comment that is still open

    @classmethod
    def opened_by(cls, line: str) -> "CodeBlock | None":
        fence = FENCE.fullmatch(line)
        if fence is None:
            return None
        named = Syntax("", fence["language"] or "text")
        return cls(fence["mark"], Syntax("", named.lexer or named.default_lexer))

    def is_closed_by(self, line: str) -> bool:
        mark = line.strip()
        return mark.startswith(self.mark) and not mark.strip(self.mark[0])

    def highlight(self, line: str) -> tuple[Text, "CodeBlock"]:
        """The line in colour, and the block as it is after it."""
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


def is_table_row(line: str) -> bool:
    return line.lstrip().startswith("|")


def is_table(lines: list[str]) -> bool:
    return len(lines) >= 2 and bool(TABLE_RULE.fullmatch(lines[1]))


def table(lines: list[str], width: int) -> RenderableType:
    """The lines as they are, unless they make a table that has room for every column."""
    as_they_are = Text("\n".join(lines))
    if not is_table(lines):
        return as_they_are
    header, rule, *rows = map(_cells, lines)
    count = max(map(len, [header, *rows]))
    if count * MIN_COLUMN_WIDTH > width:
        return as_they_are

    titles = header + [""] * (count - len(header))
    columns = [_column(title, dashes) for title, dashes in zip_longest(titles, rule[:count], fillvalue="")]
    drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        drawn.add_row(*map(inline, row))
    return drawn


def _cells(line: str) -> list[str]:
    row = line.strip().removeprefix("|")
    if not row.endswith("|") or row.endswith("\\|"):
        row += " |"
    return [cell.removesuffix("|").strip().replace("\\|", "|") for cell in CELL.findall(row)]


def _column(title: str, dashes: str) -> Column:
    column = Column(inline(title), overflow="fold")
    if dashes.endswith(":"):
        column.justify = "center" if dashes.startswith(":") else "right"
    return column
