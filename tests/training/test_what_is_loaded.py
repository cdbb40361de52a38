"""What training loads and holds: an adapter, the tables and the starting layer."""

import gc
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx import InputError, load
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.runtime.startup import Settings
from exaone_mlx.training import collect
from exaone_mlx.training.layer import Subject
from exaone_mlx.training.prompts import Task
from exaone_mlx.training.run import train_drafter
from exaone_mlx.training.trainer import Teacher, parts_of
from exaone_mlx.training.workspace import Examples
from tests.support.adapters import write_adapter
from tests.support.pools import limit_for
from tools.models import checkpoints


@pytest.fixture(autouse=True)
def uncompiled():
    """Each new graph costs a run of the C++ compiler on a CPU."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(json.dumps({"text": f"Passage {i} has a few more words in it."}) for i in range(2)))
    return path


def train_until_collected(folder, data, output, **settings):
    """Returns the bytes that MLX holds when the trainer first reports."""
    held = []

    def stop_after_collecting(doing, *_):
        if doing == "Measuring acceptance":
            held.append(mx.get_active_memory())
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_drafter(folder, data, output=output, progress=stop_after_collecting, **settings)
    return held[0]


def test_the_trainer_sees_an_adapters_embedding_and_head(tiny_folder, tmp_path):
    factors = write_adapter(tmp_path / "adapter")
    tensors = checkpoints.tensors_of(tiny_folder)
    embedding = tensors["model.embed_tokens.weight"]
    embedding = embedding + factors["model.embed_tokens.lora_a"] @ factors["model.embed_tokens.lora_b"]
    head = tensors["lm_head.weight"] + (factors["lm_head.lora_a"] @ factors["lm_head.lora_b"]).T

    examples = Examples(tmp_path)
    with load(tiny_folder, adapter_path=tmp_path / "adapter", prompt_cache_bytes=0) as llm:
        collect.Collector(llm, examples).run([Task("A few words for the layer to read.")], 2**30, lambda: False)
    subject = Subject(Folder(tiny_folder), Settings(adapter_path=tmp_path / "adapter"))
    teacher = Teacher(*subject.tables(), examples)
    (part,) = parts_of(examples.all)
    piece = teacher.piece(part)
    tokens, _ = examples.read(part.example, slice(None))
    np.testing.assert_allclose(piece.embedded[: len(tokens)], embedding[tokens], atol=1e-5)
    np.testing.assert_allclose(teacher.logits(piece.states), np.array(piece.states) @ head.T, atol=1e-3)
    np.testing.assert_allclose(teacher.head_rows(tokens), head[tokens], atol=1e-5)


def test_a_resumed_run_knows_its_adapter_by_content(tiny_folder, data, tmp_path):
    adapter, moved, output = tmp_path / "adapter", tmp_path / "moved", tmp_path / "out"
    write_adapter(adapter)
    train_until_collected(tiny_folder, data, output, adapter_path=adapter)
    shutil.copytree(adapter, moved)
    write_adapter(adapter, seed=1)
    with pytest.raises(InputError, match="different adapter"):
        train_drafter(tiny_folder, data, 0.01, output, adapter_path=adapter)
    train_until_collected(tiny_folder, data, output, adapter_path=moved)


@pytest.mark.parametrize("streams", [False, True])
def test_only_the_tables_and_the_layer_are_held_after_collecting(streams, tiny_folder, data, tmp_path, monkeypatch):
    write_adapter(tmp_path / "adapter")
    settings = {"adapter_path": tmp_path / "adapter"}
    if streams:
        settings |= {"stream_experts": True, "memory_limit": limit_for(tiny_folder, 6, **settings)}
    monkeypatch.setattr("exaone_mlx.training.run.require_memory", lambda *_: None)
    sizes = {name: entry.nbytes for name, entry in Folder(tiny_folder).entries.items()}
    trunk = sum(size for name, size in sizes.items() if name.startswith("model.layers."))
    tables = sizes["model.embed_tokens.weight"] + sizes["lm_head.weight"]

    gc.collect()
    gc.disable()  # so that a cycle cannot hide
    try:
        before = mx.get_active_memory()
        held = train_until_collected(tiny_folder, data, tmp_path / "out", **settings) - before
    finally:
        gc.enable()
    layer = sum(size for name, size in sizes.items() if name.startswith("mtp."))
    assert tables <= held < tables + layer + trunk / 10


def test_a_layer_of_zeros_is_trained_anew(tiny_folder, tmp_path):
    tensors = checkpoints.tensors_of(tiny_folder)
    tensors |= {name: np.zeros_like(value) for name, value in tensors.items() if name.startswith("mtp.")}
    subject = Subject(Folder(checkpoints.write(tmp_path, tensors=tensors)), Settings())
    assert all(mx.any(array) for array in subject.starting_parameters().values())


def test_training_names_a_setting_that_it_does_not_know(tiny_folder, data, tmp_path):
    with pytest.raises(InputError, match="did you mean adapter_path"):
        train_drafter(tiny_folder, data, output=tmp_path / "out", adapter="mine")
