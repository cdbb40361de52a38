import mlx.core as mx
import pytest

from exaone_mlx import load
from tests.support.pools import MANY
from tools.models import checkpoints


@pytest.fixture(scope="module", autouse=True)
def uncompiled():
    """Each new graph costs a run of the C++ compiler on a CPU. The tests in other processes do compile."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(autouse=True)
def cold_start(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("many"), MANY, shards=3)


@pytest.fixture(scope="module")
def resident(folder):
    with load(folder, prompt_cache_bytes=0) as llm:
        yield llm
