"""A load beside others that hold the machine's memory. The Macs here are so small that the toy fills them."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import mlx.core as mx
import pytest

from exaone_mlx import CapacityError, load
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.cli.main import main
from exaone_mlx.machine import holders, memory
from exaone_mlx.runtime.startup import Settings, outline_model
from exaone_mlx.support.units import GIB
from tests.support.mac import pretend_mac
from tests.support.pools import limit_for, pool
from tools.rigs.servers import ROOT

STILL_LOADING = """
import sys, pytest, exaone_mlx.runtime.startup
from tests.support.mac import pretend_mac
pretend_mac(pytest.MonkeyPatch(), {installed_gb})
exaone_mlx.runtime.startup._load_model = lambda *_: (print(flush=True), sys.stdin.read())
exaone_mlx.load()
"""
IDLE = "import sys; print(flush=True); sys.stdin.read()"


@pytest.fixture(autouse=True)
def no_other_tests_models(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(holders, "UNWIRING_SECONDS", 0)
    gc.collect()
    active, earlier = mx.get_active_memory, mx.get_active_memory()
    monkeypatch.setattr(mx, "get_active_memory", lambda: max(0, active() - earlier))


def mac_for(copies):
    """The GB of a Mac whose wired limit holds the toy that many times, with a short context."""
    plan = outline_model(Folder(DEMO), Settings()).plan
    return copies * memory.least_needed(plan) / GIB * 4 / 3


@contextmanager
def program(path, text, *arguments):
    path.write_text(text)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, path, *arguments], env=os.environ | {"PYTHONPATH": ROOT}, **pipes) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


def test_a_command_is_refused_while_another_still_loads_and_runs_once_that_is_killed(tmp_path, monkeypatch):
    installed_gb = mac_for(1.2)
    with program(tmp_path / "first", STILL_LOADING.format(installed_gb=installed_gb), "serve") as first:
        pretend_mac(monkeypatch, installed_gb)
        with pytest.raises(SystemExit) as refusal:
            main(["chat"])
        assert f"first serve` (process {first.pid}) with {DEMO} holds" in refusal.value.code
    load().close()
    assert not list(tmp_path.glob("cache/**/*.json"))


@pytest.mark.parametrize("settings", [{}, {"stream_experts": False}, {"memory_limit": "whole"}])
def test_a_second_load_in_one_process_is_refused_until_the_first_closes(monkeypatch, settings):
    pretend_mac(monkeypatch, mac_for(1.2))
    if "memory_limit" in settings:
        settings = {"memory_limit": memory.device_memory()}
    with load(**settings), pytest.raises(CapacityError, match="free now: this process with .*demo holds"):
        load(**settings)
    load(**settings).close()


def test_of_loads_that_start_together_as_many_run_as_fit(monkeypatch):
    pretend_mac(monkeypatch, mac_for(2.2))
    with ThreadPoolExecutor(4) as threads:
        loads = [threads.submit(load) for _ in range(4)]
    assert sum(isinstance(each.exception(), CapacityError) for each in loads) == 2
    for each in loads:
        if not each.exception():
            each.result().close()


def test_a_second_streamed_copy_is_refused_unless_it_is_given_a_limit_that_is_free(tiny_folder, monkeypatch):
    pretend_mac(monkeypatch, 1, wired_gb=limit_for(tiny_folder, 3) / GIB)
    monkeypatch.setattr(memory, "WIRED_SHARE", 1)  # the tiny model's experts are under a twentieth of its needs
    with load(tiny_folder) as first, pytest.raises(CapacityError, match="this process with"):
        assert pool(first)
        load(tiny_folder)
    limit = limit_for(tiny_folder, 2)
    pretend_mac(monkeypatch, 1, wired_gb=2.1 * limit / GIB)
    with load(tiny_folder, memory_limit=limit), load(tiny_folder, memory_limit=limit) as second:
        assert pool(second)


def test_another_program_that_holds_a_model_is_named_without_its_options(tmp_path, monkeypatch):
    mac = pretend_mac(monkeypatch, mac_for(1.2))
    with program(tmp_path / "mlx_lm.server", IDLE, "--api-key=secret") as server:
        mac.footprints[server.pid] = memory.physical_memory() * 2 // 3
        with pytest.raises(CapacityError, match=rf"mlx_lm.server` \(process {server.pid}\) holds"):
            load()
        load(memory_limit=memory.device_memory()).close()  # the user knows better


def test_wired_memory_counts_whoever_holds_it_unless_it_is_being_freed(monkeypatch):
    mac = pretend_mac(monkeypatch, mac_for(1.2))
    installed = memory.physical_memory()
    monkeypatch.setattr(memory, "WIRING_SLACK", installed // 100)
    mac.wired_by_all = [installed * 9 // 10]
    with pytest.raises(CapacityError, match="Wired Memory"):
        load()
    mac.wired_by_all = [installed * tenths // 10 for tenths in (9, 8, 5, 2)]
    load().close()


def test_ordinary_programs_cost_a_model_nothing(monkeypatch, caplog):
    mac = pretend_mac(monkeypatch, mac_for(1.2))
    with load() as alone:
        budget = alone.worker.engine.caches.budget
    mac.footprints = dict.fromkeys(holders.psutil.pids(), memory.physical_memory() // 5)
    mac.wired_by_all = [memory.physical_memory() // 5]
    with load() as llm:
        assert llm.worker.engine.caches.budget == budget and not caplog.text


def test_a_model_that_gets_a_shorter_context_says_why(monkeypatch, caplog):
    pretend_mac(monkeypatch, mac_for(3))
    with load() as first, load() as second:
        assert second.context_length < first.context_length
    assert "gets only" in caplog.text and "this process with" in caplog.text


def test_many_toys_fit_a_small_mac(monkeypatch):
    pretend_mac(monkeypatch, 7)
    with ExitStack() as stack:
        toys = [stack.enter_context(load()) for _ in range(16)]
        assert len({toy.context_length for toy in toys}) == 1


@pytest.mark.parametrize("cache", ["file", "x" * 300], ids=["cannot be made", "cannot be looked for"])
def test_a_model_loads_with_no_folder_for_its_claim(tmp_path, monkeypatch, cache):
    """A name that is too long fails as another user's home folder does, but for root too."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
    with load() as llm:
        assert llm.generate("Hello", max_tokens=1).tokens
