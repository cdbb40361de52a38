"""A real server process, through the official clients."""

import json

import anthropic
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from exaone_mlx import ToolCall
from exaone_mlx.server.responses import ResponsesExchange
from tests.support.clients import CHAT, ENDLESS, FUNCTION, ROLLS, TEXT, TOTAL, chat_dice_loop, nothing_is_fetched, post
from tests.support.questions import ANSWER, DICE, QUESTION, ROLL, SCHEMA
from tools.demo.conversations import user
from tools.models.checkpoints import tokens
from tools.rigs.servers import serving, wait_for
from tools.stress.fuzz_server import VALID


@pytest.fixture(scope="module")
def server():
    with serving("--temp", 0) as server:
        yield server
        assert "Traceback" not in server.log.read_text() and "bigger" not in server.log.read_text()


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.mark.parametrize("stream", [False, True])
def test_dice_over_chat_completions(client, stream):
    chat_dice_loop(client, stream)


@pytest.mark.parametrize("stream", [False, True])
def test_dice_over_responses(client, stream):
    def ask(items):
        options = {
            "model": "m",
            "input": items,
            "tools": [{"type": "function", "strict": False, **FUNCTION}],
            "store": False,
        }
        if not stream:
            return client.responses.create(**options)
        with client.responses.stream(**options) as events:
            numbers = [event.sequence_number for event in events]
            assert numbers == list(range(len(numbers)))
            return events.get_final_response()

    first = ask([user(ROLL)])
    assert [item.type for item in first.output] == ["reasoning", "function_call", "function_call"]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": roll}
        for c, roll in zip(first.output[1:], ROLLS)
    ]
    second = ask([user(ROLL), *(item.to_dict() for item in first.output), *results])
    assert second.output_text == TOTAL
    assert (
        second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    )  # so the reasoning went back in


@pytest.mark.parametrize("stream", [False, True])
def test_dice_over_messages(server, stream):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True)
    tools = [{"name": "roll_dice", "input_schema": FUNCTION["parameters"]}]
    options = {"model": "m", "tools": tools, "thinking": {"type": "enabled", "budget_tokens": 1024}}

    def ask(messages):
        if not stream:
            return client.messages.create(messages=messages, max_tokens=2000, **options)
        with client.messages.stream(messages=messages, max_tokens=2000, **options) as events:
            return events.get_final_message()

    first = ask([user(ROLL)])
    assert first.stop_reason == "tool_use" and [block.input for block in first.content[1:]] == [{"max_num": 20}] * 2
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert client.messages.count_tokens(messages=[user(ROLL)], **options).input_tokens == prompt
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": roll} for b, roll in zip(first.content[1:], ROLLS)
    ]
    second = ask([user(ROLL), {"role": "assistant", "content": first.content}, user(results)])
    assert (second.content[-1].text, second.stop_reason) == (TOTAL, "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt + first.usage.output_tokens - 1


def test_chat_options(client):
    def ask(**options):
        return client.chat.completions.create(model="/etc", messages=[user(QUESTION)], **options)

    whole = ask(logprobs=True, top_logprobs=2, reasoning_effort="none")
    entries = whole.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == ANSWER and {len(entry.top_logprobs) for entry in entries} == {2}
    assert (
        whole.usage.completion_tokens_details.reasoning_tokens
        == 0
        < ask().usage.completion_tokens_details.reasoning_tokens
    )
    assert (
        ask(extra_body={"chat_template_kwargs": {"enable_thinking": False}}).usage.completion_tokens
        == whole.usage.completion_tokens
    )
    assert ask(stop="than").choices[0].message.content == "3.9 is bigger "
    assert ask(max_completion_tokens=2).choices[0].finish_reason == "length"
    assert ask(tools=[DICE], tool_choice="required", max_tokens=200).choices[0].message.tool_calls
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    assert "sure" in json.loads(ask(response_format=format).choices[0].message.content)
    *_, last = ask(stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_several_choices(server, demo):
    _, body = server.call(
        TEXT, {"prompt": [tokens(9), tokens(20)], "n": 3, "seed": 4, "temperature": 3, "max_tokens": 6}
    )
    alone = [demo.generate(tokens(n), seed=4 + i, temperature=3, max_tokens=6).text for n in (9, 20) for i in range(3)]
    assert [choice["text"] for choice in body["choices"]] == alone and len(set(alone)) == 6
    assert body["usage"]["prompt_tokens"] == 29


def test_formats_on_the_other_protocols(server):
    _, response = server.call(
        "/v1/responses", {"input": QUESTION, "text": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    )
    assert "sure" in json.loads(response["output"][-1]["content"][0]["text"])
    _, response = server.call("/v1/responses", {"input": QUESTION, "max_output_tokens": 3})
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    _, message = server.call("/v1/messages", {"messages": [user(QUESTION)], "stop_sequences": ["than"]})
    assert (message["content"], message["stop_sequence"]) == ([{"type": "text", "text": "3.9 is bigger "}], "than")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (TEXT, {"prompt": ""}, 400),
        (TEXT, {"prompt": "a", "stop": [1]}, 400),
        (TEXT, {"prompt": "a", "top_k": 1000000, "temperature": 1, "max_tokens": 2}, 200),
        (TEXT, {"prompt": "a", "n": 1000}, 400),
        (TEXT, {"prompt": [5] * 262144}, 400),
        (TEXT, b'{"prompt": "\\ud800"}', 400),
        (TEXT, b'{"prompt": "a", "temperature": NaN}', 400),
        (TEXT, b"\xff", 400),
        (TEXT, {"prompt": "a", "max_tokens": 1, "unknown": [0] * 600_000}, 400),
        (CHAT, {"messages": [user("a")], "max_tokens": 1, "unknown": "<" * 600_000}, 400),
        (CHAT, {"messages": [1] * 500_000}, 400),
        (CHAT, {"messages": [user("a")], "tools": [{"name": "f", "parameters": []}], "tool_choice": "required"}, 400),
        (CHAT, {"messages": [user("a")], "guided_json": "[" * 70 + "]" * 70}, 400),
        (TEXT, b"[" * 100000, 400),
        (TEXT, b'{"prompt": "a", "x": ' + b"[" * 70 + b"]" * 70 + b"}", 400),
        (CHAT, {"messages": [user(QUESTION)], "temperature": None, "tools": None}, 200),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, 400),
        ("/v1/messages", {"messages": []}, 400),
        ("/v1/nothing", {}, 404),
    ],
    ids=lambda value: str(value)[:40],
)
def test_odd_requests_leave_the_server_working(server, path, body, status):
    got, answer = server.call(path, body)
    assert got == status and (status == 200 or answer["error"]["message"])
    assert (answer.get("type") == "error") == (path == "/v1/messages")
    assert server.call(CHAT, {"messages": [user(QUESTION)]})[1]["choices"][0]["message"]["content"] == ANSWER


MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BILLING = "x-anthropic-billing-header: cc_version=2.1.358.a1; cc_entrypoint=cli; cch=0f3a9;"


def prompt_tokens(server, path, system):
    if path == RESPONSES:
        body = {"input": QUESTION, "instructions": system}
    elif path == MESSAGES:
        body = {"messages": [user(QUESTION)], "system": system}
    else:
        opening = [{"role": "system", "content": system}] if system else []
        body = {"messages": [*opening, user(QUESTION)]}
    usage = server.call(path, body | {"max_tokens": 1, "max_output_tokens": 1})[1]["usage"]
    return sum(usage.get(name, 0) for name in ("prompt_tokens", "input_tokens", "cache_read_input_tokens"))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_only_the_billing_line_is_dropped(server, path):
    rule = "Answer in Korean."
    systems = [
        f"{BILLING}\n{rule}",
        f"{BILLING}\r\n{rule}",
        BILLING + rule,
        f"x-anthropic-billing-header: ...;\n{rule}",
    ]
    if path != RESPONSES:
        systems.append([{"type": "text", "text": text} for text in (BILLING, rule)])
    assert {prompt_tokens(server, path, system) for system in systems} == {prompt_tokens(server, path, rule)}
    assert prompt_tokens(server, path, BILLING) == prompt_tokens(server, path, None)


PATCH = "*** Begin Patch\n*** End Patch"
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch hunk+ end_patch"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"input": PATCH}, PATCH),
        ({"input": "rm a", "cwd": "b"}, '{"input": "rm a", "cwd": "b"}'),
        ({"patch": PATCH}, PATCH),
        ({"input": {"a": True}}, '{"a": true}'),
        ({"path": "a", "text": "b"}, '{"path": "a", "text": "b"}'),
    ],
)
def test_a_custom_tool_shows_its_grammar_and_gets_its_text(demo, arguments, expected):
    """The demo model cannot write a patch, so the call is handed to the exchange."""
    exchange = ResponsesExchange(
        {"input": "a", "tools": [{"type": "custom", "name": "apply_patch", "format": GRAMMAR}]}, demo
    )
    prompt = demo.prepare(exchange.prompts[0], **exchange.options).request.prompt
    assert GRAMMAR["definition"] in demo.tokenizer.decode(prompt)
    *_, done = demo.stream("a", max_tokens=1)
    events = [ToolCall("apply_patch", arguments), done]
    _, delta, *_, last = (chunk for event in events for chunk in exchange.chunks(0, event, done.result))
    assert delta["delta"] == last["response"]["output"][0]["input"] == expected


def test_a_response_echoes_its_request_but_for_huge_fields(server):
    body = {"input": "a", "max_output_tokens": 1, "instructions": "b", "metadata": {"c": "d" * 2**20}}
    _, response = server.call(RESPONSES, body)
    assert (response["instructions"], response["metadata"]) == ("b", None)


def test_empty_stream_options_end_with_done(server):
    assert server.call(CHAT, {"messages": [user(QUESTION)], "stream": True, "stream_options": {}})[1].endswith(
        "data: [DONE]\n\n"
    )


def test_nothing_is_fetched(server):
    nothing_is_fetched(server)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled(server, stream):
    with post(server, ENDLESS | {"stream": stream}):
        wait_for(lambda: server.metric("engine_sequences") == server.metric("active_replies") == 1)
    wait_for(lambda: server.metric("engine_sequences") == server.metric("active_replies") == 0)


def test_an_item_that_its_client_cut_short_can_be_referred_to(server, client):
    with client.responses.create(model="m", input=QUESTION, stream=True, extra_body={"ignore_eos": True}) as events:
        begun = next(event for event in events if event.type == "response.reasoning_text.delta")
    wait_for(lambda: server.metric("active_replies") == 0)
    counts = [
        client.responses.create(model="m", input=[user(QUESTION), *items], max_output_tokens=1).usage.input_tokens
        for items in ([{"role": "assistant", "content": ""}], [{"type": "item_reference", "id": begun.item_id}])
    ]
    assert counts[0] < counts[1]


def test_limits(server):
    with post(server, {}, length=2**30) as connection:
        assert b" 413 " in connection.recv(100)
    connections = [post(server, ENDLESS | {"n": 16}) for _ in range(16)]
    wait_for(lambda: server.metric("active_replies") == 256)
    assert server.call(TEXT, {"prompt": "a"})[0] == 429
    for connection in connections:
        connection.close()
    wait_for(lambda: server.metric("active_replies") == 0)


def test_foreign_hosts_and_origins_are_refused(server):
    assert server.call("/v1/models")[1]["data"][0]["id"] == "demo"
    assert server.call("/v1/models", Host="attacker.example")[0] == 403
    assert server.call(TEXT, {"prompt": "a"}, Origin="http://attacker.example")[0] == 403


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from([10**400, "\ud800", "text"])
)
JUNK = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "name", "a"]), inner),
    max_leaves=3,
)


def mutated(data, value):
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 4)) == 4:
        return data.draw(JUNK)
    key, copy = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
    copy[key] = mutated(data, value[key])
    return copy


@pytest.mark.parametrize("path", VALID)
@settings(max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_request_body_causes_a_server_error(server, path, data):
    body = mutated(data, VALID[path] | {"stream": data.draw(st.booleans())})
    status, answer = server.call(
        path, body | {"max_tokens": 3, "max_output_tokens": 3} if isinstance(body, dict) else [body]
    )
    assert status in (200, 400) and "server_error" not in str(answer) and "api_error" not in str(answer)
