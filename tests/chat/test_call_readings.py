"""The edges of what the parser takes for a call, and how soon it hands text on."""

import pytest

from exaone_mlx import Reasoning, Text, ToolCall
from exaone_mlx.chat.calls import typed
from exaone_mlx.chat.parser import Parser
from tests.support.replies import json_call, xml_call

FIELDS = {"path": {"type": "string"}, "flags": {"type": "object"}, "id": {"type": "string"}}
TOOLS = [{"function": {"name": "other"}}, {"function": {"name": "f", "parameters": {"properties": FIELDS}}}]
CALL = json_call("f", {"path": "a"})


@pytest.fixture
def stream(demo):
    def stream(*parts, thinking=False, tools=TOOLS, stop=(), **options):
        """What comes out after each part, and at the end of the turn: joined text, and then calls."""
        parser = Parser(demo.tokenizer, True, thinking, tools, list(stop), **options)
        outputs = [
            [piece for token in demo.tokenizer.encode(part) if not parser.ended for piece in parser.feed(token)]
            for part in parts
        ]
        return [joined(pieces) for pieces in [*outputs, parser.finish()]]

    return stream


def joined(pieces):
    text = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning | Text))
    return [text] * bool(text) + [piece.arguments for piece in pieces if isinstance(piece, ToolCall)]


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('"arguments": {"flags": {"x": 1, "path": "a"}}}', {"flags": {"x": 1, "path": "a"}}),
        ('"arguments": {"flags": {"x": 1, "y": 2}}', {"flags": {"x": 1, "y": 2}}),
        ('"arguments": {"flags": {"path": "a", "y": 2}}', {"flags": {"path": "a", "y": 2}}),
        ('"arguments": {"flags": {"x": {"y": 1}}}', {"flags": {"x": {"y": 1}}}),
        ('"arguments": {"flags": {"x": {"y": 1, "z": 2}}}', None),
        ('"arguments": {"flags": {"x": 1, "y": 2, "path": "a"}}', None),
        ('"arguments": {"path": "a"', None),
        ('"arguments": "{\\"path\\": \\"a\\"}"}', {"path": "a"}),
        ('"arguments": null}', {}),
        ('"arguments": ["a"]}', None),
        ('"parameters": {"path": "a"}}', {"path": "a"}),
        ('"parameters": {"path": "a"}, "arguments": {"path": "b"}}', None),
        ('"type": "function", "arguments": {"path": "a"}}', {"path": "a"}),
        ('"id": "1", "arguments": {"id": "2"}}', {"id": "2"}),
        ('"arguments": {"path": "a"}, "id": "1"}', None),
        ('"arguments": {"path": "a", "path": "a"}}', {"path": "a"}),
        ('"arguments": {"path": "two\nlines"}}', {"path": "two\nlines"}),
        ('"arguments": {"path": "\\ud83d"}}', None),
        ('"arguments": {"flags": 1e999}}', None),
    ],
)
def test_json_is_a_call_only_if_it_has_one_reading(stream, body, arguments):
    reply = f'<tool_call>{{"name": "f", {body}</tool_call>'
    assert stream(reply) == [[], [reply if arguments is None else arguments]]


@pytest.mark.parametrize(
    ("value", "is_call"),
    [
        ("use <parameter=x> or so", True),
        ("use <parameter=id> or so", False),
        ("use <parameter=id>1</parameter> or so", True),
        ("use <parameter=x>1</parameter>, or so", True),
        ("use <parameter=x>\n</parameter>\nor so", False),
        ("use </parameter> to end it", True),
        ("use </parameter>, then", False),
        ("a\n</parameter> b", False),
        ("use <parameter=x>, as in\n<parameter=y>\n1\n</parameter>\nand so on", True),
        ("a\n<parameter=y>\nuse <parameter=x> here\n</parameter>\nand so on", False),
    ],
)
def test_an_xml_value_may_mention_a_tag_where_no_real_one_could_stand(stream, value, is_call):
    reply = xml_call("f", {"path": value})
    assert stream(reply) == [[], [{"path": value} if is_call else reply]]


def test_a_bare_value_is_typed_by_its_schema():
    assert [typed("True", types) for types in ({"boolean"}, {"string"}, set())] == [True, "True", True]
    assert [typed("null", types) for types in ({"string", "null"}, {"string"})] == [None, "null"]
    assert typed("many", {"integer"}) == "many"


def test_a_call_is_read_when_each_character_is_a_token(stream):
    for call in (CALL, xml_call("f", {"path": "a"})):
        body = call.removeprefix("<tool_call>").removesuffix("</tool_call>").strip()
        *during, last = stream("<tool_call>", *body, "</tool_call>")
        assert not any(during) and last == [{"path": "a"}]


def test_text_is_kept_back_only_while_it_may_be_a_call(stream):
    assert stream("<tool_call>", "<", "b", " c") == [[], [], ["<tool_call><b"], [" c"], []]
    assert stream("<tool_call>", "x", "{") == [[], ["<tool_call>x"], ["{"], []]
    assert stream(CALL, "\n", "no") == [[], [], [f"{CALL}\nno"], []]


def test_text_is_kept_back_only_while_it_may_be_a_stop_string_or_padding(stream):
    assert stream("xa", "b", "d ", "abc", tools=[], stop=["abc"]) == [["x"], [], ["abd "], [], []]
    assert stream("a ", "b ") == [["a"], [" b"], [" "]]
    assert stream("xabc", stop=["bc", "abc"]) == [["x"], []]


def test_a_forced_call_comes_out_as_it_closes_and_one_call_means_the_first(stream):
    first, second = {"path": "a"}, {"path": "b"}
    parts = CALL, "\n", json_call("f", second)
    assert stream(*parts, calls_only=True) == [[first], [], [second], []]
    assert stream(*parts, calls_only=True, one_call=True) == [[first], [], [], []]
    assert stream(*parts, one_call=True) == [[], [], [], [first]]


def test_an_answer_that_is_held_to_a_format_keeps_its_own_blanks(stream):
    parts = "\nhm\n</think>", "\n", "\n\n a"
    assert stream(*parts, thinking=True, exact_answer=True) == [["hm"], [], ["\n a"], []]
    assert stream(*parts, thinking=True) == [["hm"], [], ["a"], []]
    assert stream(" b", thinking=True, begun="a") == [[" b"], []]
