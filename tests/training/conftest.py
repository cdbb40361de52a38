"""Fixtures of the tests of train-drafter."""

import json

import pytest

from exaone_mlx.training import collect, trainer


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(collect, "REPLY_TOKENS", 48)
    monkeypatch.setattr(collect, "THINKING_TOKENS", 20)
    monkeypatch.setattr(collect, "REPLIES_PER_PROMPT", 1)
    monkeypatch.setattr(trainer, "BATCH_CHAINS", 1)
    monkeypatch.setattr(trainer, "WARMUP_STEPS", 2)


@pytest.fixture
def data(tmp_path):
    lines = [{"prompt": f"Which one is bigger, 2.{i} vs 2.75?", "language": "English"} for i in range(10)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "data.jsonl"
