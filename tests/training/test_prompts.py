"""The prompts that train-drafter asks: the bundled ones, and a user's."""

import json

from exaone_mlx.training.prompts import bundled_tasks, is_held_out, tasks_from_file
from tests.support.processes import run


def test_the_command_names_a_bad_line(data, tmp_path):
    data.write_text(data.read_text() + '\n{"question": "?"}')
    done = run("-m", "exaone_mlx", "train-drafter", "--data", data, "--output", tmp_path / "out")
    assert done.returncode == 1
    assert "line 11: expected an object" in done.stderr


def test_data_as_people_save_it_gives_the_same_tasks(data, tmp_path):
    lines = data.read_text().split("\n")
    (tmp_path / "saved.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(reversed(lines + lines[:1]))).encode())
    prompts = [[task.prompt for task in tasks_from_file(path)] for path in (data, tmp_path / "saved.jsonl")]
    assert prompts[0] == prompts[1]
    assert len(prompts[0]) == 10


def test_bundled_prompts_cover_every_group_early_and_hold_out_other_subjects():
    tasks = bundled_tasks()
    held_out = [task for index, task in enumerate(tasks) if is_held_out(index)]
    training = {json.dumps(task.prompt) for index, task in enumerate(tasks) if not is_held_out(index)}
    assert not training & {json.dumps(task.prompt) for task in held_out}
    languages = {"English", "Korean", "Spanish", "German", "Japanese", "Vietnamese", "code", "tools"}
    assert {task.language for task in held_out[:11]} == languages
    assert {task.thinking for task in held_out[:2]} == {True, False}
