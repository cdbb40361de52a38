"""A write that fails names its file. A limit on the size of files stands in for a full disk."""

import resource
from contextlib import contextmanager

import mlx.core as mx
import pytest

from exaone_mlx import convert, load
from exaone_mlx.bench import scale
from exaone_mlx.training.run import train_drafter
from tests.support.conversions import little_bundled_text
from tests.support.hub_mock import REPO, hub_here
from tools.models.checkpoints import tokens


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(autouse=True)
def uncompiled():
    """The C++ compiler would meet the limit too."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def file_that_failed(job, size=10_000):
    with pytest.raises(OSError, match="File too large") as failure, files_of_at_most(size):
        job()
    return failure.value.filename


def test_a_conversions_shard_state_and_download(tiny_folder, tmp_path):
    with little_bundled_text():
        assert file_that_failed(lambda: convert(tiny_folder, tmp_path / "a")).startswith(f"{tmp_path}/a/model-00001")
        assert file_that_failed(lambda: convert(tiny_folder, tmp_path / "b"), 150_000).endswith("state.safetensors")
    with hub_here(tiny_folder, tmp_path / "home"):
        failed = file_that_failed(lambda: convert(REPO, tmp_path / "c", calibration=False), 200_000)
    assert failed.startswith(f"{tmp_path}/c/.unfinished/source/")


def test_a_drafter_and_the_states_that_are_collected_for_one(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert file_that_failed(lambda: load(tiny_folder, drafter=tiny_folder)).startswith(
        f"{tmp_path}/exaone-mlx/drafters"
    )
    data = tmp_path / "data.txt"
    data.write_text("A few words. " * 400)
    assert file_that_failed(lambda: train_drafter(tiny_folder, data, output=tmp_path / "out")).endswith(".states")


def test_the_benchmarks_scale_model(tmp_path):
    assert file_that_failed(lambda: scale.build(tmp_path, 2, {"0.6"}, scale.SCALE_WIDTH)).startswith(str(tmp_path))


def test_a_prompt_cache_file(tiny_folder, tmp_path, caplog):
    with load(tiny_folder, prompt_cache_dir=tmp_path) as llm, files_of_at_most(10_000):
        llm.generate(tokens(60), max_tokens=1)
        llm.wait_until_idle()
    assert f"File too large: '{tmp_path}/" in caplog.text and not list(tmp_path.iterdir())
