"""The parse of a reply's Markdown, as the terminal draws it and as the server gives it to the page."""

import io
import json
import random

import pytest
from rich.console import Console

from exaone_mlx.chat.markdown import State, parse
from exaone_mlx.cli.chat.drawing import LiveMarkdown
from tools.rigs.servers import serving

MARKS = [
    *["*", "**", "`", "~~", "|", "\\", "$", "$$", "\\[", "\\]", "<", "[/", " ", "  ", "\t", "> ", "- ", "1. ", "```"],
    *["\n", "\r\n", "\n\n", "\n```", "\n|", "\n|-|-|\n", "\n|a|b|\n|-|-|\n", "\n> ", "\n- ", "\n  - ", "\n1. "],
    *["\n   ", "\n# ", "\n\\[\n", "\n---", "x", "x", "한", "한"],
]
AS_WRITTEN = [
    "\\[\nf(x) = x^2\n- 3x\n+ 2\n\\]",
    "So $$\nf(x) = x^2\n- 3x\n> 2\n$$ holds",
    "$\na\n- b\n$",
    "$$\na\n\n- b *c* d\n$$",
    "\\begin{align}\na\n- b\n\\end{align}",
    "\\[\nan unfinished *x* y\n- 3x",
    "\\[\n" + "- 3x *y* z\n" * 300 + "\\]",
    r"$\|v\|$, $a *b* c$, $ a^2 *b* c $ and \(x *y* z\)",
    r"unfinished \(a *b* c",
    r"unfinished $a^2 *b* c",
    "src/*/a/*.py src/**/a/**/b **/*.py *.py *.md test_*.py *_test.py",
    "__init__.py _private_ a*b*c 2*3*4 가로*세로*높이 (a)*(b)*(c) 2**3+4**5 (a)**2+(b)**2",
    "f(*args, **kwargs) and g(*args, **kwargs), int *a, *b",
    r"C:\dir\_x C:\dir\*.py \\host\share\$x\#1\[id\]",
    "List<int> <b>&amp;</b> :smile: handlers[0](event) f[0]() [a](javascript:void(0))",
    "[a]: http://b\ntitle\n=====",
    "def f():\n    return 1",
    "42.",
    "2024. 1. 5.\n2024. 4. 5.",
    ">= 5 is fine",
    "````md\n# **a**\n```\n" + "x " * 60 + "y\n````",
]


def test_a_pattern_or_a_sum_is_no_formula_or_list():
    lines = lines_of([r"sed 's/\(a\)\(b\)/\2\1/' ${x}_$y. Price: 5$-10$", "\n- 45\n+ 3"])
    assert len(lines) == 3 and not any(line.parents or span.tex for line in lines for span in line.spans)


def pieces_of(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def lines_of(pieces):
    lines, state = [], State()
    for piece in pieces:
        parsed = parse(piece, state)
        lines += parsed.finished
        state = parsed.state
    return lines + parsed.open


def rendered(text, piece=3, width=100, colour=False):
    """What stays on the screen."""
    console = Console(file=io.StringIO(), width=width, force_terminal=False, record=True, color_system="standard")
    answer = LiveMarkdown(console)
    for part in pieces_of(text, piece):
        answer.write(part)
    answer.finish()
    return "\n".join(line.rstrip() for line in console.export_text(styles=colour).strip("\n").splitlines())


@pytest.mark.parametrize("text", AS_WRITTEN, ids=lambda text: text[:30])
def test_formulas_paths_and_code_stay_as_written(text):
    assert rendered(text, 1) == rendered(text, 10_000) == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('## A **b** *c* `**d**` ~~e~~ **"강조"**는', 'A b c **d** e "강조"는'),
        (
            "**참고:**3번 API**키**를 **(굵게)**는 これは**「重要」**です *강조*는",
            "참고:3번 API키를 (굵게)는 これは「重要」です 강조는",
        ),
        ("**a**/**b** ***c*** **d *e***, **.env**", "a/b c d e, .env"),
        (r"$5 and **$10**, \$7 or $HOME/$USER **x**", "$5 and $10, $7 or $HOME/$USER x"),
        ("[a **b**](http://c) [](http://d)", "a b (http://c) http://d"),
        ("- " + "word " * 20, "• " + "word " * 18 + "word\n  word"),
        ("1. a\n1. b\n   - c\n\n1. d\n7. e", "1. a\n2. b\n   • c\n\n3. d\n7. e"),
        ("> - a\n>   b\n> - c\nd", "▌ • a\n▌   b\n▌ • c\nd"),
        ("1. ```sh\n   ls\n   ```\n1. **b**", "1. ```sh\nls\n   ```\n2. b"),
        ("- a\n  ```\nif x:\n  y\n```\n**b**", "• a\n  ```\nif x:\n  y\n  ```\nb"),
        ("| a | b |\n|---|--:|\n| `x|y` | [b]1 |\nend", " a        b\n────────────\n x|y   [b]1\nend"),
        ("a | b\n-|-\n$|x|$ | $\\|v\\|$", " a       b\n─────────────────\n $|x|$   $\\|v\\|$"),
        ("|x| is **not** a table", "|x| is not a table"),
    ],
)
def test_markdown_loses_only_its_marks(text, shown):
    assert rendered(text, 1) == rendered(text, 1000) == shown


def test_the_lines_do_not_depend_on_where_the_reply_is_cut():
    rng = random.Random(0)
    for _ in range(200):
        parts = rng.choices([*MARKS, "word " * 250], k=25)
        pieces = [piece for part in parts for piece in pieces_of(part, 1 if part in MARKS else 300)]
        assert lines_of(pieces) == lines_of(["".join(parts)]), parts


def test_no_mix_of_marks_hides_a_word():
    rng = random.Random(0)
    for text in ["> - " * 100 + "x", *("".join(rng.choices(MARKS, k=60)) for _ in range(100))]:
        shown = rendered(text, width=rng.choice([10, 20, 80]))
        assert (shown.count("x"), shown.count("한")) == (text.count("x"), text.count("한")), text


def test_styles_and_a_string_over_several_lines():
    assert rendered("**a**", colour=True) == "\x1b[1ma\x1b[0m"
    _, _, inside, _, outside = rendered('```python\n"""\nreturn\n"""\nreturn', colour=True).splitlines()
    assert "\x1b[" in inside and "\x1b[" in outside and inside != outside


@pytest.mark.parametrize("opening", ["", "```\n", "|a|\n|-|\n", "$$\n", "- a\n  - ```\n"])
@pytest.mark.parametrize("unit", ["x ", "x", "1. x\n", "    - x\n", "> x\n", "|x|\n"])
def test_an_update_does_not_grow_with_the_reply(opening, unit):
    text = opening + (unit if "\n" not in unit else unit.replace("x", "x" * 20)) * (8000 if "\n" not in unit else 400)
    state = parse(text + "\n" * 3000, State()).state
    assert len(state.context + state.source) < 2100

    console = Console(file=io.StringIO(), width=80, height=1000, force_terminal=False)
    answer = LiveMarkdown(console)
    answer.write(text)
    redrawn = "".join(segment.text for segment in console.render(answer._live.get_renderable()))
    answer.finish()
    assert redrawn.count("x") <= 2000 and console.file.getvalue().count("x") == text.count("x")


@pytest.fixture(scope="module")
def server():
    with serving("--api-key", "secret") as server:
        yield server


def post(server, body, **headers):
    return server.call("/markdown", body, **{"x_api_key": "secret"} | headers)


def typeset(server, text):
    status, parsed = post(server, {"text": text})
    assert status == 200
    return [span["text"] for line in parsed["open"] for span in line["spans"] if span.get("math")]


def test_only_formulas_are_typeset_and_only_faithfully(server):
    formulas = ["$x^2$", "$ x $", r"\(\sin x\)", r"\[\boxed{5\%}\]", r"$$\text{if it is} 1$$", "$2$"]
    assert typeset(server, "는 ".join(formulas)) == formulas
    for text in (
        "$5 and $10, US$5 or 5$, $5-$10, $HOME/$USER, ${a}${b}, 5 $ and 10 $, $5 for ten or 10$",
        r"$5% + x$ $\unknown{x}$ $\frac{1}$ $$a \\ b$$ $\eqref{a}$ $\def\a{\a\a}\a$ $$ $$ \(x",
        "$" + "{" * 900 + "x" + "}" * 900 + "$",
        "$" + "{" * 1900 + "$",
    ):
        assert typeset(server, text) == []


def test_the_route_has_the_access_rules_and_its_own_limits_and_logs_only_refusals(server):
    body = {"text": "a"}
    assert post(server, body, x_api_key="wrong")[0] == 401
    assert post(server, body, Origin="http://other.example")[0] == 403
    assert post(server, body, Origin=server.url)[0] == 200
    for bad in ({}, {"text": 1}, {"text": "\ud800"}, {"text": "", "state": {"parents": [1]}}):
        assert post(server, bad)[0] == 400
    for large in ({"text": "a" * 16_001}, {"text": "", "state": {"source": "a" * 16_001}}, {"other": "a" * 2**17}):
        assert post(server, large)[0] == 413
    odd_state = {"context": "\0\n1. x\n1. x", "parents": ["²."], "source": "1. a\n"}
    assert "b" in json.dumps(post(server, {"text": "1. b", "state": odd_state})[1]["open"][0]["spans"])
    assert "/markdown 413" in server.log.read_text() and "/markdown 200" not in server.log.read_text()
