"""Which commit of a Hub model runs, once the repository has moved on."""

import json

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from exaone_mlx import CheckpointError, InputError, load
from exaone_mlx.cli.main import main
from tests.support.hub_mock import NEXT_REVISION, REPO, REVISION, hub_here
from tools.models import checkpoints

PROMPT = checkpoints.tokens(8)


def logits(model, **settings):
    with load(model, **settings) as llm:
        return llm.logits(PROMPT)[-1, :4].tolist()


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("newer"), seed=1, shards=3)


@pytest.fixture
def hub(tiny_folder, newer, tmp_path):
    """The first commit is cached, and then a second is made."""
    with hub_here(tiny_folder, tmp_path / "home") as mock:
        logits(REPO)
        mock.history[NEXT_REVISION] = newer
        mock.files_read.clear()
        yield mock


def test_the_cached_commit_runs_until_main_is_asked_for(hub, tiny_folder, newer, caplog):
    old, new = logits(tiny_folder), logits(newer)
    assert logits(REPO) == old != new
    assert not hub.files_read and "--revision main" in caplog.text
    assert [logits(REPO, revision=NEXT_REVISION), logits(REPO)] == [new, old]
    caplog.clear()
    assert [logits(REPO, revision="main"), logits(REPO)] == [new, new] and "--revision" not in caplog.text
    hub.down = True
    assert [logits(REPO, revision=REVISION), logits(REPO)] == [old, new]


@pytest.mark.parametrize("is_offline", [False, True])
@pytest.mark.parametrize("fetched", [["tokenizer.json"], ["config.json"], ["config.json", "model-1.safetensors"]])
def test_part_of_a_newer_commit_in_the_cache_changes_nothing(hub, tiny_folder, fetched, is_offline):
    """As another program leaves it, or an update that was stopped."""
    for file in fetched:
        hf_hub_download(REPO, file)
    hub.files_read.clear()
    hub.down = is_offline
    assert logits(REPO) == logits(tiny_folder) and not hub.files_read


def test_a_cached_commit_that_the_hub_has_dropped_still_runs(hub, tiny_folder):
    del hub.history[REVISION]
    assert logits(REPO) == logits(tiny_folder) and not hub.files_read


def test_another_revision_in_the_cache_is_not_taken_for_main(tiny_folder, newer, tmp_path):
    with hub_here(tiny_folder, tmp_path) as hub:
        hub.history[NEXT_REVISION] = newer
        snapshot_download(REPO, revision=REVISION)
        assert logits(REPO) == logits(newer)


def test_a_drafter_from_the_hub_stays_as_it_was_fetched(tiny_folder, newer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with hub_here(tiny_folder, tmp_path / "home") as hub:
        logits(tiny_folder, drafter=REPO)
        hub.history[NEXT_REVISION] = newer
        hub.counts.clear()
        logits(tiny_folder, drafter=REPO)
        assert not hub.counts


def test_a_revision_that_cannot_apply_is_refused(hub, tiny_folder):
    with pytest.raises(CheckpointError, match="at revision v9"):
        load(REPO, revision="v9")
    with pytest.raises(InputError, match="is a folder"):
        load(tiny_folder, revision="main")
    with pytest.raises(InputError, match="revision must name"):
        load(REPO, revision=3)


@pytest.mark.parametrize(
    "command", ["generate", "chat", "score", "serve", "bench", "train-drafter", "convert", "batch"]
)
def test_every_command_asks_for_the_revision(hub, tmp_path, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", None)
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"prompt": "Hello"}))
    output = ["--output", str(tmp_path / "out")]
    own = {"generate": ["-p", "Hi"], "score": [str(text)], "serve": ["--port", "0"], "train-drafter": output}
    own["batch"] = [str(text), *output]
    with pytest.raises(SystemExit, match="at revision v9"):
        main([command, "--model", REPO, "--revision", "v9", *own.get(command, [])])


def test_the_doctor_asks_for_the_revision(hub, capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "--model", REPO, "--revision", "v9"])
    assert "at revision v9" in capsys.readouterr().out
