"""Schemas, patterns, choices and strict tools: "stop" means that they were met."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from exaone_mlx import InputError
from exaone_mlx.chat.grammar.dialects import ZOD_EMAIL
from exaone_mlx.chat.prompter import Prompter
from exaone_mlx.checkpoint.hub.download import download
from exaone_mlx.engine import constraint
from exaone_mlx.engine.request import Request
from tests.support.replies import GO, allows, json_call, random_result, result_of, xml_call

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
QUESTION = [{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}]


@pytest.fixture(scope="module", params=["json", "xml"])
def prompter(request, demo, second_folder):
    return demo.prompter if request.param == "json" else Prompter(download(second_folder))


def spelled(prompter, arguments, name="f"):
    return (xml_call if prompter.template.xml_calls else json_call)(name, arguments)


def holding(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def for_answer(prompter, schema):
    return prompter.prepare(GO, {"json_schema": schema, "thinking": False})


def for_call(prompter, schema, strict=True, choice="required"):
    tools = [{"name": "f", "parameters": schema, "strict": strict}]
    return prompter.prepare(GO, {"tools": tools, "tool_choice": choice, "thinking": False})


LEAVES = [
    *({"type": name} for name in ("string", "integer", "number", "boolean", "null")),
    {},
    {"type": ["string", "null"], "maxLength": 3},
    {"type": ["string", "integer"], "minimum": 50},
    {"type": ["string", "array"], "minItems": 1},
    {"type": "string", "minLength": 1, "maxLength": 500},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}$"},
    {"type": "string", "pattern": "7"},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 40, "multipleOf": 3},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    {"enum": ["7", "a b", None, 7, True]},
    {"const": "한"},
    {"$ref": "#/$defs/shared"},
    {"type": "object", "propertyNames": {"enum": ["k", "l"]}, "additionalProperties": INTEGER},
    {"type": "object", "propertyNames": {"pattern": "^k+$"}, "additionalProperties": INTEGER},
    {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
    {"oneOf": [INTEGER, {"type": "number"}]},
    {"oneOf": [holding(tag={"const": "a"}), holding(tag={"enum": ["a", "b"]})]},
    {"type": "boolean", "not": {"const": True}},
]


def random_schema(rng, depth):
    kind = rng.choice(["leaf", "leaf", "object", "array", "anyOf", "oneOf"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(LEAVES)
    if kind == "object":
        return random_object(rng, depth)
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth - 1), "minItems": rng.randint(0, 2), "maxItems": 3}
    return {kind: [random_schema(rng, depth - 1) for _ in range(2)]}


def random_object(rng, depth):
    fields = {name: random_schema(rng, depth - 1) for name in rng.sample("abcd", rng.randint(1, 3))}
    return holding(**fields) | {"required": [name for name in fields if rng.random() < 0.7]}


def test_no_finished_reply_breaks_its_schema(prompter):
    rng, finished, refused = random.Random(0), 0, 0
    for trial in range(300):
        schema = random_object(rng, 2) | {"$defs": {"shared": rng.choice(LEAVES[:10])}}
        as_answer = trial % 4 == 0
        try:
            prepared = for_answer(prompter, schema) if as_answer else for_call(prompter, schema)
        except InputError:
            refused += 1
            continue
        try:
            result = random_result(prompter, prepared, rng)
        except InputError as error:
            assert "no one reading" in str(error)  # a number beyond a float, or a repeated key
            continue
        values = [call.arguments for call in result.tool_calls]
        if result.finish_reason == "stop":
            assert as_answer
            values = [json.loads(result.text)]
        for value in values:
            jsonschema.validate(value, schema)
        finished += bool(values)
    assert finished > 100 and refused > 10


class Colour(enum.Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    name: str = Field(min_length=1)
    children: list["Tree"] = []


class Everything(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    counts: dict[Colour, int]
    pair: tuple[int, str]
    path: pathlib.Path
    price: decimal.Decimal = Field(max_digits=5, decimal_places=2)
    day: datetime.date
    id: uuid.UUID
    colour: Colour | None
    tree: Tree


TREE = {"name": "a", "children": [{"name": "b", "children": []}]}
EVERYTHING = {"pet": {"kind": "dog"}, "counts": {"red": 1}, "pair": [1, "a"], "path": "a/b", "price": 1.5}
EVERYTHING |= {"day": "2020-01-02", "id": str(uuid.UUID(int=1)), "colour": None, "tree": TREE}
ZOD = holding(
    email={"type": "string", "format": "email", "pattern": ZOD_EMAIL},
    record={"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
    count={"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
    again={"$ref": "#/properties/record"},
    maybe={"anyOf": [{"not": {}}, STRING]},
) | {"$schema": "http://json-schema.org/draft-07/schema#"}
FROM_ZOD = {"email": "a.b@c.org", "record": {"k": 1}, "count": 3, "again": {}, "maybe": "x"}


@pytest.mark.parametrize(
    ("schema", "value", "mistakes"),
    [
        (Everything.model_json_schema(), EVERYTHING, {"pet": {}, "counts": {"blue": 1}, "day": "x", "colour": "x"}),
        (Tree.model_json_schema(), TREE, {"name": "", "children": [{}]}),
        (ZOD, FROM_ZOD, {"email": "a..b@c.org", "again": {"k": "v"}}),
    ],
)
def test_schemas_as_pydantic_and_zod_write_them(prompter, schema, value, mistakes):
    answer, call = for_answer(prompter, schema), for_call(prompter, schema)
    assert allows(prompter, answer, json.dumps(value))
    assert allows(prompter, call, spelled(prompter, value))
    assert result_of(call, prompter.tokenizer.encode(spelled(prompter, value))).tool_calls[0].arguments == value
    for name, wrong in mistakes.items():
        assert not allows(prompter, answer, json.dumps(value | {name: wrong}))
        assert not allows(prompter, call, spelled(prompter, value | {name: wrong}))


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ({"type": "array", "uniqueItems": True}, [1], "uniqueItems"),
        ({"type": "object", "propertyNames": {"maxLength": 3}}, {}, "propertyNames"),
        ({"type": "integer", "not": {"const": 0}}, 1, "not"),
        ({"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 5}}, 1, "if"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "oneOf"),
        (STRING | {"format": "path", "pattern": "^(?!/).*$"}, "a", "look-around"),
        (STRING | {"pattern": r"^(\S+\s*){10,100}$", "minLength": 50, "maxLength": 500}, "a " * 30, "too many"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(prompter, field, value, named):
    schema = holding(v=field, n=INTEGER)
    for prepare in (for_answer, for_call):
        with pytest.raises(InputError, match=named):
            prepare(prompter, schema)
    lenient = for_call(prompter, schema, strict=False)
    assert allows(prompter, lenient, spelled(prompter, {"v": value, "n": 1}))
    assert not allows(prompter, lenient, spelled(prompter, {"v": value, "n": "x"}))


def test_a_broken_schema_frees_only_its_own_tool(prompter):
    tools = [{"name": "f", "parameters": holding(n=INTEGER)}, {"name": "g", "parameters": holding(n={"type": "?"})}]
    prepared = prompter.prepare(GO, {"tools": tools, "tool_choice": "required", "thinking": False})
    assert allows(prompter, prepared, spelled(prompter, {"n": "x"}, "g"))
    assert not allows(prompter, prepared, spelled(prompter, {"n": "x"}))


def test_a_strict_tool_is_held_to_its_schema_under_auto(prompter):
    strict = {"type": "function", "function": {"name": "f", "parameters": holding(n=INTEGER), "strict": True}}
    other = {"name": "g", "parameters": holding(n=INTEGER)}
    prepared = prompter.prepare(GO, {"tools": [strict, other]})
    good, bad, free = (spelled(prompter, {"n": n}, name) for n, name in ((1, "f"), ("x", "f"), ("x", "g")))
    for answer in ("Just text.", good, f"First:\n{good}\n{free}\nDone."):
        assert allows(prompter, prepared, f"hm\n</think>\n\n{answer}")
    assert not allows(prompter, prepared, f"hm\n</think>\n\n{bad}")
    assert prompter.prepare(GO, {"tools": [other]}).request.grammar is None


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called(prompter, mode):
    tools = [{"name": name, "parameters": holding(n=INTEGER)} for name in ("f", "f2", "g")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [{"function": {"name": "f"}}]}}
    prepared = prompter.prepare(GO, {"tools": tools, "tool_choice": choice})
    assert prepared.request.prompt == prompter.prepare(GO, {"tools": tools}).request.prompt
    for name in ("f", "f2", "g"):
        call = spelled(prompter, {"n": 1}, name)
        assert allows(prompter, prepared, f"hm\n</think>\n\n{call}") == (name == "f")
        assert not allows(prompter, prepared, f"hm\n{call}")


def nested(levels, innermost):
    for _ in range(levels):
        innermost = {"type": "array", "items": innermost}
    return innermost


def chain(length, levels=1):
    links = {f"d{i}": nested(levels, {"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return holding(v={"$ref": "#/$defs/d0"}) | {"$defs": links | {f"d{length}": INTEGER}}


def wide(count):
    return {"type": "object", "properties": {f"p{i}": INTEGER for i in range(count)}}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (chain(1000), "500 different"),
        (wide(10_000), "1000 properties"),
        (holding(v=nested(5000, STRING)), "64 deep"),
        (holding(v={"enum": list(range(10**6))}), "20000 values"),
        (holding(v={"const": "a" * 2**21}), "1048576 characters"),
    ],
)
def test_limits(demo, schema, limit):
    with pytest.raises(InputError, match=limit):
        for_answer(demo.prompter, schema)


def test_the_deepest_and_widest_schemas_within_the_limits(demo):
    assert allows(demo.prompter, for_answer(demo.prompter, chain(490, levels=19)), '{"v": [[]]}')
    for count in (520, 1000):
        assert allows(demo.prompter, for_answer(demo.prompter, wide(count)), '{"p1": 1, "p519": 2}')


def test_a_grammar_is_compiled_once_and_travels_as_text(demo, monkeypatch):
    options = {"choice": ["once", "only"], "thinking": False}
    request = demo.prompter.prepare(GO, options).request
    sent = Request.from_json(json.loads(json.dumps(request.to_json())))
    elsewhere = constraint.Constraint(demo.tokenizer.grammar_vocabulary, sent.grammar)
    assert elsewhere.matcher.consume_tokens(demo.tokenizer.encode("once"))
    monkeypatch.delattr(constraint, "compile_matcher")
    assert all(demo.chat(GO, **options).text in options["choice"] for _ in range(2))


@pytest.mark.parametrize("thinking", [{"thinking": False}, {"thinking_budget": 4}])
def test_regex_and_choice(demo, thinking):
    options = {"seed": 0, "ignore_eos": True, **thinking}
    result = demo.chat(QUESTION, regex=r"\n \d/[가-힣]{2} ", **options)
    assert re.fullmatch(r"\n \d/[가-힣]{2} ", result.text) and result.finish_reason == "stop"
    for only in (' "a.b" ', "<think>", "<|endofturn|>"):
        assert demo.chat(QUESTION, choice=[only], **options).text == only


def test_a_stop_string_that_cuts_a_format_short_is_not_a_stop(demo):
    result = demo.chat(GO, choice=["one, two"], stop=",", thinking=False)
    assert (result.text, result.finish_reason, result.stop_string) == ("one", "length", ",")


def test_a_forced_call_that_does_not_parse_is_an_error(demo):
    prepared = for_call(demo.prompter, holding(n={"type": "number"}))
    reply = '<tool_call>{"name": "f", "arguments": {"n": 1e999}}</tool_call>'
    assert allows(demo.prompter, prepared, reply)
    with pytest.raises(InputError, match="cannot follow"):
        result_of(prepared, demo.tokenizer.encode(reply))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": [{"name": "f", "parameters": []}], "tool_choice": "required"}, "parameters"),
        ({"json_schema": {"$ref": "#"}}, "no value can satisfy it"),
        ({"json_schema": {"enum": {1, 2}}}, "not JSON"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({"choice": "yes"}, "list"),
        ({"choice": ["\ud83d"]}, "Unicode"),
    ],
)
def test_bad_constraints(demo, options, named):
    with pytest.raises(InputError, match=named):
        demo.prompter.prepare(GO, options)


LOOP = {"$ref": "#/$defs/loop"}


@pytest.mark.parametrize("loop", [LOOP, holding(next=LOOP), {"type": "array", "minItems": 1, "items": LOOP}])
def test_an_endless_reference_is_refused_before_the_reply(prompter, loop):
    definitions = {"$defs": {"loop": loop}}
    for prepare in (for_answer, for_call):
        with pytest.raises(InputError, match="no value can satisfy it"):
            prepare(prompter, holding(v=LOOP) | definitions)
    avoidable = for_answer(prompter, holding(v={"anyOf": [LOOP, INTEGER]}) | definitions)
    assert allows(prompter, avoidable, '{"v": 1}')


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-31"),
        ("duration", "P1DT2H", "PT"),
        ("email", "a.b+c@d-e.org", "a b@c.org"),
        ("hostname", "a-b.org", "-a.org"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uri", "https://a.org/b%20c?d=1#e", "a.org"),
    ],
)
def test_formats_hold_in_both_kinds_of_call(prompter, name, good, bad):
    call = for_call(prompter, holding(v=STRING | {"format": name}))
    assert allows(prompter, call, spelled(prompter, {"v": good}))
    assert not allows(prompter, call, spelled(prompter, {"v": bad}))


def test_a_strict_record_of_bare_parameters_is_refused_not_emptied(second_folder):
    prompter = Prompter(download(second_folder))
    with pytest.raises(InputError, match="additionalProperties"):
        for_call(prompter, {"type": "object", "additionalProperties": INTEGER})
    anything = for_call(prompter, {"type": "object", "additionalProperties": True})
    assert allows(prompter, anything, xml_call("f", {"a": 1}))


def test_a_bare_string_cannot_pass_for_a_value_that_breaks_the_rules(second_folder):
    prompter = Prompter(download(second_folder))
    call = for_call(prompter, holding(v={"type": ["string", "integer"], "minimum": 50}))
    assert all(allows(prompter, call, xml_call("f", {"v": value})) for value in (70, "seven"))
    assert not allows(prompter, call, xml_call("f", {"v": 7}))
