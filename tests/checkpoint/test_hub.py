"""Converting and loading by Hub id, against a mock Hub."""

import shutil
import sys

import mlx.core as mx
import numpy as np
import pytest
from huggingface_hub import close_session
from safetensors.numpy import save_file

from exaone_mlx import CapacityError, CheckpointError, InputError, add_mtp, convert, load
from exaone_mlx.checkpoint.files import DEMO, MTP_FILE, Folder
from exaone_mlx.checkpoint.hub import remote, spool
from exaone_mlx.checkpoint.hub.download import download, open_checkpoint
from exaone_mlx.converter.mtp import mtp_tensors
from exaone_mlx.machine import memory
from tests.support.conversions import contents, kill_while_writing, little_bundled_text, weights
from tests.support.hub_mock import NEXT_REVISION, REPO, REVISION, hub_here
from tools.models import checkpoints
from tools.models.checkpoints import TINY, tensors_of
from tools.rigs.servers import wait_for

SHARDS = 3


@pytest.fixture(scope="module", autouse=True)
def quick_calibration():
    with little_bundled_text():
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = checkpoints.write(tmp_path_factory.mktemp("source"), shards=SHARDS)
    (folder / "LICENSE").write_text("K-EXAONE licence, a stand-in")
    return folder


@pytest.fixture(scope="module")
def calibrated(source, tmp_path_factory):
    return weights(convert(source, tmp_path_factory.mktemp("calibrated")).path)


@pytest.fixture(scope="module")
def plain(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("plain"), calibration=False).path


@pytest.fixture
def hub(source, tmp_path):
    with hub_here(source, tmp_path / "home") as mock:
        yield mock


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_killed_twice_on_a_bad_hub_it_gives_the_bytes_of_a_local_conversion(hub, calibrated, tmp_path):
    hub.latency, hub.bandwidth = 0.002, 20e6
    hub.drop_every, hub.expire_every, hub.limit_every = 7, 11, 13
    out = tmp_path / "out"
    for layer in (1, 3):
        kill_while_writing(layer, "--hf-path", REPO, "--mlx-path", out)
        assert not (out / "config.json").exists()
        hub.history[NEXT_REVISION] = checkpoints.write(tmp_path / f"newer{layer}", seed=1)
    convert(REPO, out)
    assert weights(out) == calibrated
    assert all(hub.counts[fault] for fault in ("dropped", "403", "429"))
    assert not hub.counts["tokens leaked"]
    card = (out / "README.md").read_text()
    assert f"base_model: {REPO}" in card and REVISION in card and (out / "LICENSE").exists()


def test_each_byte_is_fetched_once_in_few_requests(hub, source, calibrated, tmp_path):
    out = convert(REPO, tmp_path / "out").path
    assert weights(out) == calibrated
    assert hub.counts["bytes"] <= size_of(source)
    small_files = len(list(source.iterdir())) - SHARDS
    assert hub.counts["resolved"] <= SHARDS + small_files
    assert hub.counts["reads"] < len(tensors_of(source)) / 3
    assert not (out / ".unfinished").exists() and not (tmp_path / "home").exists()


def test_a_tied_head_is_fetched_once_and_broken_transfers_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "PIECE_BYTES", 100_001)  # pieces end inside tensors
    tensors = checkpoints.random_tensors(TINY, 0)
    del tensors["lm_head.weight"]
    source = checkpoints.write(tmp_path / "tied", TINY | {"tie_word_embeddings": True}, tensors)
    with hub_here(source, tmp_path / "home", drop_every=3) as hub:
        convert(REPO, tmp_path / "out")
    assert hub.counts["dropped"] > 5 and hub.counts["bytes"] <= size_of(source)
    assert weights(tmp_path / "out") == weights(convert(source, tmp_path / "local").path)


def test_downloads_run_ahead_within_their_room_and_outlast_a_stop(hub, source, tmp_path):
    out, entries = tmp_path / "out", Folder(source).entries
    downloads, held = out / ".unfinished/source", []

    def arrived(layer):
        ranges = [path.name.rpartition(".") for path in downloads.glob("model*")]
        ends = {(file, int(span.partition("-")[2])) for file, _, span in ranges}
        wanted = [entry for name, entry in entries.items() if name.startswith(f"model.layers.{layer}.")]
        last_ends = {entry.file: entry.offset + entry.nbytes for entry in sorted(wanted, key=lambda e: e.offset)}
        return ends >= set(last_ends.items())

    def watch(done, total):
        if done == 3:  # layer 1 is written, and nothing has asked for layer 2 yet
            wait_for(lambda: arrived(2))
            held.append(size_of(downloads))
            raise KeyboardInterrupt

    plan = convert(REPO, out, calibration=False, dry_run=True)
    assert hub.counts["bytes"] < size_of(source) / 20
    with pytest.raises(KeyboardInterrupt):
        convert(REPO, out, calibration=False, progress=watch)
    assert held[0] <= plan.disk_needed - plan.summary.size < size_of(source) / 2

    before = hub.counts["bytes"]
    convert(REPO, out, calibration=False)
    later = sum(e.nbytes for name, e in entries.items() if name.startswith(("model.layers.3", "mtp", "lm_head")))
    all_but_tensors = size_of(source) - sum(entry.nbytes for entry in entries.values())
    assert hub.counts["bytes"] - before <= later + all_but_tensors + entries["model.norm.weight"].nbytes


def test_half_an_hour_without_a_network_is_ridden_out_aloud(hub, source, clock, caplog):
    repo = open_checkpoint(REPO)
    hub.down = True
    clock.on_tick = lambda: setattr(hub, "down", clock.now < 1800)
    assert repo.read_bytes("model-1.safetensors") == (source / "model-1.safetensors").read_bytes()
    assert clock.now > 1800 and 2 <= caplog.text.count("Cannot reach Hugging Face") <= 7
    assert "answers again" in caplog.text


def test_a_network_that_stays_away_ends_with_how_to_resume(hub, plain, clock, tmp_path, caplog):
    def unplug(done, total):
        hub.down = True

    with pytest.raises(CheckpointError, match=f"cannot read {REPO}/model-"):
        convert(REPO, tmp_path / "out", calibration=False, progress=unplug)
    assert "run the same command to resume" in caplog.text
    hub.down = False
    assert weights(convert(REPO, tmp_path / "out", calibration=False).path) == weights(plain)


def test_a_rate_limit_is_waited_out_as_told(hub, source, clock, caplog):
    repo = open_checkpoint(REPO)
    hub.limit_every, hub.limit_seconds = 1, 280
    clock.on_tick = lambda: setattr(hub, "limit_every", 0)
    assert repo.raw_config == TINY
    assert clock.now == 280 and hub.counts["429"] == 1 and "rate limit is reached; waiting 5 min" in caplog.text


def test_a_long_read_is_shared_between_connections(hub, source, monkeypatch):
    monkeypatch.setattr(remote, "PART_BYTES", 50_000)
    assert np.array_equal(open_checkpoint(REPO).tensor("lm_head.weight"), tensors_of(source)["lm_head.weight"])
    assert hub.counts["reads"] > 2 * SHARDS + 8


def test_a_revision_can_be_named(hub, source, plain, tmp_path):
    hub.history[NEXT_REVISION] = checkpoints.write(tmp_path / "newer", seed=1)
    assert weights(convert(REPO, tmp_path / "out", revision=REVISION, calibration=False).path) == weights(plain)
    with pytest.raises(CheckpointError, match="at revision v9: .*404"):
        convert(REPO, revision="v9", dry_run=True)
    with pytest.raises(InputError, match="is a folder"):
        convert(source, revision="main", dry_run=True)


def test_a_stale_token_is_named(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_revoked")
    with pytest.raises(CheckpointError, match="refuses your token.*unset HF_TOKEN"):
        load(REPO)
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text("hf_revoked")
    with pytest.raises(CheckpointError, match="refuses your token.*hf auth login"):
        convert(REPO, dry_run=True)


@pytest.mark.parametrize("scheme, cause", [("socks5", "socksio"), ("socks4", "Unknown scheme")])
def test_a_proxy_that_cannot_be_used_is_named_and_a_cached_model_still_runs(hub, monkeypatch, scheme, cause):
    cached = download(REPO).path
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", hub.endpoint.replace("http", scheme))
    close_session()
    with pytest.raises(CheckpointError, match=f"proxy that ALL_PROXY.*{cause}"):
        load("mock/another")
    assert download(REPO).path == cached


@pytest.mark.parametrize("has_token", [True, False])
def test_a_mistyped_folder_is_called_that(hub, monkeypatch, has_token):
    if not has_token:
        monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(CheckpointError, match="models/x: no such folder or public repository"):
        convert("models/x", dry_run=True)
    with pytest.raises(CheckpointError, match="models/x: no such folder or public repository"):
        load("models/x")


def test_a_cached_copy_is_used_after_a_new_commit_and_offline(hub, source, plain, tmp_path, caplog):
    snapshot = download(REPO).path
    hub.history[NEXT_REVISION] = edited = shutil.copytree(source, tmp_path / "edited")
    (edited / "README.md").write_text("A new card")
    hub.files_read.clear()
    assert weights(convert(REPO, tmp_path / "online", calibration=False).path) == weights(plain)
    assert hub.files_read == {"LICENSE"}

    hub.down = True
    assert weights(convert(REPO, tmp_path / "offline", calibration=False).path) == weights(plain)
    assert "has no licence file" in caplog.text
    assert download(REPO).path == snapshot


def test_loading_by_hub_id(tmp_path):
    question = [{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}]
    with hub_here(DEMO, tmp_path), load(REPO) as llm:
        assert llm.chat(question, temperature=0).text == "3.9 is bigger than 3.12."


def test_a_link_to_a_snapshot_is_named_after_the_repository(hub, tmp_path):
    (tmp_path / "link").symlink_to(download(REPO).path)
    with load(tmp_path / "link") as linked, load(REPO) as by_id:
        assert linked.name == by_id.name == REPO
    assert convert(tmp_path / "link", dry_run=True).path.name.startswith("K-EXAONE-tiny-MLX-")


@pytest.mark.parametrize(
    "setting, value, message",
    [
        ("drafter", "mock/mistyped", "mock/mistyped: no such folder"),
        ("drafter", "mistyped.safetensors", "no drafter mistyped"),
        ("drafter", DEMO, "hidden_size"),
        ("adapter_path", "mistyped", "mistyped is not a folder"),
    ],
)
def test_a_wrong_drafter_or_adapter_is_reported_before_the_download(hub, source, setting, value, message):
    with pytest.raises(CheckpointError, match=message):
        load(REPO, **{setting: value})
    assert hub.counts["bytes"] < size_of(source) / 20


def test_an_original_that_cannot_fit_is_refused_from_its_headers(hub, source, plain, monkeypatch):
    monkeypatch.setattr(memory, "physical_memory", lambda: 100_000)
    with pytest.raises(CapacityError, match=f"not quantized.*exaone-mlx convert --hf-path {REPO}"):
        load(REPO)
    assert hub.counts["bytes"] < size_of(source) / 20
    hub.history[NEXT_REVISION] = plain
    assert weights(download(REPO).path) == weights(plain)


@pytest.mark.parametrize("dry_run", [True, False])
def test_add_mtp_leaves_a_model_on_the_hub_alone(hub, source, tmp_path, dry_run):
    with pytest.raises(CheckpointError, match="is not a folder.*--drafter"):
        add_mtp(source, REPO, dry_run=dry_run)
    assert not hub.counts and not (tmp_path / "home").exists()


def test_the_mtp_layer_is_read_without_the_other_shards(hub, plain):
    hub.history[NEXT_REVISION] = plain
    tensors, expected = mtp_tensors(open_checkpoint(REPO), mx.float32), mx.load(str(plain / MTP_FILE))
    assert tensors.keys() == expected.keys() and all(mx.array_equal(tensors[name], expected[name]) for name in tensors)
    assert {file for file in hub.files_read if file.endswith(".safetensors")} == {MTP_FILE}


def test_add_mtp_from_one_of_our_conversions(plain, tmp_path):
    lacking = shutil.copytree(plain, tmp_path / "lacking", ignore=shutil.ignore_patterns(MTP_FILE, "*.index.json"))
    add_mtp(plain, lacking)
    added, expected = (mx.load(str(folder / MTP_FILE)) for folder in (lacking, plain))
    assert added.keys() == expected.keys() and all(mx.array_equal(added[name], expected[name]) for name in added)


def test_a_dspark_drafter_is_not_an_mtp_layer(tmp_path):
    tensors = {name: value for name, value in checkpoints.random_tensors(TINY, 0).items() if "mtp." not in name}
    source = checkpoints.write(tmp_path / "source", tensors=tensors)
    names = ["fc", "norm", "hidden_norm", "markov_head.markov_w1", "confidence_head.proj", "layers.4.mlp.up_proj"]
    save_file({f"mtp.{name}.weight": np.ones(64, np.float32) for name in names}, source / "model-dspark.safetensors")
    with pytest.raises(CheckpointError, match="has no MTP layer"):
        mtp_tensors(Folder(source), mx.float32)
    assert MTP_FILE not in contents(convert(source, tmp_path / "out", calibration=False).path)
