"""What an operator relies on: /health, the key, the allowed origins, the limit on open files and shutting down."""

import os
import resource
import shutil
import signal
import socket
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import openai
import pytest

from tests.support.clients import ENDLESS, post
from tests.support.processes import HURRIED_SERVER, run
from tools.models import checkpoints
from tools.rigs.servers import serving, wait_for

TEXT = "/v1/completions"
MODULES = {"ours": ["exaone_mlx", "serve"], "mlx-lm": ["exaone_mlx.mlx_lm_server"]}
SHARDS = 40


@contextmanager
def few_open_files(count):
    """Child processes inherit the limit."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture(scope="module", params=MODULES)
def module(request):
    return MODULES[request.param]


@pytest.fixture(scope="module")
def server(module):
    origins = "vscode-webview://*, http://[::1]:*,https://*.app.example,HTTP://Plain.example/"
    with ExitStack() as stack:
        with few_open_files(256):
            server = stack.enter_context(serving("--allowed-origins", origins, module=module))
        yield server


def preflight(server, origin):
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("OPTIONS", TEXT, headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
        return connection.getresponse().getheader("Access-Control-Allow-Origin")


def test_origins_match_by_pattern_and_a_refused_one_is_logged(server):
    for origin in ("vscode-webview://1a2b", "http://[::1]:3000", "https://a.app.example", "http://plain.example"):
        assert preflight(server, origin) == origin and server.call("/v1/models", Origin=origin)[0] == 200
    for origin in ("vscode-file://1a2b", "http://1:3000", "https://a.app.example.org", "https://a-app.example"):
        assert preflight(server, origin) is None
        wait_for(lambda origin=origin: f"403: cross-origin requests from {origin} " in server.log.read_text())
        assert server.call("/v1/models", Origin=origin)[0] == 403


def test_an_origin_that_cannot_match_is_refused():
    assert "localhost:3000 is not an" in run("-m", "exaone_mlx", "serve", "--allowed-origins", "localhost:3000").stderr


def test_more_clients_than_a_macs_default_of_open_files(server):
    with ExitStack() as stack, few_open_files(1024):
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.call(TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200


def test_a_streamed_model_may_have_more_shards_than_open_files(tmp_path):
    folder = checkpoints.write(tmp_path, shards=SHARDS)
    script = (
        "import resource, sys, exaone_mlx.llm\n"
        f"resource.setrlimit(resource.RLIMIT_NOFILE, ({SHARDS // 2}, 1024))\n"
        "print(exaone_mlx.load(sys.argv[1], stream_experts=True).context_length)"
    )
    assert int(run("-c", script, folder).stdout) > 0


def test_health_follows_the_streamed_weights(module, tiny_folder, tmp_path):
    shard = next(shutil.copytree(tiny_folder, tmp_path / "model").glob("*.safetensors"))
    with serving("--model", shard.parent, "--stream-experts", "on", module=module) as server:
        assert server.call("/health") == (200, {"status": "ok"})
        shard.rename(tmp_path / "away")
        assert server.call("/health") == (503, {"status": "unavailable"})
        assert f"{shard.name}: No such file" in server.log.read_text()
        (tmp_path / "away").rename(shard)
        assert server.call("/health")[0] == 200
        os.utime(shard, (1, 1))
        assert server.call("/health")[0] == 503 and f"{shard.name} has changed" in server.log.read_text()
        if module == MODULES["ours"]:
            status = server.call("/status")[1]
            assert not status["alive"] and shard.name in status["problem"]


def test_a_key_allowed_origins_keep_alives_and_a_clean_shutdown():
    flags = ["--api-key", "secret", "--allowed-origins", "http://app.example", "--decode-concurrency", 1]
    with serving(*flags, module=HURRIED_SERVER) as server:
        attempts = [
            {},
            {"x_api_key": "é"},
            {"x_api_key": "secret"},
            {"Authorization": "Bearer secret", "Origin": "http://app.example"},
        ]
        assert [server.call("/v1/models", **headers)[0] for headers in attempts] == [401, 401, 200, 200]
        assert server.call("/health")[0] == 200
        assert "cannot listen" in run("-m", "exaone_mlx", "serve", "--port", server.port).stderr
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0)
        running = client.completions.create(model="m", stream=True, **ENDLESS)
        next(running)
        with client.completions.with_streaming_response.create(model="m", prompt="a", stream=True) as waiting:
            lines = waiting.iter_lines()
            assert next(lines) == ": keep-alive"
            server.process.send_signal(signal.SIGTERM)
            assert "shutting down" in "".join(lines)
        assert server.process.wait(120) == 0 and "Traceback" not in server.log.read_text()


def test_repeated_ctrl_c_exits_cleanly(module):
    with (
        serving("--prefill-step-size", 512, module=module) as server,  # a pass still outlasts many signals
        post(server, {"prompt": [5] * 100_000, "stream": True}) as connection,
    ):
        assert b" 200 " in connection.recv(100)

        def exited():
            server.process.send_signal(signal.SIGINT)
            return server.process.poll() is not None

        wait_for(exited)
        assert server.process.returncode == 130 and "Traceback" not in server.log.read_text()
