"""Folders as users name them and leave them."""

import errno
import fcntl
import json
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from exaone_mlx import CheckpointError, ExaoneError, convert, load, upload
from exaone_mlx.support.folders import locked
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


def test_a_conversion_on_a_share_that_locks_only_files_open_for_writing(tiny_folder, tmp_path, monkeypatch):
    def flock_on_a_share(file, operation):
        descriptor = file if isinstance(file, int) else file.fileno()
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EISDIR, "Is a directory")
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        flock(file, operation)

    def meanwhile(done, total):
        if done < total:
            with pytest.raises(ExaoneError, match="another conversion is writing"):
                convert(tiny_folder, tmp_path, quantize=False)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", flock_on_a_share)
    convert(tiny_folder, tmp_path, quantize=False, progress=meanwhile)
    assert (tmp_path / "config.json").exists() and not list(tmp_path.glob(".*"))


def test_a_lock_has_one_holder_though_each_removes_its_file(tmp_path):
    count = 0

    def add_one(_):
        nonlocal count
        with locked(tmp_path):
            before = count
            time.sleep(0.0001)
            count = before + 1

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add_one, range(300)))
    assert count == 300 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_tokenizer_that_mlx_lm_rewrote_is_noticed_until_it_is_replaced(tiny, tmp_path, caplog, tokenizer_class):
    import mlx_lm  # slow to import

    def tokens_and_notice():
        caplog.clear()
        with load(out) as llm:
            return llm.tokenizer.encode(text), "lost K-EXAONE's normalizer" in caplog.text

    source, out, text = checkpoints.write(tmp_path / "source"), tmp_path / "out", "Gro\u0308ßer: 3.9 vs 3.12?"
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    mlx_lm.convert(str(source), str(out), quantize=True, q_group_size=32)
    tokens, is_noticed = tokens_and_notice()
    assert is_noticed == (tokens != tiny.tokenizer.encode(text)) == (tokenizer_class == "GPT2Tokenizer")
    shutil.copy(source / "tokenizer.json", out)
    assert tokens_and_notice() == (tiny.tokenizer.encode(text), False)
