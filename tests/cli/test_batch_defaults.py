"""`batch` checks its flags only against what its lines use."""

import json
import shutil

import pytest

from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.cli.main import main


@pytest.fixture
def demo_copy(tmp_path):
    return shutil.copytree(DEMO, tmp_path / "model")


def answer_batch(folder, line, *arguments):
    (folder / "in.jsonl").write_text(json.dumps(line))
    main(["batch", str(folder / "in.jsonl"), "-o", str(folder / "out.jsonl"), "-m", "2", *map(str, arguments)])
    return json.loads((folder / "out.jsonl").read_text())


def test_a_batch_of_plain_prompts_needs_no_chat_template(demo_copy, tmp_path):
    (demo_copy / "chat_template.jinja").unlink()
    assert answer_batch(tmp_path, {"prompt": "a", "ignore_eos": True}, "--model", demo_copy)["text"]


def test_a_batchs_tool_choice_applies_to_the_tools_of_each_line(tmp_path):
    line = {"messages": [{"role": "user", "content": "go"}], "tools": [{"name": "roll"}], "max_tokens": 60}
    result = answer_batch(tmp_path, line, "--tool-choice", "required", "--no-think", "--temp", 0)
    assert result["tool_calls"][0]["name"] == "roll"
