from types import SimpleNamespace

import pytest

from exaone_mlx.checkpoint.hub import retries


@pytest.fixture
def clock(monkeypatch):
    """Retries wait on this clock, and no time passes."""

    def sleep(seconds):
        clock.now += seconds
        clock.on_tick()

    clock = SimpleNamespace(now=0.0, sleep=sleep, monotonic=lambda: clock.now, on_tick=lambda: None)
    monkeypatch.setattr(retries, "time", clock)
    return clock
