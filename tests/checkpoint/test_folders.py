"""Folders as users name them and leave them."""

import pytest

from exaone_mlx import ExaoneError, convert, load, upload


def test_a_path_with_a_tilde_and_no_slash_is_only_a_missing_folder():
    path = "~no-such-user/model"
    for attempt in (lambda: load(path), lambda: load(adapter_path=path), lambda: upload(path, "a/b", dry_run=True)):
        with pytest.raises(ExaoneError, match=path):
            attempt()
    assert str(convert(mlx_path=path, dry_run=True).path) == path


def test_a_folder_that_the_finder_has_shown_still_counts_as_empty(tiny_folder, tmp_path):
    (tmp_path / ".DS_Store").touch()
    assert (convert(tiny_folder, tmp_path, quantize=False).path / "config.json").exists()
