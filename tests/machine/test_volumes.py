"""Purgeable space, iCloud and Time Machine, with stand-ins for macOS's tools."""

import os
import shutil
import subprocess

import pytest

from exaone_mlx import CapacityError, convert, load
from tests.support.hub_mock import REPO, hub_here
from tools.rigs.servers import ROOT


@pytest.fixture
def install_tool(tmp_path, monkeypatch):
    def install(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return install


def test_purgeable_space_counts_and_the_check_can_be_skipped(tiny_folder, install_tool, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    install_tool("osascript", "echo 1000000000")
    convert(tiny_folder, tmp_path / "a", quantize=False)
    install_tool("osascript", "echo 'execution error' >&2; exit 1")
    with pytest.raises(CapacityError, match="of disk.*set EXAONE_MLX_SKIP_DISK_CHECK=1"):
        convert(tiny_folder, tmp_path / "b", quantize=False)
    monkeypatch.setenv("EXAONE_MLX_SKIP_DISK_CHECK", "1")
    assert (convert(tiny_folder, tmp_path / "b", quantize=False).path / "config.json").exists()


def test_a_model_is_not_synced_and_caches_are_not_backed_up(tiny_folder, install_tool, tmp_path, monkeypatch):
    install_tool("xattr", f'echo "$@" >> "{tmp_path}/marks"')
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    convert(tiny_folder, tmp_path / "out", quantize=False)
    with hub_here(tiny_folder, tmp_path / "hub"):
        for _ in range(2):
            load(REPO).close()
    no_backup = "-w com.apple.metadata:com_apple_backup_excludeItem com.apple.backupd"
    assert (tmp_path / "marks").read_text().splitlines() == [
        f"-w com.apple.fileprovider.ignore#P 1 {tmp_path}/out",
        f"{no_backup} {tmp_path}/hub/models--mock--K-EXAONE-tiny",
        f"{no_backup} {tmp_path}/cache/exaone-mlx",
    ]


@pytest.mark.parametrize("has_old_folder", [False, True])
def test_make_puts_a_new_environment_where_icloud_does_not_hide_it(install_tool, tmp_path, has_old_folder):
    install_tool("uv", '[ "$1" = pip ] || mkdir -p "$4/bin"')
    clone = tmp_path / "my clone"
    clone.mkdir()
    if has_old_folder:
        (clone / ".venv").mkdir()
    for _ in range(2):
        (clone / "pyproject.toml").touch()
        subprocess.run(["make", "--always-make", "-f", ROOT / "Makefile", "install"], cwd=clone, check=True)
        assert (clone / ".venv/bin").resolve() == clone / (".venv" if has_old_folder else "venv.nosync") / "bin"
        assert (clone / ".venv/installed").exists()
