"""A reply's Markdown, parsed as it arrives into the lines that the terminal and the server's page draw.

markdown-it-py does the parsing. The rules here replace those where CommonMark would change what a model means:
it drops the backslash of `C:\\dir\\_x`, the stars of `a*b*c` and the signs of a formula, and it leaves `**참고:**3번`
plain. A paragraph is one line, so a line that has ended is seldom parsed again.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline.state_inline import Delimiter, StateInline
from markdown_it.token import Token

# A longer line is cut into pieces, and a longer formula stays text. This bounds the work of an update.
MAX_LINE = 2000  # characters
MAX_LEVEL = 16  # markdown-it's nesting: one level for a quotation and two for a list
JOINED = "\0"  # starts each later piece of a line that was cut
QUOTE, BULLET = ">", "•"
Alignment = Literal["left", "center", "right"]

MARGIN = re.compile(r"(?:[ >]|[-*+] |\d{1,9}[.)] ){0,40}")
FENCE = re.compile(r"(?P<mark>`{3,}+|~{3,}+)[^`]*")
WEB_LINK = re.compile(r"\[[^\[\]]*\]\(https?://\S+\)")
CELL = re.compile(r"((?:\\.|[^|])*+)\|")
CELL_WITH_BARS = re.compile(r"((?:`[^`]*`|\$[^$]*\$|\\\(.*?\\\)|\\.|[^|])*+)\|")

ARITHMETIC = re.compile(r">=.*|[-+] [\d(][\d .,+*/=^()-]*")  # whose sign is no quotation mark or bullet
NOT_IN_PATTERN = r"(?<![/'^])(?<!\\\))"  # as in sed's 's/\(a\)\(b\)/'
FORMULA_OPENER = re.compile(
    NOT_IN_PATTERN + r"\\\(|\\\[(?![\w-]+\\\])|(?<!\$)\$\$(?!\$)|^\$(?!.)|\\begin\{[A-Za-z]+\*?\}"
)
CLOSERS = {"\\(": "\\)", "\\[": "\\]", "$$": "$$", "$": "$"}
DOLLAR_FORMULA = re.compile(
    r"""(?<![A-Za-z0-9$_]) \$ (?P<tex>
        (?!\s) (?:\\.|[^$`\\])++ (?<!\s)  # no space inside either sign, unlike "$5 and $10"
      | \ (?=[A-Za-z]\ \$|[^$]*[\\^_=]) [^$`]++ (?<=\ )  # or one inside both, around what is plainly a formula
    ) \$ (?![A-Za-z0-9{(])  # unlike $HOME/$USER""",
    re.VERBOSE,
)
UNFINISHED_DOLLAR_FORMULA = re.compile(r"\$(?![\d\s])[^$*`]*[\\^][^$]*$")
ESCAPE = re.compile(r"(?<![\w:])\\(?P<price>\$)(?=\d)|\\[\\*`$\[~]")

# Where a run of stars is emphasis. Anywhere else it is a product, a power or a glob.
STARS = re.compile(r"\*+")
OPENS_ITALIC = re.compile(r"(?<![\w/\\)\].])\*(?=[^\s/.,)_])")
CLOSES_ITALIC = re.compile(r"(?<=[^\s/\\(_])\*(?![A-Za-z0-9(/_]|\.\w)")
OPENS_BOLD = re.compile(r"(?<![A-Za-z0-9/\\)\]])\*++(?=[^\s,)])|(?<=/)\*++(?=\w)|\*++(?=[^\s\x00-\x7f])")
CLOSES_BOLD = re.compile(r"(?<=[^\sA-Za-z0-9/\\(])\*|(?<=[A-Za-z0-9])\*++(?![A-Za-z0-9])")


@dataclass(frozen=True)
class Inline:
    text: str  # of a formula: its source, delimiters included
    styles: tuple[str, ...] = ()  # HTML's names: strong, em, s and code
    link: str = ""
    tex: str = ""  # the LaTeX of a finished formula
    display: bool = False  # whether the formula stands on a line of its own


@dataclass(frozen=True)
class Line:
    kind: Literal["text", "heading", "rule", "fence", "code", "fence_end", "header", "row"]
    text: str = ""  # of a fence, or of a line of code
    spans: list[Inline] = field(default_factory=list)
    cells: list[list[Inline]] = field(default_factory=list)
    alignments: list[Alignment] = field(default_factory=list)
    level: int = 0  # of a heading
    parents: tuple[str, ...] = ()  # the quotations and list items around the line: QUOTE, BULLET, or such as "3."
    kept: int = 0  # how many of those parents also hold the line before
    gap: bool = False  # whether a blank line comes before
    joined: bool = False  # whether this is a later piece of a line that was cut


@dataclass(frozen=True)
class State:
    """All that a parse needs of the text before it, so that the server keeps nothing between requests."""

    context: str = ""  # lines that open again the lists, quotations, code block or table that the text has not left
    parents: tuple[str, ...] = ()  # of the last finished line, whose lists may have been renumbered
    source: str = ""  # of the open lines


@dataclass(frozen=True)
class Parsed:
    finished: list[Line]
    open: list[Line]  # more text may change these lines, so the next parse returns them again
    state: State


def parse(text: str, state: State) -> Parsed:
    """Parse the next `text` of a reply. The lines do not depend on where the reply was cut."""
    text = text.replace("\r", "").replace(JOINED, "\ufffd")
    source = state.context.split("\n")[:-1]
    first = len(source)
    for line in (state.source + text).split("\n"):
        source += _pieces(line)
    tokens: list[Token] = []
    PARSER.block.parse("\n".join(source), PARSER, {"first": first}, tokens)
    placed = _place(tokens, source, first, state.parents)

    new = [number for number in placed if number >= first]
    unended = len(source) - 1
    first_open = next((number for number in new if placed[number].reads_to >= unended), unended)
    finished = [placed[number] for number in new if number < first_open]
    context, parents, end = source[:first], state.parents, first
    if finished:
        last = finished[-1]
        context = [placed[number].stand_in for number in last.item_starts if number != last.block_start]
        context.append(last.reopener or placed[last.block_start].stand_in)
        parents, end = last.line.parents, last.end
    blank = source[end:first_open][-2:]  # more blank lines would end no more blocks
    return Parsed(
        [each.line for each in finished],
        [placed[number].line for number in new if number >= first_open],
        State("".join(f"{line}\n" for line in context), parents, "\n".join(blank + source[first_open:])),
    )


def _pieces(line: str) -> list[str]:
    """A long line is cut between words, and each piece stays in the line's list item or quotation."""
    pieces = []
    while len(line) > MAX_LINE:
        end = line.rfind(" ", MAX_LINE // 2, MAX_LINE) + 1 or MAX_LINE
        margin = MARGIN.match(line)
        assert margin
        pieces.append(line[:end])
        line = re.sub("[^>]", " ", margin[0]) + JOINED + line[end:]
    return [*pieces, line]


@dataclass
class _Placed:
    """A line, and where it lies in the source. The numbers count source lines."""

    line: Line
    block_start: int
    end: int
    reads_to: int  # the line is finished once this source line has ended
    stand_in: str  # source that opens the same parents, and leaves no block open inside them
    reopener: str = ""  # source that opens the line's block again, if the block may go on
    item_starts: tuple[int, ...] = ()


def _place(tokens: list[Token], source: list[str], first: int, known_parents: tuple[str, ...]) -> dict[int, _Placed]:
    """Flatten markdown-it's blocks into lines, by the source line that each starts on."""
    placed: dict[int, _Placed] = {}
    parents: list[Token] = []
    parents_of: dict[int, list[Token]] = {}
    closed = None
    for index, token in enumerate(tokens):
        start = token.map[0] if token.map else 0
        lines: dict[int, _Placed] = token.meta.get("lines", {})
        plain = None
        if token.type in ("blockquote_close", "list_item_close"):
            closed = parents.pop()
        elif token.type == "blockquote_open":
            token.content = QUOTE
            parents.append(token)
            plain = Line("text")  # stands if a quotation or an item has nothing else on its first line
        elif token.type == "list_item_open":
            is_known = start < first and len(parents) < len(known_parents)
            sibling = closed if tokens[index - 1].type == "list_item_close" else None
            token.content = known_parents[len(parents)] if is_known else _marker(token, sibling)
            parents.append(token)
            plain = Line("text")
        elif token.type == "heading_open":
            plain = Line("heading", spans=_spans(tokens[index + 1].content), level=len(token.markup))
        elif token.type == "hr":
            plain = Line("rule")
        if plain:
            lines = {start: _Placed(plain, start, start + 1, start, source[start])}
        placed |= lines
        parents_of |= dict.fromkeys(lines, parents.copy())

    before: list[Token] = []
    end = len(source)
    for number, each in placed.items():
        around = parents_of[number]
        kept = sum(parent is earlier for parent, earlier in zip(around, before, strict=False))
        each.line = replace(each.line, parents=tuple(parent.content for parent in around), kept=kept, gap=number > end)
        each.item_starts = tuple({item.map[0]: None for item in around if item.map and item.tag == "li"})
        before, end = around, each.end
    return placed


def _marker(item: Token, sibling: Token | None) -> str:
    """An item keeps its number, unless that is `1.` on every line. Others may be years, as in a Korean date."""
    if not item.info:
        return BULLET
    if sibling and sibling.info == item.info == "1" and sibling.content[:-1].isdecimal():
        return f"{int(sibling.content[:-1]) + 1}{item.markup}"
    return item.info + item.markup


# Block rules. markdown-it calls each with the numbers of a first and a last line, and `silent` to only ask.


def _text_at(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _margin_at(state: StateBlock, number: int) -> str:
    start = state.bMarks[number] + state.tShift[number]
    return state.src[state.src.rfind("\n", 0, start) + 1 : start]


def _unindented(state: StateBlock, number: int, indent: int) -> tuple[str, bool]:
    """The line without `indent` columns of its margin, and whether it is a later piece of a line."""
    _, joined, text = state.getLines(number, number + 1, indent, False).rpartition(JOINED)
    return text, bool(joined)


def _push(state: StateBlock, lines: dict[int, Line], end: int, reads_to: int = 0, opener: str = "") -> list[_Placed]:
    """Add a block of `lines` that ends before line `end`. `opener` is the source that opens the block again."""
    start = min(lines)
    margin = _margin_at(state, start)
    ends = [*lines, end][1:]
    placed = {
        number: _Placed(line, start, stop, max(stop - 1, reads_to), f"{margin}x", opener and margin + opener)
        for (number, line), stop in zip(lines.items(), ends, strict=True)
    }
    state.push("lines", "", 0).meta["lines"] = placed
    state.line = end
    return list(placed.values())


def _paragraph(state: StateBlock, start: int, last: int, silent: bool) -> bool:
    """One line, or all the lines of a formula that the line opens."""
    if silent:
        return True  # so a line without `>` ends a quotation
    text, joined = _unindented(state, start, state.blkIndent)
    closer = _inline(text)[-1].meta.get("awaits") if FORMULA_OPENER.search(text) else None
    lines, end = [(text, joined)], start + 1
    stands_alone = FORMULA_OPENER.fullmatch(text.strip())
    while closer and end < last:
        following = _text_at(state, end)
        if FENCE.fullmatch(following) or not (following or stands_alone):
            break
        lines.append(_unindented(state, end, state.blkIndent))
        end += 1
        if closer in following:
            closer = None

    whole = "\n".join(line for line, _ in lines)
    if len(whole) > MAX_LINE or start < state.env["first"]:
        literal = [Line("text", spans=[Inline(line)], joined=joined) for line, joined in lines]
        placed = _push(state, dict(enumerate(literal, start)), end, opener=_text_at(state, start))
        if not closer:
            placed[-1].reopener = ""
    else:
        may_grow = closer or "|" in text  # into a formula, or a table's header
        _push(state, {start: Line("text", spans=_spans(whole), joined=joined)}, end, end if may_grow else 0)
    return True


def _literal(state: StateBlock, start: int, last: int, silent: bool) -> bool:
    """A line whose marks stay as they are: a sum, or text nested so deep that markdown-it would drop it."""
    is_literal = state.level >= MAX_LEVEL or ARITHMETIC.fullmatch(_text_at(state, start))
    return bool(is_literal) and _paragraph(state, start, last, silent)


def _fence(state: StateBlock, start: int, last: int, silent: bool) -> bool:
    """Code runs to its closing fence, even where the model has not indented the code under its list item."""
    opening = FENCE.fullmatch(_text_at(state, start))
    if not opening:
        return False
    mark, indent, opener = opening["mark"], state.sCount[start], opening[0]
    lines = {start: Line("fence", opening[0])}
    for number in range(start + 1, last):
        text = _text_at(state, number).rstrip()
        if text.startswith(mark) and not text.strip(mark[0]) and state.sCount[number] < state.sCount[start] + 4:
            lines[number] = Line("fence_end", text)
            break
        if text and JOINED not in text and state.sCount[number] < indent:  # the code's indentation counts from here
            indent, opener = state.sCount[number], f"{opening[0]}\n{_margin_at(state, number)}x"
        code, joined = _unindented(state, number, indent)
        lines[number] = Line("code", code, joined=joined)
    end = max(lines) + 1
    placed = _push(state, lines, end, opener=opener)
    if lines[end - 1].kind == "fence_end":
        placed[-1].reopener = ""
    return True


def _table(state: StateBlock, start: int, last: int, silent: bool) -> bool:
    """markdown-it finds the table. Its own rows would drop extra cells, and split `$|x|$` into three."""
    header = _text_at(state, start)
    if JOINED in header or not rules_block.table(state, start, last, True):
        return False
    divider = _text_at(state, start + 1)
    alignments = [_alignment(dashes) for dashes in re.findall("[-:]+", divider)]
    lines = {start: Line("header", cells=_cells(header, len(alignments)), alignments=alignments)}
    end = start + 2
    while end < last and state.sCount[end] >= state.blkIndent:
        row = _text_at(state, end)
        if "|" not in row or JOINED in row:
            break
        lines[end] = Line("row", cells=_cells(row, len(alignments)), alignments=alignments)
        end += 1
    _push(state, lines, end, opener=f"{header}\n{_margin_at(state, start + 1)}{divider}")
    return True


def _alignment(dashes: str) -> Alignment:
    if not dashes.endswith(":"):
        return "left"
    return "center" if dashes.startswith(":") else "right"


def _cells(row: str, columns: int) -> list[list[Inline]]:
    row = re.sub(r"^\||(?<!\\)\|$", "", row.strip()) + " |"
    cells = CELL.findall(row)
    if len(cells) > columns:
        cells = CELL_WITH_BARS.findall(row)

    def unescaped(span: Inline) -> Inline:
        return span if span.tex else replace(span, text=span.text.replace("\\|", "|"))

    return [[unescaped(span) for span in _spans(cell.strip())] for cell in cells]


# Inline rules. markdown-it calls each at `state.pos`, and `silent` to only skip.


def _formula(state: StateInline, silent: bool) -> bool:
    """A formula keeps its source, and an unfinished one takes the rest of the line."""
    source, start, stop = state.src, state.pos, state.posMax
    tex, awaits, display = "", None, False
    if opener := FORMULA_OPENER.match(source, start, stop):
        closer = CLOSERS.get(opener[0]) or opener[0].replace("begin", "end", 1)
        inside, closed, _ = source[opener.end() : stop].partition(closer)
        end, display = opener.end() + len(inside + closed), closer != "\\)"
        if closed:
            tex = inside if opener[0] in CLOSERS else source[start:end]
        else:
            awaits = closer
    elif dollars := DOLLAR_FORMULA.match(source, start, stop):
        end, tex = dollars.end(), dollars["tex"]
    elif UNFINISHED_DOLLAR_FORMULA.match(source, start, stop):
        end = stop
    else:
        return False
    if not silent:
        state.push("formula", "", 0).meta = {
            "text": source[start:end],
            "tex": tex,
            "display": display,
            "awaits": awaits,
        }
    state.pos = end
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """A backslash disarms the mark after it, but stays, as it may belong to a path. Only a price loses it."""
    escape = ESCAPE.match(state.src, state.pos, state.posMax)
    if not escape:
        return False
    if not silent:
        state.pending += escape["price"] or escape[0]
    state.pos = escape.end()
    return True


def _stars(state: StateInline, silent: bool) -> bool:
    """Marks the stars that may be emphasis, for markdown-it to pair. Underscores never are, because of `__init__`."""
    stars = STARS.match(state.src, state.pos, state.posMax)
    if silent or not stars:
        return False
    opens, closes = (OPENS_ITALIC, CLOSES_ITALIC) if stars[0] == "*" else (OPENS_BOLD, CLOSES_BOLD)
    can_open, can_close = (len(stars[0]) <= 3 and bool(rule.match(state.src, state.pos)) for rule in (opens, closes))
    for star in stars[0]:
        state.push("text", "", 0).content = star
        state.delimiters.append(Delimiter(ord(star), len(stars[0]), len(state.tokens) - 1, -1, can_open, can_close))
    state.pos = stars.end()
    return True


def _link(state: StateInline, silent: bool) -> bool:
    """Only to the web, so `handlers[0](event)` stays as it is."""
    return bool(WEB_LINK.match(state.src, state.pos)) and rules_inline.link(state, silent)


def _inline(text: str) -> list[Token]:
    return PARSER.inline.parse(text, PARSER, {}, [])


def _spans(text: str) -> list[Inline]:
    spans: list[Inline] = []
    styles: list[str] = []
    link = ""
    for token in _inline(text):
        shown = tuple(dict.fromkeys(styles))
        if token.tag == "a":
            if link and not (spans and spans[-1].link):
                spans.append(Inline(link, shown, link))  # the link has no label
            link = str(token.attrs.get("href", ""))
        elif token.nesting > 0:
            styles.append(token.tag)
        elif token.nesting < 0:
            styles.remove(token.tag)
        elif token.type == "formula":
            spans.append(Inline(token.meta["text"], shown, link, token.meta["tex"], token.meta["display"]))
        elif token.content:
            spans.append(Inline(token.content, (*shown, "code") if token.tag == "code" else shown, link))
    return spans


def _parser() -> MarkdownIt:
    parser = MarkdownIt("zero", {"maxNesting": 2 * MAX_LEVEL})
    blocks, inlines = parser.block.ruler, parser.inline.ruler
    blocks.before("blockquote", "literal", _literal)
    blocks.at("fence", _fence)
    blocks.before("paragraph", "rows", _table)
    blocks.at("paragraph", _paragraph, {"alt": ["blockquote"]})
    inlines.before("escape", "formula", _formula)
    inlines.at("escape", _escape)
    inlines.at("emphasis", _stars)
    inlines.at("link", _link)
    parser.enable(["blockquote", "list", "heading", "hr", "fence"])
    return parser.enable(["escape", "backticks", "emphasis", "strikethrough", "link"])


PARSER = _parser()
