"""A whole model's download, through the Hub's own client, when the network or the process fails."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import file_download
from huggingface_hub.utils import _http
from huggingface_hub.utils._xet import abort_xet_session

from exaone_mlx import CheckpointError
from exaone_mlx.checkpoint.hub import snapshot
from exaone_mlx.checkpoint.hub.download import download
from tests.checkpoint.test_full_disk import files_of_at_most
from tests.support.conversions import contents
from tests.support.hub_mock import NEXT_REVISION, REPO, REVISION, hub_here
from tools.models import checkpoints
from tools.rigs.servers import ROOT, wait_for

OUTAGE = 600


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("source"), shards=3)


@pytest.fixture(params=["xet", "http"])
def hub(request, source, tmp_path):
    with hub_here(source, tmp_path / "home", xet=request.param == "xet") as mock:
        yield mock


@pytest.fixture
def clock(clock, monkeypatch):
    """Only our own waits move this clock. The client's retries, in Python and in Xet, are used up at once."""
    for module in (file_download, _http):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda seconds: None}))
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
    abort_xet_session()  # the next one reads those settings
    yield clock
    abort_xet_session()


def size_of(folder):
    return sum(map(len, contents(folder).values()))


def parts(home):
    return list(home.rglob("*.incomplete"))


@pytest.mark.parametrize("share_sent", [0.1, 0.7])
def test_ten_minutes_without_a_network_are_ridden_out(hub, source, clock, share_sent, tmp_path, caplog):
    def tick():
        hub.down = clock.now < OUTAGE
        hub.history[NEXT_REVISION] = newer  # the download stays at the commit that it began with

    newer = checkpoints.write(tmp_path / "newer", seed=1)
    hub.down_after, clock.on_tick = int(share_sent * size_of(source)), tick
    folder = download(REPO).path
    assert contents(folder) == contents(source) and folder.name == REVISION
    assert OUTAGE <= clock.now < OUTAGE + 60 and "Cannot reach Hugging Face" in caplog.text
    assert bool(hub.counts["xorbs"]) == hub.xet and not parts(tmp_path)
    hub.down = True
    assert download(REPO).path == folder


def test_an_outage_before_the_list_of_files_does_not_pass_for_a_whole_download(hub, source, clock, monkeypatch):
    def unplugged(*arguments, **keywords):
        hub.down = not clock.now
        return snapshot_download(*arguments, **keywords)

    snapshot_download = snapshot.snapshot_download
    file_download.hf_hub_download(REPO, "config.json")
    monkeypatch.setattr(snapshot, "snapshot_download", unplugged)
    clock.on_tick = lambda: setattr(hub, "down", False)
    assert contents(download(REPO).path) == contents(source) and clock.now


def test_a_network_that_stays_away_ends_the_download_after_an_hour(hub, source, clock):
    hub.down_after = size_of(source) // 2
    with pytest.raises(CheckpointError, match=f"cannot download {REPO}"):
        download(REPO)
    assert clock.now == pytest.approx(3600, abs=60)


def test_a_full_disk_is_not_waited_out(hub, clock):
    with pytest.raises(CheckpointError, match="File too large"), files_of_at_most(200_000):
        download(REPO)
    assert not clock.now


def test_the_parts_of_a_killed_download_are_removed_and_a_live_ones_are_not(source, tmp_path):
    with hub_here(source, tmp_path, bandwidth=size_of(source) / 30, latency=0.01) as hub:
        program = f"from exaone_mlx.checkpoint.hub.download import download; download('{REPO}')"
        with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as other:
            try:
                wait_for(lambda: hub.counts["xorbs"] == 3)
                snapshot._remove_abandoned_parts(snapshot.HubRepo(REPO))
                assert len(parts(tmp_path)) >= 3
            finally:
                other.kill()
        hub.bandwidth = 0
        assert contents(download(REPO).path) == contents(source) and not parts(tmp_path)
