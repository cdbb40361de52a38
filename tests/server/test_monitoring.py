"""One can see what the server is doing: in its log, its metrics and its streams."""

import json
import re
from urllib.request import Request

import pytest

from exaone_mlx.bench.timing import open_url
from tests.support.processes import HURRIED_SERVER
from tests.support.questions import QUESTION
from tools.rigs.servers import serving, wait_for

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("module", [["exaone_mlx", "serve"], ["exaone_mlx.mlx_lm_server"]], ids=["ours", "mlx-lm"])
def test_each_request_gets_a_line_without_its_text(module):
    body = {"messages": [{"role": "user", "content": QUESTION}], "num_draft_tokens": 2}
    with serving("--temp", 0, module=module) as server:
        server.call(CHAT, body)
        usage = server.call(CHAT, body)[1]["usage"]
        assert "bigger" in str(server.call(CHAT, {"messages": [{"role": "bigger"}]})[1]["error"])
        server.call(CHAT, body | {"typical_p": 0.5})
        server.call(CHAT, body | {"top_p": "bigger"})
        wait_for(lambda: server.log.read_text().count("POST") == 5)
        log = server.log.read_text()
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    line = (
        rf"#2 POST {CHAT} 200: prompt {usage['prompt_tokens']} tokens, {cached} cached, \d+ tok/s; "
        rf"reply {usage['completion_tokens']} tokens, [\d.]+ tok/s; \d+% of \d+ drafts accepted; stop; [\d.]+ s"
    )
    assert cached and re.search(line, log)
    assert f"#3 POST {CHAT} 400: InputError in messages[0];" in log and "bigger" not in log
    assert f"#4 POST {CHAT} 400: InputError in typical_p;" in log and f"#5 POST {CHAT} 400: InputError in top_p;" in log


@pytest.mark.parametrize(("path", "kind"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")])
def test_a_long_prompt_shows_its_progress(path, kind):
    """No machine prefills this in the few seconds that the test waits."""
    messages = [{"role": "user", "content": "1" * 250_000}]
    body = json.dumps({"input": messages, "messages": messages, "stream": True}).encode()
    with serving("--prefill-step-size", 16, module=HURRIED_SERVER) as server:
        with open_url(Request(server.url + path, body), timeout=120) as stream:
            events = (json.loads(line.removeprefix(b"data: ")) for line in stream if line.startswith(b"data: "))
            event = next(event for event in events if "prompt_progress" in event)
            total = event["prompt_progress"]["total"]
            assert event["type"] == kind and total > 250_000
            wait_for(lambda: 0 < server.metric("prefill_remaining_tokens") < total)
            wait_for(lambda: re.search(rf"prefill \d+ of {total} tokens", server.log.read_text()))
        wait_for(lambda: "; cancelled; " in server.log.read_text())
        assert server.metric("prefill_remaining_tokens") == 0
