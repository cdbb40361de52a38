"""The Mac does not fall asleep during long work, and may sleep again afterwards."""

import os
from types import SimpleNamespace

import psutil
import pytest

from exaone_mlx import load
from exaone_mlx.checkpoint.hub.download import download
from exaone_mlx.cli import bench
from exaone_mlx.cli.main import main
from exaone_mlx.support import process
from tests.support.hub_mock import REPO, hub_here
from tools.models.checkpoints import tokens
from tools.rigs.servers import wait_for


@pytest.fixture
def caffeinates(tmp_path, monkeypatch):
    """Gives the options of each `caffeinate` that is running, by its process id."""
    program = tmp_path / "caffeinate"
    note_options = f'cd "{tmp_path}"; echo "$@" > $$.new; mv $$.new $$'
    program.write_text(f"#!/bin/sh\n{note_options}\nexec sleep 100\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return lambda: {
        file.name: file.read_text().split() for file in tmp_path.glob("*[0-9]") if psutil.pid_exists(int(file.name))
    }


def test_replies_keep_it_awake_for_a_limited_time_and_an_idle_model_does_not(tiny_folder, caffeinates, monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(process, "time", clock)
    with load(tiny_folder) as llm:
        llm.wait_until_idle()
        assert not caffeinates()
        llm.generate(tokens(5), max_tokens=8)
        first = wait_for(caffeinates)
        assert list(first.values()) == [["-i", "-s", "-t", "600", "-w", str(os.getpid())]]
        llm.generate(tokens(5), max_tokens=8)
        assert caffeinates() == first
        clock.now += 400
        llm.generate(tokens(5), max_tokens=8)
        second = wait_for(caffeinates)
        assert len(second) == 1 and second.keys() != first.keys()
    assert not caffeinates()


def test_a_download_keeps_it_awake(tiny_folder, caffeinates, tmp_path):
    seen = []
    with hub_here(tiny_folder, tmp_path / "home") as hub:
        hub.wait_for_link = lambda size: hub.counts["xorbs"] and seen.append(wait_for(caffeinates, 10))
        download(REPO)
    assert seen and not caffeinates()


def test_a_benchmark_keeps_it_awake(caffeinates, monkeypatch):
    def stop(*_):
        raise SystemExit(f"{len(wait_for(caffeinates, 10))} running")

    monkeypatch.setattr(bench, "_workloads", stop)
    with pytest.raises(SystemExit, match="1 running"):
        main(["bench"])
    assert not caffeinates()
