"""Fields that clients bring from other servers are honoured or refused, on every route."""

import json
import re
from typing import NamedTuple

import pytest

from tests.questions import ANSWER, QUESTION
from tools.servers import Server, serving

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"const": "sure"}
OURS = ["chat", "responses", "messages"]
CONVERSATIONS = [*OURS, "mlx-lm chat"]
PLAIN = ["text", "mlx-lm text"]


class Reply(NamedTuple):
    reasoning: str
    text: str
    tokens: int


class Route(NamedTuple):
    server: Server
    path: str

    def call(self, **fields):
        messages = [{"role": "user", "content": QUESTION}]
        prompt = {RESPONSES: {"input": QUESTION}, TEXT: {"prompt": QUESTION}}.get(self.path, {"messages": messages})
        return self.server.call(self.path, prompt | {"max_tokens": 70, "max_output_tokens": 70} | fields)

    def ask(self, **fields):
        status, body = self.call(**fields)
        assert status == 200, body
        if self.path == RESPONSES:
            texts = {item["type"]: item["content"][0]["text"] for item in body["output"]}
            return Reply(texts.get("reasoning", ""), texts.get("message", ""), body["usage"]["output_tokens"])
        if self.path == MESSAGES:
            texts = {block["type"]: block[block["type"]] for block in body["content"]}
            return Reply(texts.get("thinking", ""), texts.get("text", ""), body["usage"]["output_tokens"])
        (choice,) = body["choices"]
        message = choice.get("message") or {"content": choice["text"]}
        return Reply(message.get("reasoning", ""), message.get("content") or "", body["usage"]["completion_tokens"])

    def refusal(self, **fields):
        status, body = self.call(**fields)
        assert status == 400
        return str(body["error"])


@pytest.fixture(scope="module")
def routes():
    with serving("--temp", 0) as ours, serving("--temp", 0, module=["exaone_mlx.mlx_lm_server"]) as mlx_lm:
        yield {
            "chat": Route(ours, CHAT),
            "text": Route(ours, TEXT),
            "responses": Route(ours, RESPONSES),
            "messages": Route(ours, MESSAGES),
            "mlx-lm chat": Route(mlx_lm, CHAT),
            "mlx-lm text": Route(mlx_lm, TEXT),
        }


@pytest.fixture
def route(routes, request):
    return routes[request.param]


def on(names):
    return pytest.mark.parametrize("route", names, indirect=True)


@on(CONVERSATIONS)
@pytest.mark.parametrize("wanted", [False, True])
def test_thinking_switches(route, wanted):
    whole = route.ask(enable_thinking=wanted)
    assert (bool(whole.reasoning), whole.text) == (wanted, ANSWER)
    effort = "high" if wanted else "none"
    for fields in (
        *({name: wanted} for name in ("enable_thinking", "think", "thinking", "reasoning")),
        {"thinking": {"type": "enabled" if wanted else "disabled"}},
        {"reasoning": {"enabled": wanted}},
        {"reasoning": {"effort": effort}},
        {"reasoning_effort": effort},
        {"think": effort},
        {"chat_template_kwargs": {"enable_thinking": wanted}},
        {"enable_thinking": wanted, "reasoning_effort": "high"},
    ):
        start = route.ask(max_tokens=3, max_output_tokens=3, **fields)
        assert (bool(start.reasoning), bool(start.text)) == (wanted, not wanted), fields
        assert whole.reasoning.startswith(start.reasoning) and ANSWER.startswith(start.text), fields


@on(CONVERSATIONS)
def test_a_budget_wins_over_an_effort(route, demo):
    expected = demo.chat([{"role": "user", "content": QUESTION}], temperature=0, thinking_budget=3).reasoning
    for fields in ({"thinking_budget": 3}, {"reasoning": {"max_tokens": 3}}, {"thinking": {"budget_tokens": 3}}):
        assert route.ask(reasoning_effort="low", **fields).reasoning == expected


@on(CONVERSATIONS + PLAIN)
def test_ignore_eos(route):
    assert route.ask().tokens < 70 == route.ask(ignore_eos=True).tokens


@on([*OURS, "text"])
def test_schemas(route):
    for fields in (
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA), "ignore_eos": True},
        {"json_schema": SCHEMA},
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"output_format": {"type": "json_schema", "schema": SCHEMA}},
    ):
        assert json.loads(route.ask(**fields).text) == "sure"
    assert "response_format and guided_json" in route.refusal(
        guided_json=SCHEMA, response_format={"type": "json_object"}
    )


@on([*OURS, "text"])
def test_a_regex_or_a_choice(route):
    for option, value, answers in (("regex", "ye[sp]", {"yes", "yep"}), ("choice", ["up", "down"], {"up", "down"})):
        for fields in ({option: value}, {f"guided_{option}": value}, {"structured_outputs": {option: value}}):
            assert route.ask(**fields).text in answers
    assert "guided_regex and guided_choice" in route.refusal(guided_regex="a", guided_choice=["a"])


@on(CONVERSATIONS)
def test_a_last_assistant_message_is_continued(route):
    begun = "3.9 is bigger"
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": begun}]
    switch = {} if route.path == MESSAGES else {"continue_final_message": True, "add_generation_prompt": False}
    assert begun + route.ask(messages=messages, input=messages, **switch).text == ANSWER


@on(CONVERSATIONS)
def test_options_go_by_their_own_names_on_every_route(route):
    assert route.ask(stop="than").text == "3.9 is bigger "
    assert not route.ask(template_args={"enable_thinking": False}, thinking_budget=5).reasoning
    assert route.ask(logit_bias={"53": -100}).tokens == 70  # the end of the turn


@on(OURS)
def test_a_strict_tool_is_held_to_its_schema(route):
    def sides(strict):
        schema = {"type": "object", "properties": {"max_num": {"const": 12345}}, "required": ["max_num"]}
        function = {"name": "roll_dice", "strict": strict}
        tool = {
            CHAT: {"type": "function", "function": function | {"parameters": schema}},
            RESPONSES: {"type": "function", "parameters": schema} | function,
            MESSAGES: function | {"input_schema": schema},
        }[route.path]
        messages = [{"role": "user", "content": "Roll a D20 twice and sum the results."}]
        status, body = route.call(messages=messages, input=messages, tools=[tool], thinking=False)
        assert status == 200
        body.pop("tools", None)
        return set(re.findall(r"max_num\W+(\d+)", json.dumps(body)))

    assert (sides(strict=False), sides(strict=True)) == ({"20"}, {"12345"})


@on(CONVERSATIONS + PLAIN)
def test_the_rest_is_refused_by_name(route):
    for name, value in (
        ("continue_final_message", True),  # after a user's message
        ("add_generation_prompt", False),
        ("guided_grammar", "root ::= 'a'"),
        ("xtc_probability", 0.5),
        ("guided_json", "{oops"),
        ("structured_outputs", {"grammar": "a"}),
        ("min_tokens", 5),
        ("ignore_eos", "yes"),
        ("thinking", {"budget_tokens": -1}),
        ("reasoning", {"exclude": True}),
    ):
        assert name in route.refusal(**{name: value})
    route.ask(continue_final_message=False, add_generation_prompt=True, min_tokens=0, stop_token_ids=[], grammar=None)


def test_what_only_some_routes_can_do(routes):
    assert "guided_json" in routes["mlx-lm chat"].refusal(guided_json=SCHEMA)
    assert "guided_regex" in routes["mlx-lm chat"].refusal(guided_regex="a")
    assert "n is not" in routes["messages"].refusal(n=2)
    assert "top_logprobs" in routes["responses"].refusal(top_logprobs=2)
    assert all("enable_thinking" in routes[name].refusal(enable_thinking=False) for name in PLAIN)


def test_the_fields_of_codex_and_claude_code_pass(routes):
    codex = {
        "reasoning": {"effort": None, "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a",
        "text": {"verbosity": "low"},
        "client_metadata": {"a": "b"},
    }
    claude_code = {
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "a"},
    }
    for reply in (routes["responses"].ask(**codex), routes["messages"].ask(**claude_code)):
        assert reply.reasoning and reply.text == ANSWER
    assert not routes["messages"].ask(output_config={"effort": "high"}).reasoning
