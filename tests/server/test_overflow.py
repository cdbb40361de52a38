"""A prompt beyond what this machine holds gets the error on which each protocol's clients compact."""

import json
import re

import pytest

from exaone_mlx import load
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.runtime.startup import Settings, outline_model
from tools.models.checkpoints import SHORT_CONTEXT
from tools.rigs.servers import serving

MEMORY_LIMIT = outline_model(Folder(DEMO), Settings()).plan.needed(2000)
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"


def user(words):
    return [{"role": "user", "content": "walrus " * words}]


@pytest.fixture(scope="module")
def llm():
    with load(memory_limit=MEMORY_LIMIT) as llm:
        assert llm.context_length < llm.config.context_length
        yield llm


@pytest.fixture(scope="module")
def too_long(llm):
    return user(llm.context_length)


@pytest.fixture(scope="module")
def server():
    with serving("--memory-limit", MEMORY_LIMIT) as server:
        yield server


def test_the_real_context_is_printed_and_advertised(server, llm):
    (card,) = server.call("/v1/models")[1]["data"]
    assert card["context_length"] == card["max_model_len"] == llm.context_length
    assert f"holds {llm.context_length} tokens" in server.log.read_text()


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES])
def test_openai_errors(server, llm, too_long, path):
    body = {CHAT: {"messages": too_long}, TEXT: {"prompt": too_long[0]["content"]}, RESPONSES: {"input": too_long}}
    status, answer = server.call(path, body[path])
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert f"maximum context length is {llm.context_length} tokens" in answer["error"]["message"]


def test_a_streamed_response_fails_in_its_stream(server, too_long):
    status, stream = server.call(RESPONSES, {"input": too_long, "stream": True})
    last = json.loads(stream.rpartition("data: ")[2])
    assert (status, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_anthropic_errors_give_the_count(server, llm, demo, too_long):
    count = len(demo.prepare(too_long, thinking=False).request.prompt)
    assert server.call(f"{MESSAGES}/count_tokens", {"messages": too_long}) == (200, {"input_tokens": count})
    status, answer = server.call(MESSAGES, {"messages": too_long, "stream": True})
    numbers = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", answer["error"]["message"]).groups()
    assert (status, *map(int, numbers)) == (400, count, llm.context_length - 1)


def test_a_reply_that_the_context_cuts(short_folder):
    """Claude Code always asks for 32000 tokens."""
    body = {"messages": [{"role": "user", "content": "1" * (SHORT_CONTEXT - 50)}], "ignore_eos": True}
    with serving("--model", short_folder) as server:
        reasons = [server.call(MESSAGES, body | {"max_tokens": limit})[1]["stop_reason"] for limit in (32000, 2)]
    assert reasons == ["model_context_window_exceeded", "max_tokens"]


def test_the_mlx_lm_handler(too_long):
    with serving("--memory-limit", MEMORY_LIMIT, module=["exaone_mlx.mlx_lm_server"]) as server:
        status, answer = server.call(CHAT, {"messages": too_long})
    assert status == 400 and "maximum context length" in answer["error"]
