"""mlx-lm's own programs on our conversions, and its HTTP handler on our engine."""

import inspect
import json
from dataclasses import fields

import openai
import pytest
from mlx_lm import server as mlx_lm_server

from exaone_mlx.bench.timing import server as plain_server
from tests.support.clients import CHAT, ENDLESS, TEXT, chat_dice_loop, nothing_is_fetched, post
from tests.support.processes import run
from tests.support.questions import ANSWER, QUESTION
from tools.demo.conversations import user
from tools.rigs.servers import serving


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_unmodified_generate_and_server(converted_demo):
    assert ANSWER in run("-m", "mlx_lm", "generate", "--model", converted_demo.path, "--prompt", QUESTION).stdout
    with plain_server(["-m", "mlx_lm", "server", "--model", str(converted_demo.path)]) as url:
        reply = client_of(url).chat.completions.create(model="default_model", messages=[user(QUESTION)])
    assert reply.choices[0].message.content.strip() == ANSWER


def test_unmodified_lora(converted_demo, tmp_path):
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": "The code word is walrus."}) + "\n")
    arguments = [
        "--train",
        "--data",
        tmp_path,
        "--iters",
        2,
        "--batch-size",
        1,
        "--num-layers",
        2,
        "--adapter-path",
        tmp_path,
    ]
    done = run("-m", "mlx_lm", "lora", "--model", converted_demo.path, *arguments, MLX_DISABLE_COMPILE="1")
    assert done.returncode == 0
    assert (tmp_path / "adapters.safetensors").exists()


@pytest.fixture(scope="module")
def server():
    flags = ["--temp", 0, "--prompt-concurrency", 2, "--decode-concurrency", 1]
    with serving(*flags, module=["exaone_mlx.mlx_lm_server"]) as server:
        yield server
        assert "bigger" not in server.log.read_text()


def test_its_handler_says_that_a_loop_was_ended(server):
    body = {"messages": [user(QUESTION)], "logit_bias": {"200": 100}, "max_tokens": 1510}
    assert server.call(CHAT, body)[1]["choices"][0]["loop_ended"] is True


@pytest.mark.parametrize("stream", [False, True])
def test_dice_through_its_handler(server, stream):
    chat_dice_loop(client_of(server.url), stream)


def test_options_and_prefix_reuse(server, demo):
    body = {
        "messages": [user(QUESTION)],
        "seed": 1,
        "stop": ["than"],
        "temperature": None,
        "logprobs": True,
        "top_logprobs": 2,
    }
    _, reply = [server.call(CHAT, body) for _ in range(2)][1]
    expected = demo.chat([user(QUESTION)], temperature=0, stop="than")
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (expected.text, "stop")
    assert (
        reply["usage"]["completion_tokens"] == len(expected.tokens) == len(reply["choices"][0]["logprobs"]["content"])
    )
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert server.call(TEXT, {"prompt": "a", "max_tokens": 1, "stream": True, "stream_options": {}})[1].endswith(
        "[DONE]\n\n"
    )


def test_safe_defaults(server):
    assert server.call("/health") == (200, {"status": "ok"})
    assert [model["id"] for model in server.call("/v1/models")[1]["data"]] == ["demo"]
    assert (
        server.call("/health", Host="attacker.example")[0]
        == server.call("/health", Origin="http://attacker.example")[0]
        == 403
    )
    assert server.call(TEXT, b"bigger")[0] == server.call(TEXT, {"prompt": "a", "n": 2})[0] == 400
    custom = {"type": "custom", "custom": {"name": "a"}}
    assert "custom tools" in server.call(CHAT, {"messages": [user("a")], "tools": [custom]})[1]["error"]
    nothing_is_fetched(server)
    post(server, ENDLESS).close()  # with one reply at a time, the next is answered only if this is cancelled
    assert server.call(TEXT, {"prompt": "a", "max_tokens": 1, "model": "/etc"})[0] == 200


def test_the_internals_that_the_adapter_relies_on():
    def names(dataclass):
        return [field.name for field in fields(dataclass)]

    context = [
        "has_tool_calling",
        "has_thinking",
        "tool_parser",
        "text_sm",
        "initial_state",
        "prompt",
        "prompt_cache_count",
    ]
    assert names(mlx_lm_server.GenerationContext)[:7] == context
    assert names(mlx_lm_server.Response) == ["text", "token", "logprob", "finish_reason", "top_tokens"]
    assert {"request_type", "prompt", "messages", "tools"} <= {*names(mlx_lm_server.CompletionRequest)}
    assert {"sampling", "logits", "stop_words", "seed", "chat_template_kwargs"} <= {
        *names(mlx_lm_server.GenerationArguments)
    }
    assert {"handle_models_request", "_set_completion_headers"} <= vars(mlx_lm_server.APIHandler).keys()
    assert list(inspect.signature(mlx_lm_server.APIHandler).parameters)[0] == "response_generator"
