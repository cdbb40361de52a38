"""Where adapters, drafters, streamed experts and training meet."""

import gc
import io
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import save_file

from exaone_mlx import InputError, load
from exaone_mlx.checkpoint.files import DRAFTER_FILE, Folder
from exaone_mlx.doctor.examine import examine
from exaone_mlx.engine.cache import disk_files
from exaone_mlx.kernels import language
from exaone_mlx.machine import memory
from exaone_mlx.runtime.startup import Settings, must_stream, outline_model
from exaone_mlx.training import collect
from exaone_mlx.training.layer import Subject
from exaone_mlx.training.prompts import Task
from exaone_mlx.training.run import train_drafter
from exaone_mlx.training.trainer import Teacher, parts_of
from exaone_mlx.training.workspace import Examples
from tests.support.pools import limit_for
from tools.models import checkpoints
from tools.models.checkpoints import TINY

RANK = 2
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def uncompiled():
    """Each new graph costs a run of the C++ compiler on a CPU."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def write_adapter(folder, seed=0):
    """On the embedding and the head, in mlx-lm's layout."""
    rng, hidden, vocabulary = np.random.default_rng(seed), TINY["hidden_size"], TINY["vocab_size"]
    shapes = {
        "model.embed_tokens.lora_a": (vocabulary, RANK),
        "model.embed_tokens.lora_b": (RANK, hidden),
        "lm_head.lora_a": (hidden, RANK),
        "lm_head.lora_b": (RANK, vocabulary),
    }
    factors = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": RANK, "scale": 1.0}}))
    return factors


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(json.dumps({"text": f"Passage {i} has a few more words in it."}) for i in range(2)))
    return path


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
        return examine(str(bare), lambda _: None, **settings).system["its context"]

    assert context(drafter=str(drafter)) == f"{memory.MIN_CONTEXT} tokens" != context()


def test_a_stored_prefix_is_read_before_the_device_is_given_it(tiny_folder, tmp_path, monkeypatch):
    """Metal ends GPU work that waits for seconds, as it would for a disk that has gone to sleep."""
    prompt, graphs, checksum = checkpoints.tokens(40), [], disk_files._checksum

    def note_graph(arrays):
        graphs.append(io.StringIO())
        mx.export_to_dot(graphs[-1], *arrays)
        return checksum(arrays)

    monkeypatch.setattr(disk_files, "_checksum", note_graph)
    for _ in range(2):
        with load(tiny_folder, prompt_cache_dir=tmp_path) as llm:
            result = llm.generate(prompt, max_tokens=1)
    assert result.stats.cached_tokens
    assert not any("Load" in graph.getvalue() for graph in graphs)
