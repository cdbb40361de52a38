import mlx.core as mx
import pytest

from tests.kernels import device


@pytest.fixture
def gpu(request, monkeypatch, tmp_path):
    """Metal, unless a test is parametrized by language. No trial has been run on it yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    device.emulate(monkeypatch, getattr(request, "param", "metal"))
    if not device.REAL:
        mx.disable_compile()
    yield
    mx.enable_compile()
