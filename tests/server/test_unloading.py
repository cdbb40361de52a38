"""The server listens while it loads, gives its memory back, and loads again."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import Request

import anthropic
import openai
import pytest

from exaone_mlx.bench.timing import open_url
from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.cli.main import main
from tests.support.clients import CHAT, ENDLESS, TEXT, post
from tests.support.processes import run
from tests.support.questions import ANSWER, QUESTION
from tools.demo.conversations import user
from tools.models import checkpoints
from tools.rigs.servers import serving, wait_for
from tools.stress import unloading

ASKING = {"messages": [user(QUESTION)], "input": QUESTION, "thinking": False}
HELD_SERVER = ("tests.support.held_load", "serve")


def state(server):
    return server.call("/status")[1]["state"]


def answer(server):
    return server.call(CHAT, ASKING)[1]["choices"][0]["message"]["content"]


@contextmanager
def streaming(server, path):
    with open_url(Request(server.url + path, json.dumps(ASKING | {"stream": True}).encode()), timeout=120) as stream:
        yield map(bytes.decode, stream)


@pytest.fixture(scope="module")
def hold(tmp_path_factory):
    return tmp_path_factory.mktemp("held") / "hold"


@pytest.fixture(scope="module")
def folder(hold):
    return shutil.copytree(DEMO, hold.parent / "toy")


@pytest.fixture(scope="module")
def server(hold, folder):
    flags = ["--model", folder, "--temp", 0, "--prompt-cache-dir", hold.parent / "prompts"]
    with serving(*flags, module=HELD_SERVER, HOLD=str(hold)) as server:
        yield server


@pytest.mark.parametrize("ending", ["loaded", "stopped"])
def test_a_server_answers_during_its_first_load(tmp_path, ending):
    hold = tmp_path / "hold"
    hold.touch()
    with serving("--temp", 0, module=HELD_SERVER, until="Listening at", HOLD=str(hold)) as server:
        assert server.call("/health") == (503, {"status": "loading"})
        wait_for(lambda: "Loading demo: 9.0 MiB of 9." in server.log.read_text())
        status = server.call("/status")[1]
        assert 0.9 < status["loading"]["processed"] / status["loading"]["total"] <= 1
        assert (status["state"], status["context_length"]) == ("loading", None)
        with ThreadPoolExecutor() as pool, streaming(server, CHAT) as lines:
            models = pool.submit(server.call, "/v1/models")
            assert [": keep-alive\n" in lines for _ in range(3)] == [True] * 3
            if ending == "stopped":
                server.process.send_signal(signal.SIGTERM)
                assert "shutting down" in "".join(lines) and models.result()[0] == 503
                assert server.process.wait(120) == 0
            else:
                hold.unlink()
                assert unloading.answer_of(CHAT, "".join(lines)) == ANSWER
                assert models.result()[1]["data"][0]["context_length"] > 0
                assert server.call("/health") == (200, {"status": "ok"})
        assert "Traceback" not in server.log.read_text() and "/health" not in server.log.read_text()


@pytest.mark.parametrize(("path", "sign"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")])
def test_a_client_is_kept_alive_in_its_own_protocol(server, hold, path, sign):
    server.call("/unload", {})
    hold.touch()
    with streaming(server, path) as lines:
        assert [f"event: {sign}\n" in lines for _ in range(3)] == [True] * 3
        assert server.call("/health") == (200, {"status": "loading"})
        hold.unlink()
        assert unloading.answer_of(path, "".join(lines)) == ANSWER


def test_only_a_valid_request_for_a_reply_loads_the_model(server):
    status = server.call("/unload", {})[1]
    assert (status["state"], status["alive"]) == ("unloaded", True) and status["memory_bytes"] < 2**16
    assert server.call("/health") == (200, {"status": "unloaded"})
    assert server.call("/v1/models")[1]["data"][0]["context_length"] == status["context_length"]
    assert server.call("/v1/messages/count_tokens", ASKING)[1]["input_tokens"] > 10
    assert server.call(CHAT, ASKING | {"top_p": 7, "stream": True})[0] == 400
    assert server.metric("engine_sequences") == 0 and state(server) == "unloaded"
    assert answer(server) == ANSWER and state(server) == "loaded"


def test_stored_responses_and_the_disk_cache_outlive_an_unload(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    first = client.responses.create(model="m", input=QUESTION)
    server.call("/unload", {})
    second = client.responses.create(model="m", input=QUESTION, previous_response_id=first.id, max_output_tokens=1)
    assert second.usage.input_tokens > 2 * first.usage.input_tokens
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_an_unload_waits_for_the_running_reply(server, capsys):
    with ThreadPoolExecutor() as pool, post(server, ENDLESS):
        wait_for(lambda: server.metric("engine_sequences"))
        command = pool.submit(run, "-m", "exaone_mlx", "unload", "--url", server.url)
        wait_for(lambda: "no reply is running" in server.log.read_text())
        assert answer(server) == ANSWER and not command.done() and server.metric("engine_sequences")
    assert f"toy at {server.url} (process {server.process.pid}): unloaded" in command.result().stdout
    server.call("/load", {})
    main(["status", "--url", f"http://localhost:{server.port}/v1/"])
    assert ": loaded\n  Memory: " in capsys.readouterr().out


def test_a_failed_load_is_reported_and_tried_again(server, folder):
    server.call("/unload", {})
    away = (folder / "model.safetensors").rename(folder.parent / "away")
    status, reply = server.call(CHAT, ASKING)
    assert status == 503 and "has no model*.safetensors" in reply["error"]["message"]
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    with pytest.raises(anthropic.APIError, match="could not be loaded"):
        list(client.messages.create(model="m", messages=ASKING["messages"], max_tokens=9, stream=True))
    assert server.call("/health")[0] == 503 and "could not be loaded" in server.call("/status")[1]["problem"]
    away.rename(folder / "model.safetensors")
    assert answer(server) == ANSWER and server.call("/health")[0] == 200
    assert "Traceback" not in server.log.read_text()


def test_a_request_is_checked_again_for_the_files_that_are_loaded(server, folder):
    server.call("/unload", {})
    original = (folder / "config.json").read_text()
    (folder / "config.json").write_text(json.dumps(json.loads(original) | {"max_position_embeddings": 512}))
    status, reply = server.call(TEXT, {"prompt": [5] * 600})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    (folder / "config.json").write_text(original)
    server.call("/unload", {})
    assert server.call("/load", {})[1]["context_length"] > 512


def test_a_plain_prompt_is_tokenized_again_for_the_files_that_are_loaded(server, folder):
    def prompt_tokens():
        return server.call(TEXT, {"prompt": "which is bigger", "max_tokens": 1})[1]["usage"]["prompt_tokens"]

    before = prompt_tokens()
    server.call("/unload", {})
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer["model"]["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert before < prompt_tokens() == len("which is bigger")
    shutil.copyfile(DEMO / "tokenizer.json", folder / "tokenizer.json")
    server.call("/unload", {})


def test_an_idle_server_unloads_however_it_is_watched():
    with serving("--idle-unload", 0.005, "--temp", 0, "--api-key", "secret") as server:
        for path in ("/load", "/unload"):
            assert server.call(path, {})[0] == 401
            assert server.call(path, {}, x_api_key="secret", Origin="http://other.example")[0] == 403

        def is_unloaded():
            for path, body in {"/health": None, "/metrics": None, "/markdown": {"text": "a"}}.items():
                assert server.call(path, body, x_api_key="secret")[0] == 200
            return server.call("/status", x_api_key="secret")[1]["state"] == "unloaded"

        wait_for(is_unloaded)
        reply = server.call(TEXT, ENDLESS | {"max_tokens": 300}, x_api_key="secret")[1]  # outlasts the idle time
        assert reply["usage"]["completion_tokens"] == 300
        wait_for(is_unloaded)


@pytest.mark.parametrize("streamed", ["off", "on"])
def test_rounds_of_unloading_lose_no_reply_and_no_memory(tmp_path, streamed):
    model = checkpoints.write(tmp_path, unloading.LARGE | {"num_experts": 8})
    assert unloading.stress(model, 1, "--stream-experts", streamed)
