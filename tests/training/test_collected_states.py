"""The states that are collected, and the drafts that are computed from them, against numpy and the engine."""

from dataclasses import replace

import numpy as np
import pytest

import exaone_mlx
from exaone_mlx.chat.prompter import Prompter
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.runtime.startup import Settings
from exaone_mlx.training import collect, layer
from exaone_mlx.training.acceptance import Judge
from exaone_mlx.training.layer import Subject
from exaone_mlx.training.prompts import Task
from exaone_mlx.training.trainer import Teacher, parts_of
from exaone_mlx.training.unroll import unroll
from exaone_mlx.training.workspace import Examples
from tests.support.naive import Naive

QUESTION = [{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}]


def collected(folder, directory, tasks, max_bytes=2**30):
    examples = Examples(directory)
    with exaone_mlx.load(folder, prompt_cache_bytes=0) as llm:
        collect.Collector(llm, examples).run(tasks, max_bytes, should_stop=lambda: False)
    return examples


def test_collected_states_are_the_numpy_models(tiny_folder, naive, tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "CONTEXT_ROWS", 10)
    answered = [*QUESTION, {"role": "assistant", "content": "The first."}]
    tasks = [
        Task(QUESTION, thinking=True),
        Task(QUESTION, thinking=False),
        Task("Some plain text. " * 4),
        Task(answered),
    ]
    examples = collected(tiny_folder, tmp_path, tasks)
    assert len(examples.all) == len(tasks)
    prompter = Prompter(Folder(tiny_folder))
    for example in Examples(tmp_path).all:
        task = tasks[example.number]
        tokens, states = examples.read(example, slice(None))
        left_out = collect.make_request(prompter, task, 0).prompt[: example.position]
        assert bool(left_out) == task.wants_reply
        assert example.thinking == bool(task.thinking)
        expected = naive.hidden(left_out + tokens.tolist())[example.position :]
        np.testing.assert_allclose(states, expected, atol=5e-3)


def test_collecting_keeps_within_its_room(tiny_folder, tmp_path):
    collected(tiny_folder, tmp_path, [Task(QUESTION)] * 8, max_bytes=40_000)
    assert 10_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 40_000


@pytest.mark.parametrize("model", ["tiny_folder", "second_folder"])  # the second's MTP layer has a window
def test_the_unrolled_drafts_are_those_of_the_numpy_model(model, request, tmp_path, monkeypatch):
    monkeypatch.setattr("exaone_mlx.training.trainer.PIECE_ROWS", 16)
    folder = request.getfixturevalue(model)
    examples = collected(folder, tmp_path, [Task("Twelve more words, or about that many, for the layer to read. " * 2)])
    subject = Subject(Folder(folder), Settings())
    teacher = Teacher(*subject.tables(), examples)
    part = list(parts_of(examples.all))[1]
    mtp = layer.build(subject.config, subject.starting_parameters())
    outputs = unroll(mtp, [teacher.piece(part)], subject.config.mtp.window)

    naive, tokens = Naive(folder), examples.read(part.example, slice(None))[0].tolist()
    for chain in (0, 7):
        hidden = naive.hidden(tokens[: part.first + chain + 1])
        for output in outputs:
            expected = naive.mtp(tokens[1 : len(hidden) + 1], hidden)
            np.testing.assert_allclose(output[chain], expected[0], atol=5e-3)
            hidden = np.concatenate([hidden, expected])


def test_the_judge_counts_the_drafts_that_the_engine_accepts(tiny, tiny_folder, tmp_path):
    task = Task(QUESTION, thinking=False)
    examples = collected(tiny_folder, tmp_path, [task])
    subject = Subject(Folder(tiny_folder), Settings())
    (part,) = parts_of(examples.all)
    judge = Judge(Teacher(*subject.tables(), examples), [part], subject.sampling, window=None)
    hits = np.cumprod(judge.hits(layer.build(subject.config, subject.starting_parameters()), part), axis=0)

    request = collect.make_request(tiny.prompter, task, seed=0)
    updates = []
    tiny.worker.submit(replace(request, depth=3), updates.append)
    tiny.wait_until_idle()
    generated, compared = 0, []
    for update in updates:
        if update.drafted == 3 and generated + 3 < part.chains:
            compared.append((update.accepted, hits[:, generated - 1].sum()))
        generated += len(update.tokens)
    assert all(engine == judged for engine, judged in compared)
    assert len({engine for engine, _ in compared}) > 1
