"""Ending a reply's reasoning over HTTP, on each protocol."""

import json

import pytest

from tests.support.clients import CHAT, CONTROL, answer_now
from tests.support.replies import GO
from tools.rigs.servers import serving


@pytest.fixture(scope="module")
def server():
    with serving("--temp", 0) as server:
        yield server


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
def test_answer_now(server, path):
    id, events = answer_now(server, path)
    assert '"Z"' in events
    assert server.call(CONTROL, {"id": id, "action": "reasoning_end"})[1]["success"] is False


@pytest.mark.parametrize(
    ("path", "in_whole", "in_event"),
    [
        (CHAT, lambda body: body["choices"][0], lambda events: events[-1]["choices"][0]),
        ("/v1/responses", lambda body: body, lambda events: events[-1]["response"]),
        ("/v1/messages", lambda body: body, lambda events: events[-2]["delta"]),
    ],
    ids=["chat", "responses", "messages"],
)
def test_a_reply_says_that_its_loop_was_ended(server, path, in_whole, in_event):
    prompt = {"input": GO} if path == "/v1/responses" else {"messages": GO}
    body = prompt | {"thinking": True, "logit_bias": {"200": 100}, "choice": ["Z"]}
    assert in_whole(server.call(path, body)[1])["loop_ended"] is True
    lines = server.call(path, body | {"stream": True})[1].splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    assert in_event(events)["loop_ended"] is True
    assert "loop_ended" not in in_whole(server.call(path, body | {"thinking_budget": 5})[1])
    assert "a loop in the reasoning was ended" in server.log.read_text()


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"id": "a"}, 400, "action"),
        ({"id": "a", "action": "stop"}, 400, "reasoning_end"),
        ({"id": "", "action": "reasoning_end"}, 400, "id"),
        (b"[", 400, "JSON"),
        ({"id": "a" * 2**17}, 413, "KiB"),
    ],
)
def test_a_bad_control_request_is_refused(server, body, status, named):
    code, answer = server.call(CONTROL, body)
    assert code == status and named in answer["error"]["message"]
