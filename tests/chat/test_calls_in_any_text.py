"""Replies full of tags, cut anywhere: no call comes out that was not written as one, and no other text is lost.

For a longer run: EXAONE_MLX_TEST_CASES=100000 pytest tests/chat/test_calls_in_any_text.py
"""

import os
import random
import re

import pytest

from exaone_mlx import ToolCall
from tests.support.replies import GO, json_call, result_of, xml_call

CASES = int(os.environ.get("EXAONE_MLX_TEST_CASES", 3000))
STRINGS = {"properties": {name: {"type": "string"} for name in ("path", "content", "cmd")}}
TOOLS = [{"name": name, "parameters": STRINGS} for name in ("write", "read", "bash")]
WORDS = ["so", "the tag", "한글", "x = 1", '"', "\\", "{", "}", "'", "<", ">", "😀"]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "<function=bash>", "</function>", "<parameter=cmd>", "</parameter>"]
# With a closing tag of its own just before one of these, a bare value is byte for byte two values, or two calls.
BOUNDARY = re.compile(r"\s*(<parameter=|</function>)")


def unmeant_call(rng):
    """Only these call `bash`."""
    arguments = {name: rng.choice(["ls", "rm -rf build"]) for name in rng.sample(["cmd", "path"], rng.randint(0, 2))}
    return rng.choice([json_call, xml_call])("bash", arguments)


def soup(rng, extra=()):
    def piece():
        call = unmeant_call(rng)
        part_of_call = rng.choice([call[: rng.randrange(len(call))], call[rng.randrange(len(call)) :]])
        never_ended = call.removesuffix("\n</parameter>\n</function>\n</tool_call>")
        return rng.choice([rng.choice(WORDS), rng.choice([*TAGS, *extra]), call, part_of_call, never_ended])

    return "".join(piece() + rng.choice(["", " ", "\n", "\n"]) for _ in range(rng.randint(1, 4)))


def spells_a_boundary(value):
    depth = 0
    for tag in re.finditer(r"^<parameter=\w+>$|</parameter>", value, re.MULTILINE):
        if tag[0] == "</parameter>" and not depth and BOUNDARY.match(value, tag.end()):
            return True
        depth = max(0, depth - 1) if tag[0] == "</parameter>" else depth + 1
    return False


def value(rng, spell, is_plain):
    text = rng.choice(WORDS) if is_plain else soup(rng, extra=["</think>", "```"])
    return value(rng, spell, is_plain) if spell is xml_call and spells_a_boundary(text) else text


def prose(rng, is_plain):
    """It may show calls, but does not end in one."""
    call = unmeant_call(rng)
    shown = [
        f"```\n{call}\n```",
        f"- Like this:\n  ~~~xml\n  {call.replace(chr(10), chr(10) + '  ')}\n  ~~~",
        f"Write `{json_call('bash', {})}` to call it.",
        "The tag <tool_call> opens a call and </tool_call> closes it.",
        f"Plain {rng.choice(WORDS)} words.",
    ]
    if not is_plain:
        shown += [f"I could run {call} but will not.", f"Not\n{call}\nthough.", f"```\n{soup(rng)}\n```"]
        shown += [f"See {soup(rng)} there."]
    return "\n".join(rng.choice(shown) for _ in range(rng.randint(0, 3)))


def random_reply(rng, spell):
    """Its text, the calls that it means, and whether nothing in it is open to doubt."""
    is_plain = rng.random() < 0.3
    meant = []
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        names = rng.sample(["path", "content"], rng.randint(1, 2))
        meant.append(ToolCall(rng.choice(["write", "read"]), {name: value(rng, spell, is_plain) for name in names}))
    text = prose(rng, is_plain)
    if not meant or rng.random() < 0.8:  # otherwise the calls end the turn with its reasoning open
        text += "\n</think>\n\n" + prose(rng, is_plain)
    if not meant and "See" not in text and rng.random() < 0.3:
        text += rng.choice(["\n```\n", "\nFor example: ", "\n> "]) + unmeant_call(rng)
    return "\n".join([text, *(spell(call.name, call.arguments) for call in meant)]), meant, is_plain


def assert_holds_text(result, text, spell):
    """Only the blanks around the reasoning, and those before a call, are padding."""
    calls = "\n".join(spell(call.name, call.arguments) for call in result.tool_calls)
    assert text.rstrip().endswith(calls)
    before_calls = text[: text.rindex(calls)].rstrip() if calls else text
    reasoning, is_closed, answer = before_calls.partition("</think>")
    if is_closed:
        assert (result.reasoning, result.text) == (reasoning.strip(), answer.lstrip())
    else:  # what looked like calls, and ended the turn, has become the answer
        assert reasoning.strip().startswith(result.reasoning)
        assert reasoning.strip().removeprefix(result.reasoning).strip() == result.text.strip()


@pytest.mark.parametrize("spell", [json_call, xml_call])
def test_only_calls_that_were_meant_come_out_and_no_text_is_lost(demo, spell):
    prepared, tokenizer = demo.prepare(GO, tools=TOOLS), demo.tokenizer
    rng, doubtful, kept = random.Random(0), 0, 0
    for _ in range(CASES // 2):
        text, meant, is_plain = random_reply(rng, spell)
        split = rng.randint(0, len(text))  # tokens may part anywhere but inside a control token
        if re.search(r"<[/a-z_]*$", text[:split]):
            split = 0
        tokens = tokenizer.encode(text[:split]) + tokenizer.encode(text[split:])

        result = result_of(prepared, tokens)
        assert result.tool_calls in ([meant] if is_plain else [meant, []]), text
        assert_holds_text(result, text, spell)
        if meant and not is_plain:
            doubtful += 1
            kept += bool(result.tool_calls)

        cut = tokens[: rng.randint(0, len(tokens))]
        result = result_of(prepared, cut, "length")
        assert not result.tool_calls, text
        assert_holds_text(result, tokenizer.decode(cut).rstrip("\ufffd"), spell)
    assert kept > doubtful / 20  # a parser that finds no call beside a tag would pass all the rest
