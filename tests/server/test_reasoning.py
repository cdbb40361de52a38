"""Ending a reply's reasoning over HTTP, on each protocol."""

import pytest

from tests.support.clients import CHAT, CONTROL, answer_now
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
