"""Faults that were found by reading the code."""

import json
import shutil
import signal

import pytest

from exaone_mlx import CheckpointError, ExaoneError, convert, load, upload
from exaone_mlx.chat.prompter import Prompter
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.cli.main import main
from tests.support.processes import run
from tools.rigs.servers import serving

ENDLESS_LOAD = """
import os, signal, threading, time
import mlx.core as mx
import exaone_mlx.runtime.startup
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

def load_for_a_minute(*_):
    weights, deadline = mx.ones(2**22), time.monotonic() + 60
    threading.Timer(0.1, os.kill, (os.getpid(), {signal})).start()
    while time.monotonic() < deadline:
        mx.eval(weights + 1)
    print("loaded")

exaone_mlx.runtime.startup.start_engine = load_for_a_minute
"""


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_while_loading_ends_the_command_cleanly(stop, status):
    command = 'from exaone_mlx.cli.main import main; main(["serve", "--port", "0"])'
    done = run("-c", ENDLESS_LOAD.format(signal=int(stop)) + command)
    assert (done.returncode, done.stdout) == (status, "")


def test_an_interrupted_load_stops_and_gives_its_memory_back():
    program = """
try:
    exaone_mlx.load()
except KeyboardInterrupt:
    threads = [thread.name for thread in threading.enumerate()]
    print("exaone-mlx" in threads, mx.get_active_memory() + mx.get_cache_memory() < 2**20)"""
    assert run("-c", ENDLESS_LOAD.format(signal=int(signal.SIGINT)) + program).stdout == "False True\n"


def test_mlx_lms_handler_takes_any_token_limit_over_the_servers():
    request = {"prompt": "a", "temperature": 0, "logit_bias": {"70": 100}}
    with serving("--max-tokens", 2, module=("exaone_mlx.mlx_lm_server",)) as server:

        def generated(**fields):
            _, response = server.call("/v1/completions", request | fields)
            return response["usage"]["completion_tokens"], response["choices"][0]["text"]

        count, text = generated()
        assert count == 2
        for field in ("max_tokens", "max_completion_tokens"):
            assert generated(**{field: 32768}, stop=text * 2)[0] == 4


@pytest.fixture
def demo_copy(tmp_path):
    return shutil.copytree(DEMO, tmp_path / "model")


def answer_batch(folder, line, *arguments):
    (folder / "in.jsonl").write_text(json.dumps(line))
    main(["batch", str(folder / "in.jsonl"), "-o", str(folder / "out.jsonl"), "-m", "2", *map(str, arguments)])
    return json.loads((folder / "out.jsonl").read_text())


def test_a_batch_of_plain_prompts_needs_no_chat_template(demo_copy, tmp_path):
    (demo_copy / "chat_template.jinja").unlink()
    assert answer_batch(tmp_path, {"prompt": "a", "ignore_eos": True}, "--model", demo_copy)["text"]


def test_a_batchs_tool_choice_applies_to_the_tools_of_each_line(tmp_path):
    line = {"messages": [{"role": "user", "content": "go"}], "tools": [{"name": "roll"}], "max_tokens": 60}
    result = answer_batch(tmp_path, line, "--tool-choice", "required", "--no-think", "--temp", 0)
    assert result["tool_calls"][0]["name"] == "roll"


def test_a_chat_template_in_another_encoding_is_refused_by_name(demo_copy):
    (demo_copy / "chat_template.jinja").write_text("안녕하세요", encoding="cp949")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        Prompter(Folder(demo_copy))


def test_a_path_with_a_tilde_and_no_slash_is_only_a_missing_folder():
    path = "~no-such-user/model"
    for attempt in (lambda: load(path), lambda: load(adapter_path=path), lambda: upload(path, "a/b", dry_run=True)):
        with pytest.raises(ExaoneError, match=path):
            attempt()
    assert str(convert(mlx_path=path, dry_run=True).path) == path


def test_a_folder_that_the_finder_has_shown_still_counts_as_empty(tiny_folder, tmp_path):
    (tmp_path / ".DS_Store").touch()
    assert (convert(tiny_folder, tmp_path, quantize=False).path / "config.json").exists()
