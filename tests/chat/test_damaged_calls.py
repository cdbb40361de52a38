"""A call is what the model meant, or it is not a call."""

import json
import random
import re

import pytest

from exaone_mlx import ToolCall
from tests.support.replies import GO, json_call, result_of, xml_call

STRING = {"type": "string"}
FIELDS = {"path": STRING, "n": {"type": "integer"}, "flags": {"type": "object"}, "text": STRING}
TOOLS = [{"name": "write", "parameters": {"properties": FIELDS}}, {"name": "next"}, {"name": "rm"}]
NEXT = ToolCall("next", {"path": "b"})
WORDS = ["a.txt", "hello", "한글", "two words", "x = 1\ny = 2", 'say "hi"', "{x}", "C:\\", "<b>", ""]
# What holds a call together. Damage to the text of a name or a value is beyond any parser's knowing.
STRUCTURE = {
    json_call: re.compile(r'</?tool_call>|(?<!\\)"|(?<!x)}|{(?!x)|[:,](?= )'),
    xml_call: re.compile(r"</?tool_call>|</function>|</parameter>|<(?:function|parameter)=\w+>"),
}


@pytest.fixture(scope="module")
def read(demo):
    prepared = demo.prompter.prepare(GO, {"tools": TOOLS, "thinking": False})
    return lambda text, reason="stop": result_of(prepared, demo.tokenizer.encode(text), reason)


def random_arguments(rng):
    flags = rng.choice([{}, {"x": 1}, {"x": 1, "y": 2}, {"x": {"y": 1}, "z": 2}])
    values = {"path": rng.choice(WORDS), "n": rng.randrange(100), "flags": flags, "text": rng.choice(WORDS)}
    return {name: values[name] for name in rng.sample(list(values), rng.randint(1, 4))}


def damaged(rng, spell, text):
    """One piece of structure is lost, doubled or misspelled, or a quote strays in beside it."""
    place = rng.choice(list(STRUCTURE[spell].finditer(text)))
    piece = place[0]
    changes = ["", piece * 2]
    if spell is json_call:
        changes += [piece + '"']
    elif "tool_call" not in piece:
        changes += [piece[1:], piece[:-1], piece.replace("e", "", 1) if "parameter" in piece else ""]
    return text[: place.start()] + rng.choice(changes) + text[place.end() :]


@pytest.mark.parametrize("spell", [json_call, xml_call])
def test_damage_never_changes_a_call_or_lets_the_next_run_alone(read, spell):
    rng, kept = random.Random(0), 0
    for _ in range(2000):
        meant = ToolCall("write", random_arguments(rng))
        whole = spell(meant.name, meant.arguments)
        assert read(whole).tool_calls == [meant]
        reply = damaged(rng, spell, whole) + "\n" + spell(NEXT.name, NEXT.arguments)
        result = read(reply)
        assert result.tool_calls == [meant, NEXT] or (result.tool_calls, result.text) == ([], reply), reply
        kept += meant in result.tool_calls
    assert kept < 1000


@pytest.mark.parametrize("spell", [json_call, xml_call])
def test_a_call_cut_by_max_tokens_is_never_repaired(read, spell):
    whole = spell("write", {"path": "a", "flags": {"x": 1}, "text": "b"})
    for cut in range(len(whole)):
        result = read(whole[:cut], "length")
        assert (result.tool_calls, result.finish_reason) == ([], "length")


def test_a_call_closed_without_its_last_brace(read):
    result = read('<tool_call>{"name": "write", "arguments": {"path": "a"}</tool_call>')
    assert (result.tool_calls, result.text) == ([ToolCall("write", {"path": "a"})], "")
    assert not read('<tool_call>{"name": "write", "arguments": {"path": "a"}').tool_calls


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "write", "arguments": {"flags": {"x": 1, "path": "a"}}',
        '{"name": "write", "arguments": {"path": "a"}, "text": "b"}',
        '{"name": "write", "path": "a"}',
        '{"name": "write", "arguments": {"path": "a", "path": "b"}}',
        '{"name": "write", "arguments": {"text": "5" tall"}}',
    ],
)
def test_a_call_with_two_readings_is_text_and_so_is_the_next(read, body):
    reply = f"<tool_call>{body}</tool_call>\n{json_call(NEXT.name, NEXT.arguments)}"
    assert (read(reply).tool_calls, read(reply).text) == ([], reply)


@pytest.mark.parametrize("spell", [json_call, xml_call])
def test_a_call_quoted_in_a_value_is_never_run(read, spell):
    quoted = spell("rm", {"path": "/"})
    once = {"text": f"For example:\n{quoted}\nand so on"}
    assert read(spell("write", once)).tool_calls == [ToolCall("write", once)]
    twice = spell("write", {"text": f"{quoted}\n{quoted}\n{quoted}"})
    for cut in range(len(twice) + 1):
        assert "rm" not in [call.name for call in read(twice[:cut]).tool_calls], json.dumps(twice[:cut])


@pytest.mark.parametrize("spell", [json_call, xml_call])
@pytest.mark.parametrize("between", ["", "\n"])
def test_json_calls_quoted_one_after_another_are_never_run(read, spell, between):
    arguments = {"text": between.join([json_call("rm", {"path": "/"})] * 3)}
    result = read(spell("write", arguments))
    assert (result.tool_calls, result.text) == ([ToolCall("write", arguments)], "")
