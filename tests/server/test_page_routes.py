"""The page's files, the live state and who may reach them. tests/page has the page itself, in a browser."""

import re
from urllib.parse import urljoin

import anthropic
import pytest

from exaone_mlx.bench.timing import open_url
from exaone_mlx.server.access import Access, Refusal
from tools.rigs.servers import serving

KEY = {"x_api_key": "secret"}
TEXT, BODY = "/v1/completions", {"prompt": "a private prompt", "max_tokens": 3}


@pytest.fixture(scope="module")
def server():
    with serving("--api-key", "secret", "--temp", 0) as server:
        yield server


def test_the_page_and_all_that_it_names_are_served_without_a_key(server):
    types = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
    waiting, seen = {f"{server.url}/"}, set()
    while waiting:
        address = waiting.pop()
        assert address.startswith(server.url)
        seen.add(address)
        with open_url(address, timeout=60) as response:
            assert response.headers.get_content_type() == types.get(address.rpartition(".")[2], "text/html")
            policy = response.headers["Content-Security-Policy"]
            named = re.findall(r'(?:src=|href=|from )"([^"]+)"', response.read().decode())
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        waiting |= {urljoin(address, name) for name in named} - seen
    assert f"{server.url}/page/blocks.js" in seen


def test_nothing_else_is_served_without_a_key(server):
    for path in ("/status", "/metrics", "/page/", "/page/missing.js", "/page/../status"):
        assert server.call(path)[0] == 401
    assert server.call("/", BODY)[0] == 401
    assert server.call(TEXT, BODY, Origin=server.url)[0] == 401
    for path in ("/page/missing.js", "/page/../access.py"):
        assert server.call(path, **KEY)[0] == 404


def test_only_the_pages_own_origin_is_let_in(server):
    assert server.call(TEXT, BODY, Origin=server.url, **KEY)[0] == 200
    others = ["null", "", "http://127.0.0.1", f"{server.url}0", f"{server.url}.example", f"https{server.url[4:]}"]
    for origin in others:
        assert server.call(TEXT, BODY, Origin=origin, **KEY)[0] == 403
        assert server.call("/", Origin=origin)[0] == 403
    assert server.call("/", Host="other.example")[0] == 403
    assert server.call(TEXT, BODY, Host="other.example", Origin="http://other.example", **KEY)[0] == 403


def test_a_server_without_the_page_makes_no_exception_for_it():
    access, host = Access(api_key="secret"), {"host": "localhost:8080"}
    with pytest.raises(Refusal, match="API key"):
        access.check("GET", "/", host)
    with pytest.raises(Refusal, match="cross-origin"):
        access.check("POST", TEXT, host | {"origin": "http://localhost:8080", "x-api-key": "secret"})


def test_the_status_counts_tokens_and_holds_no_text(server):
    before = server.call("/status", **KEY)[1]
    usage = server.call(TEXT, BODY, **KEY)[1]["usage"]
    after = server.call("/status", **KEY)[1]
    assert after["tokens"]["prompt"] - before["tokens"]["prompt"] == usage["prompt_tokens"]
    assert after["tokens"]["generated"] - before["tokens"]["generated"] == usage["completion_tokens"]
    assert after["model"] == "demo" and after["needs_key"] and after["thinking"]
    assert "secret" not in str(after) and "private" not in str(after)


def test_anthropics_client_reads_the_list_of_models(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="secret", _strict_response_validation=True)
    (model,) = client.models.list()
    assert (model.type, model.display_name, model.created_at.year) == ("model", "demo", 1970)
    assert model.max_input_tokens == server.call("/status", **KEY)[1]["context_length"]
    assert client.models.retrieve("demo") == model
