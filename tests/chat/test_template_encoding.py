"""The encoding of chat_template.jinja."""

import shutil

import pytest

from exaone_mlx import CheckpointError
from exaone_mlx.chat.prompter import Prompter
from exaone_mlx.checkpoint.files import DEMO, Folder


def test_a_chat_template_in_another_encoding_is_refused_by_name(tmp_path):
    demo_copy = shutil.copytree(DEMO, tmp_path / "model")
    (demo_copy / "chat_template.jinja").write_text("안녕하세요", encoding="cp949")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        Prompter(Folder(demo_copy))
