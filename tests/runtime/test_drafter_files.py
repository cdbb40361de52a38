"""`load(drafter=...)`, and drafter files."""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import exaone_mlx
from exaone_mlx import CheckpointError
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.model.synthetic import raw_config
from exaone_mlx.runtime.drafter import how_to_get_one
from tests.support.hub_mock import REPO, hub_here
from tools.models import checkpoints
from tools.models.checkpoints import TINY

PROMPT = checkpoints.tokens(40)
OPTIONS = {"max_tokens": 24, "seed": 1, "num_draft_tokens": 2, "ignore_eos": True}


@pytest.fixture
def bare(tiny_folder, tmp_path):
    """The tiny model without its MTP layer."""
    tensors = checkpoints.tensors_of(tiny_folder)
    return checkpoints.write(tmp_path / "bare", tensors={k: v for k, v in tensors.items() if not k.startswith("mtp.")})


def drafter_file(source, path, config=TINY, window=None, **metadata):
    """Written here by the format's description, so that files that users have keep opening."""
    tensors = checkpoints.tensors_of(source)
    tensors = {name: value for name, value in tensors.items() if name.startswith(("mtp.", "model.norm."))}
    names = ["num_hidden_layers", "num_experts", "vocab_size", "hidden_size", "intermediate_size", "head_dim"]
    architecture = {name: config[name] for name in [*names, "num_attention_heads", "num_key_value_heads"]}
    record = {"model": "K-tiny", "architecture": architecture, "window": window, "rope": True}
    save_file(tensors, path, {"format": "exaone-mlx-drafter-1", "record": json.dumps(record)} | metadata)
    return path


def reply(model, **settings):
    with exaone_mlx.load(model, **settings) as llm:
        return llm.generate(PROMPT, **OPTIONS)


def test_the_originals_drafter_drafts_for_a_model_with_pruned_experts(tiny_folder, tmp_path):
    config = TINY | {"num_experts": 5}
    tensors = {name: value for name, value in checkpoints.random_tensors(config, 0).items() if "mtp." not in name}
    pruned = checkpoints.write(tmp_path / "pruned", config, tensors)
    plain = reply(pruned)
    for drafter in (tiny_folder, drafter_file(tiny_folder, tmp_path / "d.safetensors")):
        drafted = reply(pruned, drafter=drafter)
        assert drafted.tokens == plain.tokens and drafted.stats.drafted > plain.stats.drafted


def test_a_drafter_file_drafts_as_the_checkpoints_own_layer_does(tiny, tiny_folder, bare, tmp_path):
    own = tiny.generate(PROMPT, **OPTIONS)
    attached = reply(bare, drafter=drafter_file(tiny_folder, tmp_path / "d.safetensors"))
    assert attached.tokens == own.tokens
    assert attached.stats.accepted_by_position == own.stats.accepted_by_position
    assert own.stats.accepted


def test_it_replaces_the_checkpoints_own_layer(tiny, tiny_folder, tmp_path):
    tensors = checkpoints.tensors_of(tiny_folder)
    damaged = checkpoints.write(tmp_path / "damaged", tensors=tensors | {"mtp.fc.weight": -tensors["mtp.fc.weight"]})
    attached = reply(damaged, drafter=drafter_file(tiny_folder, tmp_path / "d.safetensors"))
    assert attached.stats.accepted == tiny.generate(PROMPT, **OPTIONS).stats.accepted > reply(damaged).stats.accepted


def test_one_in_the_models_folder_is_used_until_it_is_deleted(tiny_folder, bare, caplog):
    path = drafter_file(tiny_folder, bare / "drafter.safetensors", window=8)
    with exaone_mlx.load(bare) as llm:
        assert llm.generate(PROMPT, **OPTIONS).stats.accepted
        assert llm.worker.engine.model.config.mtp.window == 8
    assert not caplog.text
    path.unlink()
    assert not reply(bare).stats.drafted
    assert "--drafter" in caplog.text


def test_a_folder_gives_its_layer_and_neither_folder_changes(tiny, tiny_folder, bare):
    before = sorted([*bare.iterdir(), *tiny_folder.iterdir()])
    result = reply(bare, drafter=tiny_folder)
    assert result.tokens == tiny.generate(PROMPT, **OPTIONS).tokens
    assert result.stats.accepted
    assert sorted([*bare.iterdir(), *tiny_folder.iterdir()]) == before


def test_a_hub_id_is_asked_only_for_its_layer_and_only_once(tiny, tiny_folder, bare, tmp_path):
    converted = exaone_mlx.convert(bare, tmp_path / "converted", q_bits=8, calibration=False).path
    with hub_here(tiny_folder, tmp_path / "home") as hub:
        first = reply(converted, drafter=REPO)
        counts = dict(hub.counts)
        second = reply(converted, drafter=REPO)
        assert dict(hub.counts) == counts
    layer_bytes = sum(v.nbytes for k, v in checkpoints.tensors_of(tiny_folder).items() if k.startswith("mtp."))
    assert layer_bytes < counts["bytes"] < 1.2 * layer_bytes
    assert first.tokens == second.tokens == reply(converted).tokens
    assert first.stats.accepted == second.stats.accepted > 0


def test_the_notice_names_lgs_checkpoint_for_its_shape(bare):
    (bare / "config.json").write_text(json.dumps(raw_config({})))
    assert "--drafter LGAI-EXAONE/K-EXAONE-236B-A23B" in how_to_get_one(Folder(bare))


def test_prefix_caches_of_two_drafters_are_kept_apart(tiny_folder, bare, tmp_path):
    first = drafter_file(tiny_folder, tmp_path / "first.safetensors")
    tensors = load_file(first)
    tensors["mtp.fc.weight"][-1, -1] += 1
    with safe_open(first, "numpy") as file:
        save_file(tensors, tmp_path / "second.safetensors", file.metadata())
    shutil.copy(first, tmp_path / "copy.safetensors")

    def cached_tokens(name):
        with exaone_mlx.load(bare, drafter=tmp_path / name, prompt_cache_dir=tmp_path / "cache") as llm:
            return llm.generate(checkpoints.tokens(300), max_tokens=2).stats.cached_tokens

    assert cached_tokens("first.safetensors") == 0
    assert cached_tokens("second.safetensors") == 0
    assert cached_tokens("copy.safetensors") > 0


def test_one_for_other_weights_of_the_same_shape_is_used_with_a_warning(bare, tmp_path, caplog):
    other = checkpoints.write(tmp_path / "other", seed=5)
    assert reply(bare, drafter=drafter_file(other, tmp_path / "d.safetensors")).stats.drafted
    assert "other weights" in caplog.text


def test_what_is_no_drafter_for_this_model_is_refused(tiny_folder, second_folder, bare, tmp_path):
    good = drafter_file(tiny_folder, tmp_path / "good.safetensors")
    (tmp_path / "short.safetensors").write_bytes(good.read_bytes()[:-9])
    save_file({"x": np.zeros(1)}, tmp_path / "foreign.safetensors")
    cases = {
        drafter_file(second_folder, tmp_path / "a.safetensors", checkpoints.SECOND): "num_hidden_layers 5, not 4",
        second_folder: "num_attention_heads 8, not 4",
        drafter_file(tiny_folder, tmp_path / "b.safetensors", format="exaone-mlx-drafter-2"): "a later exaone-mlx",
        drafter_file(tiny_folder, tmp_path / "c.safetensors", record="{}"): "damaged",
        tmp_path / "short.safetensors": "cut short",
        tmp_path / "foreign.safetensors": "not a drafter file",
        "models/missing.safetensors": "there is no drafter",
        bare: "has no MTP layer",
    }
    for source, cause in cases.items():
        with pytest.raises(CheckpointError, match=cause):
            exaone_mlx.load(bare, drafter=source)
