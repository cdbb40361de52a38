"""Ollama's API, through its official client."""

import json
from datetime import UTC, datetime

import ollama
import pytest

from tests.support.clients import FUNCTION, ROLLS, TOTAL
from tests.support.questions import ANSWER, QUESTION, ROLL
from tests.support.scripted import REASONING
from tools.demo.conversations import user
from tools.rigs.servers import serving, wait_for

KEY = "secret"
CHAT, GENERATE = "/api/chat", "/api/generate"
ASK = {"messages": [user(QUESTION)], "stream": False}
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server():
    with serving("--temp", 0, "--api-key", KEY) as server:
        yield server


@pytest.fixture
def client(server):
    with ollama.Client(server.url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False) as client:
        yield client


def parts(call, stream, **fields):
    reply = call(model="any", stream=stream, **fields)
    replies = list(reply) if stream else [reply]
    assert [part.done for part in replies] == [False] * (len(replies) - 1) + [True]
    return replies


def message_of(replies):
    messages = [part.message for part in replies]
    return ollama.Message(
        role="assistant",
        content="".join(message.content for message in messages),
        thinking="".join(message.thinking or "" for message in messages),
        tool_calls=[call for message in messages for call in message.tool_calls or []],
    )


@both_ways
def test_a_chat_is_the_same_as_in_python(client, demo, stream):
    expected = demo.chat([user(QUESTION)], temperature=0, logprobs=2)
    replies = parts(client.chat, stream, messages=[user(QUESTION)], logprobs=True, top_logprobs=2)
    message, last = message_of(replies), replies[-1]
    assert (message.content, message.thinking, last.done_reason) == (ANSWER, expected.reasoning, "stop")
    assert (last.prompt_eval_count, last.eval_count) == (expected.stats.prompt_tokens, len(expected.tokens))
    assert 0 < last.eval_duration < last.total_duration
    logprobs = [entry for part in replies for entry in part.logprobs or []]
    assert [entry.logprob for entry in logprobs] == pytest.approx([e.logprob for e in expected.logprobs], abs=1e-3)
    assert {len(entry.top_logprobs) for entry in logprobs} == {2}


@both_ways
def test_tools(client, stream):
    tools = [{"type": "function", "function": FUNCTION}]
    first = message_of(parts(client.chat, stream, messages=[user(ROLL)], tools=tools))
    assert [dict(call.function) for call in first.tool_calls] == [
        {"name": FUNCTION["name"], "arguments": {"max_num": 20}}
    ] * 2
    results = [{"role": "tool", "tool_name": FUNCTION["name"], "content": roll} for roll in ROLLS]
    assert message_of(parts(client.chat, stream, messages=[user(ROLL), first, *results], tools=tools)).content == TOTAL


@both_ways
def test_generate_with_a_format_and_no_thinking(client, stream):
    schema = {"type": "object", "properties": {"bigger": {"enum": [3.9, 3.12]}}, "required": ["bigger"]}
    replies = parts(
        client.generate, stream, prompt=QUESTION, think=False, format=schema | {"additionalProperties": False}
    )
    assert json.loads("".join(part.response for part in replies))["bigger"] in (3.9, 3.12)
    assert not any(part.thinking for part in replies)


def test_a_raw_prompt_and_a_limit(client, demo):
    reply = client.generate("any", "The", raw=True, think=False, options={"num_predict": 5})
    assert (reply.response, reply.done_reason) == (demo.generate("The", max_tokens=5, temperature=0).text, "length")


@both_ways
def test_an_error_reaches_the_client(client, stream):
    with pytest.raises(ollama.ResponseError, match=r"^mirostat is not supported \(status code: 400"):
        parts(client.chat, stream, messages=[user(QUESTION)], options={"mirostat": 2})


def test_an_empty_request_loads_or_unloads_and_listing_does_neither(client, server):
    assert client.generate("any", keep_alive=0).done_reason == "unload"
    (model,), shown = client.list().models, client.show("any")
    assert (model.model, model.details.family) == ("demo:latest", "exaone_moe") and model.size > 2**23
    status = server.call("/status", x_api_key=KEY)[1]
    assert shown.modelinfo["exaone_moe.context_length"] == status["context_length"] and "tools" in shown.capabilities
    assert server.call("/api/version", x_api_key=KEY)[1]["version"].count(".") == 2
    assert server.call("/tokenize", {"content": "a"}, x_api_key=KEY)[0] == 200
    assert client.ps().models == [] and server.call("/status", x_api_key=KEY)[1]["state"] == "unloaded"
    assert client.chat("any").done_reason == "load"
    assert client.ps().models[0].context_length == status["context_length"]


def test_keep_alive_holds_until_the_next_unload(client):
    def hours_left():
        return round((client.ps().models[0].expires_at - datetime.now(UTC)).total_seconds() / 3600)

    client.generate("any", keep_alive="4h60m")
    client.generate("any", QUESTION)
    assert hours_left() == 5
    client.generate("any", keep_alive=-1)
    assert hours_left() > 24 * 365
    for keep_alive in (0, "50ms"):
        assert client.generate("any", QUESTION, keep_alive=keep_alive).response == ANSWER
        wait_for(lambda: not client.ps().models)
    client.generate("any", QUESTION)
    assert hours_left() == 1  # the server's own --idle-unload


@pytest.mark.parametrize(
    "path",
    [
        CHAT,
        GENERATE,
        "/api/show",
        "/tokenize",
        "/detokenize",
        "/api/tags",
        "/api/ps",
        "/api/version",
        "/agents?url=a",
        "/api/embed",
    ],
)
def test_the_access_rules_hold(server, path):
    body = None if path in ("/api/tags", "/api/ps", "/api/version", "/agents?url=a") else {}
    assert server.call(path, body)[0] == 401
    assert server.call(path, body, x_api_key=KEY, origin="http://localhost:3000")[0] == 403
    assert server.call(path, body, x_api_key=KEY, host="example.invalid")[0] == 403


def test_a_stream_is_the_default_and_every_line_is_json(scripted, monkeypatch):
    monkeypatch.setattr("exaone_mlx.server.service.KEEP_ALIVE_SECONDS", 0.001)
    response = scripted.http.post(CHAT, json={"messages": [user("a")]})
    messages = [json.loads(line)["message"] for line in response.text.removesuffix("\n").split("\n")]
    assert response.headers["content-type"].startswith("application/x-ndjson")
    assert "".join(message.get("thinking", "") for message in messages) == REASONING
    assert "".join(message["content"] for message in messages) == scripted.reply


def test_options_are_used(scripted):
    same = {"temperature": 0.3, "top_k": 7, "top_p": 0.5, "min_p": 0.1, "seed": 4, "stop": ["x"], "presence_penalty": 1}
    others = {"num_predict": 99, "repeat_penalty": 1.1, "repeat_last_n": -1, "num_ctx": 2, "mirostat": 0, "tfs_z": None}
    scripted.http.post(CHAT, json=ASK | {"options": same | others, "format": "json", "think": "low"})
    renamed = {"max_tokens": 99, "repetition_penalty": 1.1, "json_schema": {"type": "object"}, "thinking_budget": 2048}
    assert {name: scripted.options[name] for name in same | renamed} == same | renamed


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"options": {"typical_p": 0.5}}, "typical_p"),
        (CHAT, {"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "repeat_last_n"),
        (CHAT, {"options": {"num_predict": "9"}}, "num_predict"),
        (CHAT, {"format": "yaml"}, "format"),
        (CHAT, {"keep_alive": "5 minutes"}, "keep_alive"),
        (CHAT, {"system": "Be brief."}, "system"),
        (CHAT, {"prompt": "a"}, "prompt"),
        (CHAT, {"messages": [{"role": "user", "question": "a"}]}, "question"),
        (GENERATE, {"messages": [user("a")]}, "messages"),
        (GENERATE, {"prompt": "a", "suffix": "b"}, "suffix"),
        (GENERATE, {"prompt": "a", "template": "{{ .Prompt }}"}, "template"),
        (GENERATE, {"prompt": "a", "raw": True, "system": "b"}, "system"),
        (GENERATE, {"prompt": "a", "context": [70, 71]}, "context"),
    ],
)
def test_a_field_that_cannot_be_used_is_refused_by_name(scripted, path, fields, named):
    response = scripted.http.post(path, json=fields)
    assert response.status_code == 400 and named in response.json()["error"]


def test_results_are_matched_to_calls_by_their_tools_names(scripted):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("a", "b", "a", "c")]
    results = [{"role": "tool", "tool_name": name, "content": text} for name, text in ("b2", "a1", "a3")]
    messages = [user("?"), {"role": "Assistant", "tool_calls": calls}, {"role": "tool", "tool_name": "c"}, *results]
    assert scripted.http.post(CHAT, json=ASK | {"messages": messages}).status_code == 200
    assert [character for character in scripted.prompt if character.isdigit()] == ["1", "2", "3"]


def test_a_last_assistant_message_is_continued(scripted):
    scripted.http.post(CHAT, json=ASK | {"messages": [user("a"), {"role": "assistant", "content": "It is"}]})
    assert scripted.prompt.endswith("It is")


def test_a_context_carries_the_conversation(scripted):
    scripted.reply, context = '네.\n"Yes"', []
    for fields in ({"prompt": "하나 <|user|>", "system": "Old."}, {"prompt": "둘", "system": "New."}, {"prompt": "셋"}):
        context = scripted.http.post(GENERATE, json=fields | {"context": context, "stream": False}).json()["context"]
    generated, reply = scripted.prepared.request.prompt, {"role": "assistant", "content": scripted.reply}
    messages = [{"role": "system", "content": "New."}, user("하나 <|user|>"), reply, user("둘"), reply, user("셋")]
    assert generated == scripted.llm.prepare(messages).request.prompt
