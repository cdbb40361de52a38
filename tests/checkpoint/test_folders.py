"""Folders as users name them and leave them."""

import pytest

from exaone_mlx import CheckpointError, ExaoneError, convert, load, upload
from tools.models import checkpoints


def test_a_path_with_a_tilde_and_no_slash_is_only_a_missing_folder():
    path = "~no-such-user/model"
    for attempt in (lambda: load(path), lambda: load(adapter_path=path), lambda: upload(path, "a/b", dry_run=True)):
        with pytest.raises(ExaoneError, match=path):
            attempt()
    assert str(convert(mlx_path=path, dry_run=True).path) == path


def test_a_folder_that_the_finder_has_shown_still_counts_as_empty(tiny_folder, tmp_path):
    (tmp_path / ".DS_Store").touch()
    assert (convert(tiny_folder, tmp_path, quantize=False).path / "config.json").exists()


def test_an_index_that_lists_none_of_the_shards_is_another_checkpoints(tiny, tmp_path):
    folder, prompt = checkpoints.write(tmp_path, shards=2), checkpoints.tokens(5)
    (folder / "model-1.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    with pytest.raises(CheckpointError, match="lacks model-1.safetensors, which its index lists"):
        load(folder)
    (folder / "model-2.safetensors").rename(folder / "model-00002-of-00002.safetensors")
    with load(folder) as llm:
        assert llm.logits(prompt).tolist() == tiny.logits(prompt).tolist()
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match="lacks"):
        load(folder)
