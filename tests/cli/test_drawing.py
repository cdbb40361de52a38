"""How the terminal chat draws Markdown."""

import io
import random

import pytest
from rich.console import Console

from exaone_mlx.cli.chat.drawing import LiveMarkdown


def rendered(text, piece=3, width=40, colour=False):
    """What stays on the screen."""
    console = Console(file=io.StringIO(), width=width, force_terminal=False, record=True, color_system="standard")
    answer = LiveMarkdown(console)
    for start in range(0, len(text), piece):
        answer.write(text[start : start + piece])
    answer.finish()
    return "\n".join(line.rstrip() for line in console.export_text(styles=colour).strip("\n").splitlines())


@pytest.mark.parametrize("piece", [1, 1000])
@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('## A **b** *c* `**d**` **"강조"**는', 'A b c **d** "강조"는'),
        ("List<int> 2*3*4 2**3+4**5 __init__", None),
        (r"\(a\) *.py *.md [a](http://b) :smile:", None),
        ("- one two three four five six seven eight", "• one two three four five six seven\n  eight"),
        ("````md\n# **a**\n```\n" + "x " * 30 + "y\n````", None),
        ("| a | b |\n|---|--:|\n| `x|y` | [b]1 |\nend", " a        b\n────────────\n x|y   [b]1\nend"),
        ("|x| is **not** a table", None),
    ],
)
def test_markdown_loses_only_its_marks(text, shown, piece):
    assert rendered(text, piece) == (shown or text)


def test_no_mix_of_marks_hides_a_word():
    marks = [
        "*",
        "**",
        "`",
        "\n```",
        "~~",
        "\n|",
        "|",
        "\n|-|-|\n",
        "\n",
        " ",
        "\t",
        "\\",
        "\n> ",
        "\n- ",
        "\n# ",
        "<",
        "[/",
    ]
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices([*marks, *"xx한한"], k=60))
        shown = rendered(text, width=rng.choice([10, 20, 80]))
        assert (shown.count("x"), shown.count("한")) == (text.count("x"), text.count("한")), text


def test_styles_and_a_string_over_several_lines():
    assert rendered("**a**", colour=True) == "\x1b[1ma\x1b[0m"
    _, _, inside, _, outside = rendered('```python\n"""\nreturn\n"""\nreturn', colour=True).splitlines()
    assert "\x1b[" in inside and "\x1b[" in outside and inside != outside


@pytest.mark.parametrize(
    ("opening", "unit"), [("", "x "), ("", "x"), ("", "- x\n"), ("```\n", "x\n"), ("|a|\n|-|\n", "|x|\n")]
)
def test_a_redraw_does_not_grow_with_the_reply(opening, unit):
    console = Console(file=io.StringIO(), width=80, height=1000, force_terminal=False)
    answer, count = LiveMarkdown(console), 5000 if "\n" not in unit else 250
    answer.write(opening + unit * count)
    redrawn = "".join(segment.text for segment in console.render(answer._live.get_renderable()))
    printed = console.file.getvalue()
    answer.finish()
    assert redrawn.count("x") < count / 2 < printed.count("x") and console.file.getvalue().count("x") == count
