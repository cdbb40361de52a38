"""A drafter file on a model that is short of memory."""

import mlx.core as mx
import pytest

from exaone_mlx import load
from exaone_mlx.checkpoint.files import DRAFTER_FILE, Folder
from exaone_mlx.cli.doctor import examine
from exaone_mlx.kernels import language
from exaone_mlx.machine import memory
from exaone_mlx.runtime.startup import Settings, must_stream, outline_model
from exaone_mlx.training.layer import Subject
from tests.support.pools import limit_for
from tools.models import checkpoints

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def uncompiled():
    """Each new graph costs a run of the C++ compiler on a CPU."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(scope="module")
def bare(tiny_folder, tmp_path_factory):
    """The tiny model with no MTP layer."""
    trunk = {name: value for name, value in checkpoints.tensors_of(tiny_folder).items() if not name.startswith("mtp.")}
    return checkpoints.write(tmp_path_factory.mktemp("bare"), tensors=trunk)


@pytest.fixture(scope="module")
def drafter(tiny_folder, tmp_path_factory):
    """The tiny model's MTP layer, as a drafter file."""
    path = tmp_path_factory.mktemp("drafter") / DRAFTER_FILE
    subject = Subject(Folder(tiny_folder), Settings())
    subject.write(subject.starting_parameters(), path)
    return path


def test_a_drafter_drafts_over_streamed_experts(tiny, tiny_folder, bare, drafter):
    prompt = checkpoints.tokens(20)
    expected = tiny.generate(prompt, num_draft_tokens=2, **GREEDY)
    with load(bare, drafter=drafter, stream_experts=True, memory_limit=limit_for(tiny_folder, 3)) as llm:
        result = llm.generate(prompt, num_draft_tokens=2, **GREEDY)
    assert result.tokens == expected.tokens
    assert result.stats.accepted == expected.stats.accepted > 0
    assert result.stats.expert_bytes_read


def test_a_drafter_counts_towards_whether_a_model_fits(bare, drafter):
    limit = memory.least_needed(outline_model(Folder(bare), Settings()).plan)
    assert not must_stream(Folder(bare), Settings(memory_limit=limit))
    assert must_stream(Folder(bare), Settings(memory_limit=limit, drafter=drafter))


def test_the_doctor_counts_a_drafter(tiny_folder, bare, drafter, monkeypatch):
    monkeypatch.setattr(language, "backend", lambda: None)
    monkeypatch.setattr(memory, "wired_limit", lambda: None)
    limit = memory.least_needed(outline_model(Folder(tiny_folder), Settings()).plan)
    monkeypatch.setattr(memory, "device_memory", lambda: limit)

    def context(**settings):
        return examine(str(bare), **settings).system["its context"]

    assert context(drafter=str(drafter)) == f"{memory.MIN_CONTEXT} tokens" != context()
