"""train-drafter. Runs end when their data and epochs do, so no test depends on the clock."""

import json
import os
import re
import shutil
import stat
import time

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import exaone_mlx
from exaone_mlx import CapacityError, CheckpointError, InputError
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.runtime.startup import Settings
from exaone_mlx.training import trainer
from exaone_mlx.training.layer import Subject
from exaone_mlx.training.run import train_drafter
from exaone_mlx.training.workspace import folder_for
from tools.models import checkpoints

QUESTION = [{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}]


def changed_demo(folder, change):
    shutil.copytree(DEMO, folder)
    save_file(change(checkpoints.tensors_of(DEMO)), folder / "model.safetensors")
    return folder


def with_noise(tensors):
    fc = tensors["mtp.fc.weight"]
    noise = np.random.default_rng(0).normal(0, 2.5 * fc.std(), fc.shape).astype(fc.dtype)
    return tensors | {"mtp.fc.weight": fc + noise}


def without_layer(tensors):
    return {name: value for name, value in tensors.items() if not name.startswith("mtp.")}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("change", [with_noise, without_layer])
def test_training_gives_more_accepted_drafts_and_the_same_reply(change, data, tmp_path):
    folder = changed_demo(tmp_path / "model", change)
    if change is without_layer:  # as users have it
        folder = exaone_mlx.convert(folder, tmp_path / "quantized", q_bits=8, calibration=False, dtype="bfloat16").path

    def reply():
        with exaone_mlx.load(folder, dtype="float32") as llm:
            return llm.chat(QUESTION, seed=0, num_draft_tokens=1)

    files, before = contents(folder), reply()
    report = train_drafter(folder, data)
    after = reply()
    assert after.tokens == before.tokens
    assert after.stats.accepted > before.stats.accepted + 2
    assert report.after["English"].rates[0] > report.before["English"].rates[0] + 0.2
    assert ("mtp.fc.scales" in mx.load(str(report.path))) == (change is without_layer)
    report.path.unlink()
    assert contents(folder) == files


def test_a_layer_that_is_no_better_is_not_written(data, tmp_path, monkeypatch):
    monkeypatch.setattr("exaone_mlx.training.run.FINE_TUNING", trainer.Hyperparameters(rate_times_width=0, epochs=1))
    folder = changed_demo(tmp_path / "model", dict)
    files = contents(folder)
    assert train_drafter(folder, data).path is None
    assert contents(folder) == files


def test_an_interrupted_run_is_private_and_resumes_to_the_same_layer(data, tmp_path, monkeypatch):
    monkeypatch.setattr("exaone_mlx.training.run.FINE_TUNING", trainer.Hyperparameters(rate_times_width=0.3, epochs=1))
    folder, output = changed_demo(tmp_path / "model", with_noise), tmp_path / "out.safetensors"

    def interrupt(doing, *_):
        if doing == "Training (step 5)":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_drafter(folder, data, 1000, output, interrupt)
    assert stat.S_IMODE(folder_for(output).stat().st_mode) == 0o700
    with pytest.raises(InputError, match="unfinished run with a different data file"):
        train_drafter(folder, None, 1000, output)
    shutil.copytree(folder_for(output), folder_for(tmp_path / "whole.safetensors"))
    for name in ("checkpoint", "best"):
        (folder_for(tmp_path / "whole.safetensors") / name).unlink()
    whole = train_drafter(folder, data, 1000, tmp_path / "whole.safetensors")

    doings = []
    train_drafter(folder, data, 1000, output, lambda doing, *_: doings.append(doing))
    assert "Loading the model" not in doings and "Training (step 1)" not in doings
    assert not folder_for(output).exists()
    np.testing.assert_allclose(load_file(output)["mtp.fc.weight"], load_file(whole.path)["mtp.fc.weight"], atol=1e-4)


@pytest.fixture
def one_epoch(monkeypatch):
    monkeypatch.setattr("exaone_mlx.training.run.FINE_TUNING", trainer.Hyperparameters(rate_times_width=0.3, epochs=1))


def write_adapter(folder, width):
    folder.mkdir()
    factors = {"lora_a": np.full((width, 1), 0.01, np.float32), "lora_b": np.full((1, width), 0.01, np.float32)}
    tensors = {f"model.layers.0.self_attn.o_proj.{name}": factor for name, factor in factors.items()}
    save_file(tensors, folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 1, "scale": 1}}))
    return folder


def test_an_adapters_drafter_is_its_own(data, tmp_path, one_epoch):
    folder = changed_demo(tmp_path / "model", with_noise)
    adapter = write_adapter(tmp_path / "adapter", Folder(folder).config.hidden_size)
    checkpoint = shutil.copy(adapter / "adapters.safetensors", adapter / "0000001_adapters.safetensors")
    subject = Subject(Folder(folder), Settings())
    subject.write(subject.starting_parameters(), folder / "drafter.safetensors")
    files = contents(folder)

    trained = train_drafter(folder, data, adapter_path=adapter).path
    assert trained.parent == adapter and contents(folder) == files

    def drafter_in_use(**settings):
        with exaone_mlx.load(folder, **settings) as llm:
            return np.array(llm.worker.engine.model.mtp.norm.weight).tolist()

    plain, own = (load_file(path)["mtp.norm.weight"].tolist() for path in (folder / "drafter.safetensors", trained))
    assert drafter_in_use(adapter_path=adapter) == own != plain
    assert drafter_in_use() == drafter_in_use(adapter_path=checkpoint) == plain
    assert drafter_in_use(adapter_path=adapter, drafter=folder) == plain


def test_every_file_of_a_run_is_private_from_its_creation(data, tmp_path, one_epoch, monkeypatch):
    folder, output, modes = changed_demo(tmp_path / "model", with_noise), tmp_path / "out.safetensors", {}
    fsync = os.fsync

    def note_modes(descriptor):
        modes.update({path.name: stat.S_IMODE(path.stat().st_mode) for path in folder_for(output).iterdir()})
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note_modes)
    umask = os.umask(0)
    try:
        train_drafter(folder, data, output=output)
    finally:
        os.umask(umask)
    assert {".best.partial", "checkpoint", "progress.json", "00000000.states"} <= modes.keys()
    assert set(modes.values()) == {stat.S_IMODE(output.stat().st_mode)} == {0o600}


def test_a_suspension_in_any_phase_takes_none_of_the_minutes(data, tmp_path, one_epoch, monkeypatch):
    folder = changed_demo(tmp_path / "model", with_noise)
    phases, steps, monotonic = set(), [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 86400 * len(phases))

    def suspend_for_a_day(doing, *_):
        phases.add(doing.partition(" (")[0])
        steps.extend(re.findall(r"step (\d+)", doing))

    assert train_drafter(folder, data, progress=suspend_for_a_day).path
    assert len(phases) == 4 and len(steps) == 9  # one for each prompt that is not held out


def test_a_run_with_no_time_left_to_train_fails_and_keeps_its_replies(data, tmp_path, one_epoch):
    folder = changed_demo(tmp_path / "model", with_noise)

    def interrupt(doing, *_):
        if doing == "Measuring acceptance":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_drafter(folder, data, progress=interrupt)
    with pytest.raises(InputError, match="no time to train") as failure:
        train_drafter(folder, data, minutes=0.01)
    doings, advised = [], int(re.search(r"--minutes (\d+)", str(failure.value))[1])
    assert train_drafter(folder, data, advised, progress=lambda doing, *_: doings.append(doing)).path
    assert "Loading the model" not in doings


def test_a_run_that_collects_too_little_leaves_nothing_in_the_way(tiny_folder, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "a"}\n{"text": "Enough words here to make a short example of."}')
    with pytest.raises(InputError, match="too little text"):
        train_drafter(tiny_folder, tmp_path / "data.jsonl", output=tmp_path / "out")
    assert not folder_for(tmp_path / "out").exists()


def test_what_cannot_work_is_refused_before_anything_is_written(tiny_folder, data, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match="not a drafter file"):
        train_drafter(tiny_folder, data, output=tmp_path / "notes.txt")
    with pytest.raises(InputError, match="part of a checkpoint"):
        train_drafter(tiny_folder, data, output=tiny_folder / "model-2.safetensors")
    with pytest.raises(InputError, match="give --output"):
        train_drafter("owner/name", data)
    with pytest.raises(CapacityError, match="training needs"):
        train_drafter(tiny_folder, data, output=tmp_path / "out", memory_limit="2MB")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.jsonl", "notes.txt"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
