"""`exaone-mlx setup`, against a mock Hub that has the toy model under LG's name."""

import io
import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from exaone_mlx import convert
from exaone_mlx.checkpoint.drafter import ORIGINALS
from exaone_mlx.checkpoint.files import DEMO, MTP_FILE, UNFINISHED, Folder
from exaone_mlx.cli.flags import DEMO_NOTICE
from exaone_mlx.cli.main import main
from exaone_mlx.cli.running import Server
from exaone_mlx.converter.sizes import ORIGINAL, READY_MADE
from tests.support.conversions import little_bundled_text
from tests.support.hub_mock import NEXT_REVISION, REVISION, hub_here
from tests.support.mac import pretend_mac
from tests.support.questions import ANSWER, QUESTION
from tools.rigs.servers import ROOT, wait_for

WEIGHT_BYTES = (DEMO / "model.safetensors").stat().st_size


@pytest.fixture(scope="module")
def without_mtp(tmp_path_factory):
    """As mlx-lm leaves a conversion."""
    folder = convert(DEMO, tmp_path_factory.mktemp("six"), q_bits=6, calibration=False).path
    for file in (MTP_FILE, "model.safetensors.index.json"):
        (folder / file).unlink()
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Empty, and not in the checkout."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def hub(home, without_mtp, tmp_path):
    with hub_here(DEMO, tmp_path / "hub", others={ORIGINAL: REVISION, READY_MADE: NEXT_REVISION}) as mock:
        mock.history[NEXT_REVISION] = without_mtp
        yield mock


@pytest.fixture
def setup(hub, monkeypatch, capsys):
    """Runs it here, with these lines typed. Gives what it printed."""

    def run(installed, *flags, typed=""):
        with monkeypatch.context() as patch, little_bundled_text():
            pretend_mac(patch, installed)
            patch.setattr(sys, "stdin", io.StringIO(typed))
            main(["setup", *map(str, flags)])
        return capsys.readouterr().out

    return run


def saved(home):
    return tomllib.loads((home / ".config/exaone-mlx/config.toml").read_text())


@pytest.mark.parametrize("installed, bits, wired_mb", [(64, 4.5, 57344), (128, 4.5, 122880), (256, 5.5, None)])
def test_killed_and_run_again_it_answers_and_then_a_bare_chat_has_the_model(
    hub, home, tmp_path, installed, bits, wired_mb
):
    command = [sys.executable, "-m", "tests.support.as_a_mac", str(installed)]
    (sudo := tmp_path / "sudo").write_text(f"#!/bin/sh\ntouch {home}/sudo-was-run\n")
    sudo.chmod(0o755)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environment["MLX_DISABLE_COMPILE"] = "1"
    model = home / f"Models/K-EXAONE-236B-A23B-MLX-{bits}bit"

    def run(*arguments, typed=""):
        done = subprocess.run([*command, *arguments], input=typed, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done

    hub.bandwidth = WEIGHT_BYTES / 3
    with subprocess.Popen([*command, "setup", "--yes"], env=environment, stdout=subprocess.DEVNULL) as first:
        try:
            [early_shard] = wait_for(lambda: first.poll() is not None or list(model.glob("model-00002-*")))
            hub.down = True
        finally:
            first.kill()
    made = early_shard.stat().st_mtime_ns
    assert not (model / "config.json").exists() and not (home / ".config").exists()

    hub.bandwidth, hub.down = 0, False
    shown = run("setup", "--yes").stdout
    assert f"> {QUESTION}\n{ANSWER}\n" in shown and early_shard.stat().st_mtime_ns == made
    assert saved(home) == {"model": str(model), "prompt-cache-dir": str(home / ".cache/exaone-mlx/prompts")}
    assert (f"sudo sysctl iogpu.wired_limit_mb={wired_mb} " in shown) == ("/etc/sysctl.conf" in shown) == bool(wired_mb)
    assert ("Reasoning should still end" in (model / "README.md").read_text()) == (bits == 4.5)
    assert not (home / "sudo-was-run").exists()

    hub.down = True
    chat = run("chat", typed=f"{QUESTION}\n")
    assert ANSWER in chat.stdout and DEMO_NOTICE not in chat.stderr and "drafts accepted" in chat.stderr


def test_it_says_what_it_will_do_before_it_asks_and_no_changes_nothing(setup, hub, home):
    shown = setup(128, typed="4\n2\n\nno\n")
    plan, _, after = shown.partition("Go on?")
    assert shown.startswith("For this 128 GB Mac we recommend") and "Answer 1, 2 or 3." in shown
    assert f"{ORIGINAL} with its drafter into {home}/Models/K-EXAONE-236B-A23B-MLX-5.5bit" in plan
    assert f"{WEIGHT_BYTES / 2**20:.1f} MiB, or 0 s at 250 Mbit/s" in plan and "licence" in plan
    assert "Nothing was changed" in after and hub.counts["bytes"] < WEIGHT_BYTES / 20
    assert [path.name for path in home.iterdir()] == [".cache"]


def test_a_ready_made_model_gets_the_originals_drafter_and_is_found_again(setup, hub, home):
    assert ANSWER in setup(256, typed="3\nn\ny\n")
    assert saved(home) == {"model": READY_MADE, "drafter": ORIGINAL}
    hub.down = True
    assert "Size 3 is on this Mac already" in setup(256, "--yes") and not (home / "Models").exists()
    hub.down = False
    elsewhere = setup(256, "--folder", "disk", typed="\nn\n")
    assert "ready-made" not in elsewhere and f"into {home}/disk/K-EXAONE" in elsewhere


def test_a_later_run_keeps_the_folder_and_the_size_unless_another_was_stopped(setup, home, monkeypatch, capsys):
    smaller, chosen = (home / f"disk/K-EXAONE-236B-A23B-MLX-{bits}bit" for bits in (4.5, 5.5))
    for folder in (smaller, chosen):
        shutil.copytree(DEMO, folder)
    setup(128, "--folder", "disk", typed="2\nn\ny\n")
    servers = [
        Server(f"http://127.0.0.1:{port}", setup={"model": str(model)}) for port, model in [(1, smaller), (2, chosen)]
    ]
    monkeypatch.setattr("exaone_mlx.cli.setup.running_servers", lambda: servers)
    shown = setup(128, "--yes")
    assert "downloads nothing" in shown and saved(home)["model"] == str(chosen) and not (home / "Models").exists()
    assert [f"{server.url} keeps its own model" in shown for server in servers] == [True, False]

    setup(128, "--folder", smaller, "--yes")
    (chosen / UNFINISHED).touch()
    with pytest.raises(SystemExit, match="give --yes"):
        setup(128)
    assert "Which size? [2]" in capsys.readouterr().out


def test_a_model_that_the_user_has_replaces_the_saved_one_and_other_settings_stay(
    setup, without_mtp, home, monkeypatch
):
    config = Folder(DEMO).config
    monkeypatch.setitem(ORIGINALS, (len(config.layers), config.experts), ORIGINAL)
    (file := home / ".config/exaone-mlx/config.toml").parent.mkdir(parents=True)
    file.write_text('model = "/gone"\nadapter-path = "/gone/lora"\ntemp = 0.5\nprompt_cache_dir = "~/prompts"\n')
    shutil.copytree(without_mtp, home / "my model")
    shown = setup(128, "--folder", "my model", typed="\n")
    assert "only its drafter" in shown and ANSWER in shown
    expected = {"model": str(home / "my model"), "drafter": ORIGINAL, "temp": 0.5, "prompt_cache_dir": "~/prompts"}
    assert saved(home) == expected

    file.write_text(file.read_text() + 'served-model-name = "mine"\n')
    setup(128, "--folder", "my model", "--yes")
    assert saved(home) == expected | {"served-model-name": "mine"}

    (home / "link").symlink_to("my model")
    file.write_text('model = "~/link/"\nserved-model-name = "mine"\n')  # the same model, with no drafter
    setup(128, "--folder", "my model", typed="n\n\n")
    assert saved(home) == {"model": str(home / "my model"), "drafter": ORIGINAL, "served-model-name": "mine"}


def test_refusals_name_their_cause_and_save_nothing(setup, hub, home, monkeypatch):
    (home / "file").touch()
    broken = shutil.copytree(DEMO, home / "broken")
    (broken / "config.json").write_text(json.dumps(json.loads((DEMO / "config.json").read_text()) | {"head_dim": 8}))
    for installed, flags, message in [
        (16, ["--yes"], "No size of this model runs on this 16 GB Mac"),
        (128, [], "give --yes"),
        (128, ["--folder", "file"], "is a file"),
        (128, ["--folder", "broken", "--yes"], "config.json implies"),
    ]:
        with pytest.raises(SystemExit, match=message):
            setup(installed, *flags)
    monkeypatch.setattr("exaone_mlx.checkpoint.writer.available_bytes", lambda _: 1000)
    with pytest.raises(SystemExit, match="of disk.*--folder"):
        setup(128, "--yes")
    hub.down = True
    with pytest.raises(SystemExit, match=f"cannot read {ORIGINAL}"):
        setup(128, "--yes")
    assert not (home / ".config").exists() and not (home / "Models").exists()
