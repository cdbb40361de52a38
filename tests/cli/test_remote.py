"""`chat` and `generate` beside a running server."""

import json
import os
import shutil
import signal
from contextlib import closing

import pytest

from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.cli import flags
from exaone_mlx.cli.main import main
from tests.support.processes import Terminal
from tests.support.questions import ANSWER, DICE, QUESTION, ROLL, SCHEMA
from tools.rigs.servers import serving, wait_for

HELD_SERVER = ("tests.support.held_load", "serve")
USING = "on the server at"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HOLD", str(tmp_path_factory.mktemp("held") / "hold"))
        yield shutil.copytree(DEMO, tmp_path_factory.mktemp("remote") / "toy")


@pytest.fixture(scope="module")
def server(folder):
    """Its key and its defaults must make no difference to the commands."""
    own = ["--api-key", "secret", "--temp", 50, "--max-tokens", 2, "--no-think", "--prompt-cache-dir", folder / "cache"]
    with serving("--model", folder, *own, module=HELD_SERVER) as server:
        yield server


class LoadsItsOwn(Exception):
    pass


@pytest.fixture
def generate(server, folder, monkeypatch, capsys):
    def load_model(*_, **__):
        raise LoadsItsOwn(capsys.readouterr().err)

    def generate(*arguments):
        with open(os.devnull) as nothing:
            monkeypatch.setattr("sys.stdin", nothing)
            main(["generate", "--model", str(folder), *map(str, arguments)])
        return capsys.readouterr()

    monkeypatch.setattr(flags, "load_model", load_model)
    return generate


def status(server):
    return server.call("/status", x_api_key="secret")[1]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (QUESTION, {"seed": 3, "temperature": 2}),
        (QUESTION, {"temperature": 0, "json_schema": SCHEMA, "thinking_budget": 4}),
        (QUESTION, {"temperature": 0, "stop": "than"}),
        (ROLL, {"temperature": 0, "tools": [DICE]}),
    ],
)
def test_the_result_is_that_of_a_model_in_this_process(generate, demo, prompt, options):
    def comparable(result):
        calls = [(call["name"], call["arguments"]) for call in result["tool_calls"]]
        counts = {name: result["stats"][name] for name in ("prompt_tokens", "generated_tokens", "reasoning_tokens")}
        return result | {"stats": counts, "tool_calls": calls}

    options = options | {"max_tokens": 150}
    arguments = []
    for name, value in options.items():
        arguments += [f"--{name.replace('_', '-')}", value if isinstance(value, str) else json.dumps(value)]
    remote = json.loads(generate("-p", prompt, "--json", *arguments).out)
    assert comparable(remote) == comparable(demo.chat([{"role": "user", "content": prompt}], **options).as_dict())


def test_no_server_loads_the_model_here(generate):
    with pytest.raises(LoadsItsOwn):
        generate("-p", QUESTION, "--no-server")


def test_an_unloaded_server_loads_and_the_output_is_as_ever(generate, server, demo):
    server.call("/unload", {}, x_api_key="secret")
    out, err = generate("-p", QUESTION, "--temp", 0)
    assert out == f"{ANSWER}\n"
    assert all(part in err for part in (USING, "is loading the model", "compare the decimals", "peak memory"))
    plain = generate("-p", "3.9 is", "--ignore-chat-template", "--temp", 0, "-m", 3, "--verbose", "False")
    assert plain.out == demo.generate("3.9 is", temperature=0, max_tokens=3).text + "\n" and USING not in plain.err
    with pytest.raises(SystemExit, match=r"^error: the prompt has over \d+ tokens, but the context holds"):
        generate("-p", "word 1 " * 200_000)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--model", DEMO], "differs in --model."),
        (["--kv-bits", 8, "--prefill-step-size", 64], "differs in --kv-bits, --prefill-step-size."),
    ],
)
def test_another_setup_is_used_only_by_its_url(generate, server, arguments, reason):
    with pytest.raises(LoadsItsOwn, match=reason):
        generate("-p", QUESTION, *arguments)
    out, err = generate("-p", QUESTION, "--temp", 0, "--url", server.url, *arguments)
    assert out == f"{ANSWER}\n" and "have no effect" in err


@pytest.mark.parametrize("where", ["server", "url", "here"])
def test_no_history_leaves_nothing_in_the_saved_cache_on_disk(server, folder, settings_file, monkeypatch, where):
    def cached_after(*arguments):
        with open(os.devnull) as nothing:
            monkeypatch.setattr("sys.stdin", nothing)
            main(["generate", "-p", f"{where}: {QUESTION}", "--temp", "0", "-m", "60", *route, *arguments])
        wait_for(lambda: "exaone_engine_sequences 0.0" in server.call("/metrics", x_api_key="secret")[1])
        server.call("/unload", {}, x_api_key="secret")  # which finishes its writing
        return set((folder / "cache").glob("*.safetensors"))

    settings_file.write_text(f'model = "{folder}"\nprompt-cache-dir = "{folder}/cache"')
    route = {"server": [], "url": ["--url", server.url], "here": ["--no-server"]}[where]
    server.call("/unload", {}, x_api_key="secret")
    before = set((folder / "cache").glob("*.safetensors"))
    assert cached_after("--no-history") == before < cached_after()


def test_a_server_whose_files_are_out_of_date_is_not_used(generate, server, folder):
    server.call("/load", {}, x_api_key="secret")
    (folder / "generation_config.json").write_text('{"do_sample": false, "eos_token_id": [2, 53]}')
    with pytest.raises(LoadsItsOwn, match="files have changed"):
        generate("-p", QUESTION)
    main(["unload"])
    assert generate("-p", QUESTION).out.endswith(f"\n{ANSWER}\n")


def test_a_server_with_no_record_needs_its_key(generate, server, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="needs its key in EXAONE_MLX_API_KEY"):
        generate("-p", QUESTION, "--url", server.url)
    monkeypatch.setenv("EXAONE_MLX_API_KEY", "secret")
    assert generate("-p", QUESTION, "--temp", 0, "--url", server.url).out == f"{ANSWER}\n"
    with pytest.raises(SystemExit, match="is not an exaone-mlx server"):
        generate("-p", QUESTION, "--url", f"{server.url}/other")


@pytest.mark.parametrize("path", ["/events", "/events/check", "/events/cancel"])
def test_the_routes_keep_the_access_rules_and_refuse_bad_bodies(server, path):
    assert server.call(path, {})[0] == 401
    assert server.call(path, {}, x_api_key="secret", Origin="http://other.example")[0] == 403
    for body in ({}, {"prompt": [[]]}, {"prompt": "a", "options": {"self": 1}}, {"prompt": "a", "options": []}):
        assert server.call(path, body, x_api_key="secret")[0] == 400


def test_a_chat_is_ready_before_the_model_and_can_stop_waiting(server, folder, tmp_path):
    server.call("/unload", {}, x_api_key="secret")
    with (
        open(os.environ["HOLD"], "w"),
        closing(Terminal(tmp_path, "generate.py", "--model", folder, "--temp", 0)) as chat,
    ):
        assert "With it the chat has" in chat.say(f"/attach {folder}/config.json")
        wait_for(lambda: status(server)["state"] == "loading")
        chat.say("/undo")
        chat.enter("Hello\r")
        wait_for(lambda: "Loading: " in chat.screen)
        chat.process.send_signal(signal.SIGINT)
        chat.say("/undo")
        assert "Stopped." in chat.screen
        os.unlink(os.environ["HOLD"])
        assert ANSWER in chat.say(QUESTION)
        chat.leave("\x04")


def test_a_chat_stops_a_reply_and_outlives_its_server(folder, tiny_folder, tmp_path):
    arguments = ["generate.py", "--model", tiny_folder, "--temp", 0, "--no-think"]

    def stop_a_reply(chat):
        start = chat.enter("hello\r")
        wait_for(lambda: len(chat.screen[start:].partition(Terminal.LINE_TAKEN)[2]) > 100)
        chat.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopped." in chat.screen[start:])
        assert "peak memory" in chat.screen[start:]

    with serving("--model", tiny_folder) as first, closing(Terminal(tmp_path, *arguments)) as chat:
        stop_a_reply(chat)
        first.process.kill()
        first.process.wait()
        assert "has stopped; start it again" in chat.say("hello")
        with serving("--model", tiny_folder):
            stop_a_reply(chat)
        chat.say(f"/save {tmp_path}/chat.json")
    messages = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert [bool(message["content"]) for message in messages] == [True] * 4
