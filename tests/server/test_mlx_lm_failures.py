"""In `exaone_mlx.mlx_lm_server`, a reply that fails or is cut short must not look finished."""

import threading
from functools import partial
from http.server import ThreadingHTTPServer

import openai
import pytest

from exaone_mlx import load
from exaone_mlx.errors import CheckpointError
from exaone_mlx.mlx_lm_server import Handler
from exaone_mlx.server.access import Access
from exaone_mlx.server.monitoring import Health
from tests.support.clients import ENDLESS
from tools.rigs.servers import wait_for

pytestmark = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def llm():
    with load() as llm:
        yield llm


@pytest.fixture
def failure(llm, stream, caplog):
    """Asks for an endless reply, and gives the SDK's error."""
    handler = partial(Handler, llm, {}, Access("127.0.0.1", None, ()), Health(llm))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.server_port}/v1", api_key="none", max_retries=0)

        def ask():
            with pytest.raises(openai.APIError) as raised:
                list(client.completions.create(model="m", stream=stream, **ENDLESS))
            assert "Traceback" not in caplog.text
            return raised.value

        yield ask


def test_a_shutdown_during_a_reply(llm, failure, stream):
    def shut_down():
        wait_for(lambda: llm.running_sequences)
        llm.close()

    threading.Thread(target=shut_down).start()
    error = failure()
    assert "shutting down" in error.message
    assert stream or error.status_code == 503


def test_a_request_that_arrives_during_a_shutdown(llm, failure, stream):
    llm.close()
    error = failure()
    assert "has been closed" in error.message
    assert stream or error.status_code == 503


def test_a_pass_that_fails(llm, failure, stream, monkeypatch):
    def unreadable(works):
        raise CheckpointError("a shard is gone")

    monkeypatch.setattr(llm.worker.engine.stepper, "launch", unreadable)
    error = failure()
    assert "a shard is gone" in error.message
    assert stream or error.status_code == 500
