"""Fields that clients bring from other servers are honoured or refused, on every route."""

import json
import re
from typing import NamedTuple

import openai.types.chat
import pytest

from exaone_mlx.chat.options import OPTIONS
from exaone_mlx.server.completions import ChatFields, TextFields
from exaone_mlx.server.fields import UNSUPPORTED
from tests.support.questions import ANSWER, QUESTION
from tools.rigs.servers import Server, serving

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"const": "sure"}
BUDGETS = ("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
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
    for fields in (
        *({name: 3} for name in BUDGETS),
        *({name: {"thinking_budget": 3}} for name in ("chat_template_kwargs", "template_args", "custom_params")),
        {"reasoning": {"max_tokens": 3}},
        {"thinking": {"budget_tokens": 3}},
    ):
        assert route.ask(reasoning_effort="low", **fields).reasoning == expected, fields


@on(CONVERSATIONS)
def test_off_wins_over_on(route):
    for fields in (
        {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"},
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"reasoning_effort": "none"}},
        {"reasoning": {"enable": False}, "think": True},
    ):
        assert not route.ask(max_tokens=3, max_output_tokens=3, **fields).reasoning, fields


@on(["chat", "mlx-lm chat"])
def test_other_spellings_of_options(route):
    for name in ("n_predict", "max_new_tokens", "max_completion_tokens", "max_output_tokens"):
        assert route.ask(**{"max_tokens": None, "max_output_tokens": None, name: 2}).tokens == 2
    assert route.ask(stop_sequences=["than"], think=False).text == "3.9 is bigger "
    assert route.ask(repeat_penalty=50) == route.ask(repetition_penalty=50) != route.ask()


@on(["chat", "mlx-lm chat"])
def test_minus_one_is_no_limit_and_no_seed(route):
    whole = route.ask()
    assert route.ask(max_tokens=-1, top_k=-1, **dict.fromkeys(BUDGETS, -1)) == whole
    assert route.ask(max_tokens=None, max_output_tokens=None, n_predict=-1) == whole
    assert len({route.ask(seed=-1, temperature=100, max_tokens=8) for _ in range(2)}) == 2


@on(OURS)
def test_minus_one_is_no_limit_in_every_spelling(route):
    assert route.ask(max_tokens=-1, max_output_tokens=-1) == route.ask(max_tokens=500, max_output_tokens=500)


@on(["chat", "mlx-lm chat"])
def test_a_field_of_the_wrong_type_is_refused(route):
    for name in ("enable_thinking", "think", "thinking", "reasoning", "reasoning_effort", "structured_outputs"):
        assert name in route.refusal(**{name: 5})
    assert "reasoning.effort" in route.refusal(reasoning={"effort": 5})
    assert "text.format" in route.refusal(text={"format": "json"})
    assert "thinking_budget" in route.refusal(thinking_token_budget=-2)


# From the servers' own schemas: a value that changes a reply, and the value that their clients send by default.
FOREIGN = {
    "modalities": (["text", "audio"], ["text"]),
    "web_search_options": ({}, None),
    "functions": ([{"name": "f"}], []),
    "function_call": ({"name": "f"}, "auto"),
    "best_of": (2, 1),
    "suffix": ("a", ""),
    "include_reasoning": (False, True),
    "cache_salt": ("a", None),
    "logprob_token_ids": ([5], None),
    "repetition_detection": ({"min_count": 2}, None),
    "return_tokens_as_token_ids": (True, False),
    "stop_regex": ("a+", None),
    "no_stop_trim": (True, False),
    "separate_reasoning": (False, True),
    "input_ids": ([5], None),
    "custom_logit_processor": ("a", None),
    "typical_p": (0.5, 1.0),
    "top_n_sigma": (1.5, -1.0),
    "dynatemp_range": (0.5, 0.0),
    "adaptive_target": (0, -1.0),
    "min_keep": (5, 0),
    "n_cmpl": (2, 1),
    "n_probs": (2, 0),
    "t_max_predict_ms": (100, -1),
    "samplers": (["top_k"], None),
    "reasoning_format": ("none", "auto"),
    "reasoning_budget_message": ("Time is up.", ""),
    "preset": ("mine", None),
    "format": ("json", ""),
    "options": ({"num_predict": 5}, {}),
    "top_a": (0.5, 0),
    "no_repeat_ngram_size": (3, 0),
}


@on(CONVERSATIONS + PLAIN)
def test_a_foreign_field_is_refused_unless_it_is_neutral(route):
    for name, (active, _) in FOREIGN.items():
        assert name in route.refusal(**{name: active})
    for window, penalty in (("repeat_last_n", "repeat_penalty"), ("presence_context_size", "presence_penalty")):
        assert window in route.refusal(**{window: 64, penalty: 1.5})
    neutral = {name: value for name, (_, value) in FOREIGN.items()}
    assert route.ask(**neutral, repeat_last_n=64, repeat_penalty=1.0, logit_bias=[]) == route.ask()


@on(PLAIN)
def test_a_system_prompt_in_another_protocols_field_is_refused(route):
    for name in ("system", "instructions"):
        assert name in route.refusal(**{name: "Answer in French."})


def test_every_field_of_openais_requests_has_been_considered():
    """A field that a new SDK brings must be implemented, refused, or added to those that are ignored."""
    ignored = {"model", "metadata", "user", "safety_identifier", "service_tier", "store", "verbosity"}
    read = {*OPTIONS, *UNSUPPORTED, *ChatFields.model_fields, *TextFields.model_fields}
    read |= {"max_completion_tokens", "best_of", "reasoning_effort", "response_format"}
    for request in (openai.types.completion_create_params, openai.types.chat.completion_create_params):
        names = request.CompletionCreateParamsBase.__annotations__.keys()
        assert all(name.startswith("prompt_cache_") for name in names - read - ignored)


@on(CONVERSATIONS + PLAIN)
def test_ignore_eos(route):
    assert route.ask().tokens < 70 == route.ask(ignore_eos=True).tokens


@on([*OURS, "text"])
def test_schemas(route):
    for fields in (
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA), "ignore_eos": True},
        {"json_schema": SCHEMA},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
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
        ("thinking", {"budget_tokens": -2}),
        ("reasoning", {"exclude": True}),
    ):
        assert name in route.refusal(**{name: value})
    route.ask(continue_final_message=False, add_generation_prompt=True, min_tokens=0, stop_token_ids=[], grammar=None)


@on(CONVERSATIONS)
def test_text_under_another_key_is_refused(route):
    for message in ({"text": "hello"}, {"content": [{"type": "text", "value": "hello"}]}):
        messages = [{"role": "user"} | message]
        assert re.search('"text"|content: Field required', route.refusal(messages=messages, input=messages))
    if route.path == RESPONSES:
        assert '"output"' in route.refusal(input=[{"type": "function_call_output", "call_id": "1", "content": "7"}])


def test_what_only_some_routes_can_do(routes):
    assert "guided_json" in routes["mlx-lm chat"].refusal(guided_json=SCHEMA)
    assert "guided_regex" in routes["mlx-lm chat"].refusal(guided_regex="a")
    assert "echo" in routes["chat"].refusal(echo=True)
    assert "thinking_budget" in routes["text"].refusal(thinking_token_budget=5)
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
    shown, omitted = routes["responses"].ask(**codex), routes["messages"].ask(**claude_code)
    assert shown.reasoning and shown.text == ANSWER and omitted == shown._replace(reasoning="")
    assert not routes["messages"].ask(output_config={"effort": "high"}).reasoning
