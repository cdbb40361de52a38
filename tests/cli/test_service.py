"""`service`, against a `launchctl` that only keeps notes."""

import os
import plistlib
import socket
import subprocess
from pathlib import Path

import pytest

from exaone_mlx.cli.main import main
from tools.rigs.servers import ROOT, Server

# As macOS's does, it refuses to bootstrap an agent that it has, and still has one for a moment after `bootout`.
LAUNCHCTL = """#!/bin/sh
cd "$HOME"
echo "$@" >> calls
case $1 in
  bootstrap) if [ -e loaded ] || [ -e no-login ]; then echo "Bootstrap failed: 5" >&2; exit 5; fi; touch loaded;;
  bootout) touch leaving;;
  print) [ -e loaded ] || exit 113; if [ -e leaving ]; then rm leaving loaded; fi;;
esac
"""
# The keys of launchd.plist(5) that an agent may use, with their types. Those that it calls obsolete are left out.
DOCUMENTED = {
    **dict.fromkeys(("Label", "Program", "ProcessType", "RootDirectory", "WorkingDirectory"), str),
    **dict.fromkeys(("StandardInPath", "StandardOutPath", "StandardErrorPath"), str),
    **dict.fromkeys(("Disabled", "RunAtLoad", "StartOnMount", "EnableGlobbing", "EnableTransactions", "Debug"), bool),
    **dict.fromkeys(("ExitTimeOut", "ThrottleInterval", "StartInterval", "Nice", "Umask"), int),
    **dict.fromkeys(("ProgramArguments", "WatchPaths", "QueueDirectories"), list),
    **dict.fromkeys(("EnvironmentVariables", "KeepAlive", "SoftResourceLimits", "HardResourceLimits"), dict),
}


@pytest.fixture
def home(tmp_path, monkeypatch, settings_file):
    (tmp_path / "launchctl").write_text(LAUNCHCTL)
    (tmp_path / "launchctl").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings_file.write_text("[serve]\nport = 0")  # 8080 may be taken
    return tmp_path


def agents(home):
    return list(home.glob("Library/LaunchAgents/*"))


def test_the_property_list_has_only_documented_keys(home, settings_file, monkeypatch):
    settings_file.write_text('[serve]\nport = 0\napi-key = "secret"')
    monkeypatch.setenv("HF_TOKEN", "secret")
    main(["service", "install"])
    (path,) = agents(home)
    agent = plistlib.loads(path.read_bytes())
    assert {key: type(value) for key, value in agent.items()}.items() <= DOCUMENTED.items()
    assert agent["KeepAlive"].keys() <= {"SuccessfulExit", "PathState", "OtherJobEnabled", "Crashed"}
    assert agent["ProcessType"] in ("Background", "Standard", "Adaptive", "Interactive")
    assert {type(value) for value in [*agent["ProgramArguments"], *agent["EnvironmentVariables"].values()]} == {str}
    assert path.name == f"{agent['Label']}.plist" and os.path.isabs(agent["ProgramArguments"][0])
    assert not path.stat().st_mode & 0o022 and b"secret" not in path.read_bytes()
    assert f"bootstrap gui/{os.getuid()} {path}\n" in (home / "calls").read_text()


def test_the_agent_serves_with_the_saved_settings_and_nothing_from_the_shell(home, settings_file):
    settings_file.write_text('[serve]\nport = 0\nserved-model-name = "saved"')
    main(["service", "install"])
    agent = plistlib.loads(agents(home)[0].read_bytes())
    log = Path(agent["StandardErrorPath"])
    environment = {"HOME": str(home), "PATH": "/usr/bin:/bin", "PYTHONPATH": str(ROOT), "MLX_DISABLE_COMPILE": "1"}
    with open(log, "a") as file:
        environment |= agent["EnvironmentVariables"]
        process = subprocess.Popen(agent["ProgramArguments"], cwd="/", env=environment, stderr=file)
    try:
        server = Server(process, log)
        assert server.call("/status")[1]["model"] == "saved"
        settings_file.write_text(f"[serve]\nport = {server.port}")  # to `launchctl`, this server is not the agent
        with pytest.raises(SystemExit, match=f"stop your server at {server.url} first"):
            main(["service", "install"])
    finally:
        process.terminate()
        assert process.wait() == 0  # so launchd does not start it again
    assert log.stat().st_mode & 0o777 == 0o600


def test_installing_again_restarts_it_and_removing_keeps_the_log(home, capsys):
    for action in ("install", "install"):
        main(["service", action])
        assert (home / "loaded").exists()
    main(["service", "remove"])
    assert not (home / "loaded").exists() and not agents(home) and (home / "Library/Logs/exaone-mlx.log").exists()
    main(["service", "remove"])
    assert capsys.readouterr().out.endswith("Removed the service. Its log is kept.\nThe service is not installed.\n")


@pytest.mark.parametrize(
    ("saved", "key", "said"),
    [
        ('model = "/gone"', "", "line 1: model"),
        ('[serve]\nhost = "0.0.0.0"', "", "needs --api-key"),
        ("[serve]\nidle-unload = -1", "", "line 2: idle-unload: .* 0 for never"),
        ("", "in the shell", "cannot see EXAONE_MLX_API_KEY"),
    ],
)
def test_a_mistake_is_found_before_anything_is_installed(home, settings_file, monkeypatch, saved, key, said):
    settings_file.write_text(saved)
    monkeypatch.setenv("EXAONE_MLX_API_KEY", key)
    with pytest.raises(SystemExit, match=said):
        main(["service", "install"])
    assert not agents(home) and not (home / "calls").exists()


def test_a_port_that_the_server_could_not_have_is_found_before_anything_is_installed(home, settings_file):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        for port in (other_program.getsockname()[1], 99999):
            settings_file.write_text(f"[serve]\nport = {port}")
            with pytest.raises(SystemExit, match=f"cannot listen on 127.0.0.1:{port}"):
                main(["service", "install"])
    assert not agents(home)


def test_launchds_refusal_is_reported(home):
    (home / "no-login").touch()
    with pytest.raises(SystemExit, match="next login.*Bootstrap failed: 5"):
        main(["service", "install"])
