"""Forks, other threads, Ctrl-C, and many loads."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors import safe_open

from exaone_mlx import load
from exaone_mlx.engine.speculate.mtp import HOPELESS_MISSES
from tests.support.processes import run
from tools.models.checkpoints import tokens
from tools.rigs.servers import wait_for

PROLOGUE = """
import os, signal, threading, time
from exaone_mlx import ExaoneError, load
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
llm = load()
interrupt = lambda: os.kill(os.getpid(), signal.SIGINT)
"""


def test_a_forked_child_gets_a_clear_error():
    program = f"""{PROLOGUE}
if not os.fork():
    try:
        llm.generate("a")
    except ExaoneError as error:
        print(error, flush=True)
    llm.close()
    os._exit(0)
os.wait()
print(len(llm.generate("a", max_tokens=1).tokens))"""
    child, parent = run("-c", program).stdout.splitlines()
    assert "forked process" in child and parent == "1"


def test_dropping_a_model_frees_it():
    program = f"""{PROLOGUE}
import mlx.core as mx
llm.generate("a", max_tokens=9)
thread = llm.worker.thread
del llm
thread.join(60)
print(mx.get_active_memory() + mx.get_cache_memory())"""
    assert int(run("-c", program).stdout) < 2**16


def test_a_stream_can_be_closed_from_another_thread(tiny):
    stream = tiny.stream([200], max_tokens=4000, ignore_eos=True)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(list, stream)
        wait_for(lambda: stream.jobs[0].reply.result.tokens)
        stream.close()
        assert all(event.type != "done" for event in reader.result(timeout=60))
    tiny.wait_until_idle()
    assert len(stream.jobs[0].reply.result.tokens) < 4000


def test_a_stream_goes_on_after_ctrl_c():
    program = f"""{PROLOGUE}
stream = llm.stream([200] * 20000, max_tokens=1)
threading.Timer(0.2, interrupt).start()
try:
    list(stream)
except KeyboardInterrupt:
    stream.cancel()
print(list(stream)[-1].result.finish_reason)"""
    assert run("-c", program).stdout == "cancelled\n"


def test_ctrl_c_while_closing_waits_for_the_pass():
    program = f"""{PROLOGUE}
from exaone_mlx.engine.engine import Engine
close = Engine.close
Engine.close = lambda engine: interrupt() or time.sleep(0.5) or close(engine)
try:
    llm.close()
except KeyboardInterrupt:
    print(hasattr(llm.worker, "engine"))"""
    done = run("-c", program)
    assert (done.stdout, done.returncode) == ("False\n", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_loading_again_and_again_leaves_no_threads(tiny_folder, tmp_path):
    program = f"""
import os, time
from exaone_mlx import load
for _ in range(12):
    with load({str(tiny_folder)!r}, prompt_cache_dir={str(tmp_path)!r}) as llm:
        llm.generate([200, 201], max_tokens=2)
    print(len(os.listdir("/proc/self/task")))"""
    counts = list(map(int, run("-c", program).stdout.split()))
    assert counts[-1] <= counts[1] + 2  # one that has just been joined may still be listed


def test_a_program_that_just_exits_keeps_its_prompt_cache(tiny_folder, tmp_path):
    program = f"""
from exaone_mlx import load
llm = load({str(tiny_folder)!r}, prompt_cache_dir={str(tmp_path)!r})
stream = llm.stream({tokens(40)}, max_tokens=3000, seed=1, ignore_eos=True)
while len(stream.jobs[0].reply.result.tokens) < 20:
    next(stream)
print(stream.jobs[0].reply.result.tokens)"""
    done = run("-c", program)
    assert (done.returncode, done.stderr) == (0, "")
    with load(tiny_folder, prompt_cache_dir=tmp_path) as llm:
        lengths = [
            len(json.loads(safe_open(file, "numpy").metadata()["tokens"])) for file in tmp_path.glob("*.global.*")
        ]
        assert sum(lengths) > 60 and llm.generate(tokens(40), max_tokens=1).stats.cached_tokens == 39


def test_a_drafter_that_goes_bad_is_reported(tiny_folder, caplog, monkeypatch):
    options = {"max_tokens": 2 * HOPELESS_MISSES, "num_draft_tokens": 1, "seed": 1, "ignore_eos": True}
    with load(tiny_folder) as llm:
        assert llm.generate(tokens(10), **options).stats.accepted and not caplog.records
        drafter = llm.worker.engine.speculator.drafters[0]
        monkeypatch.setattr(drafter._head, "_head", lambda states: -llm.worker.engine.model.head(states))
        llm.generate(tokens(10), **options)
    assert ["in a row" in message for message in caplog.messages] == [True]
