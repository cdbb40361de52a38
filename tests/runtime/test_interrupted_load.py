"""A signal while the model loads."""

import signal

import pytest

from tests.support.processes import run

ENDLESS_LOAD = """
import os, signal, threading, time
import mlx.core as mx
import exaone_mlx.runtime.loaded
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

def load_for_a_minute(*_):
    weights, deadline = mx.ones(2**22), time.monotonic() + 60
    threading.Timer(0.1, os.kill, (os.getpid(), {signal})).start()
    while time.monotonic() < deadline:
        mx.eval(weights + 1)
    print("loaded")

exaone_mlx.runtime.loaded.start_engine = load_for_a_minute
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
