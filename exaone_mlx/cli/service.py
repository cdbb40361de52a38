"""exaone-mlx service: the server as a launchd agent, which starts at login with the saved settings."""

import argparse
import os
import plistlib
import shutil
import subprocess
import sys
import time
from pathlib import Path

from ..checkpoint.writer import PRIVATE, write_file
from ..config import Json
from ..errors import ExaoneError, require
from ..server.access import KEY_VARIABLE, Access, parse_origins
from .display import note
from .main import parse_command
from .running import running_servers
from .saved_settings import settings_path
from .serve import listen

LABEL = "local.exaone-mlx.serve"
# launchd gives an agent none of the shell's variables, and these say where the user's files are.
PLACES = ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
STOP_SECONDS = 60  # for the engine's last pass, and for writing cached prompts to the disk
RESTART_SECONDS = 60  # between starts that fail


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "install starts the server now, or again, and at each login; remove stops it for good"
    parser.add_argument("action", choices=["install", "remove"], help=help)


def run(args: argparse.Namespace) -> None:
    require(shutil.which("launchctl"), "a service needs launchd, which only macOS has")
    plist = Path.home() / f"Library/LaunchAgents/{LABEL}.plist"
    if args.action == "install":
        _install(plist, log=Path.home() / "Library/Logs/exaone-mlx.log")
    else:
        was_installed = _stop() | plist.exists()
        plist.unlink(missing_ok=True)
        print("Removed the service. Its log is kept." if was_installed else "The service is not installed.")


def _install(plist: Path, log: Path) -> None:
    serve = _checked_settings()
    for folder in (plist.parent, log.parent):
        folder.mkdir(parents=True, exist_ok=True)
    log.touch(PRIVATE)
    _stop()
    for server in running_servers():
        require(not server.url.endswith(f":{serve.port}"), f"stop your server at {server.url} first (pid {server.pid})")
    listen(serve.host, serve.port).close()  # another program, such as Ollama or Open WebUI, may have the port
    write_file(plist, plistlib.dumps(_property_list(log)), mode=0o644)  # launchd refuses one that others can write
    started = _launchctl("bootstrap", f"gui/{os.getuid()}", str(plist))
    failure = f"the server will start at your next login, but launchd would not start it now: {started.stderr.strip()}"
    require(started.returncode == 0, failure, ExaoneError)
    print(f"The server is starting on port {serve.port}, and will at each login. `exaone-mlx status` shows it.")
    print(f"Its log is {log}. After you change {settings_path()}, run this again.")


def _checked_settings() -> argparse.Namespace:
    """What the agent will run with. A mistake must show now, and not in a log."""
    key_in_shell = os.environ.pop(KEY_VARIABLE, "")
    serve = parse_command("serve")
    unsaved = f"the service cannot see {KEY_VARIABLE}; save the key as api-key under [serve] in {settings_path()}"
    require(serve.api_key or not key_in_shell, unsaved)
    Access(serve.host, serve.api_key, parse_origins(serve.allowed_origins))
    if serve.model is None:
        note("No model is saved, so the service runs the bundled toy. `exaone-mlx setup` gets the real one.")
    return serve


def _property_list(log: Path) -> Json:
    return {
        "Label": LABEL,
        "ProgramArguments": [sys.executable, "-m", "exaone_mlx", "serve"],
        "EnvironmentVariables": {name: os.environ[name] for name in PLACES if name in os.environ},
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},  # starts it again after a crash, but not after a SIGTERM
        "ThrottleInterval": RESTART_SECONDS,
        "ExitTimeOut": STOP_SECONDS,
        "ProcessType": "Interactive",  # or launchd would throttle its CPU and its reading of the disk
        "StandardOutPath": str(log),
        "StandardErrorPath": str(log),
    }


def _stop() -> bool:
    """Returns whether launchd had the agent. `bootout` may return before the server has gone."""
    agent = f"gui/{os.getuid()}/{LABEL}"
    if _launchctl("print", agent).returncode:
        return False
    stopped = _launchctl("bootout", agent)
    deadline = time.monotonic() + 2 * STOP_SECONDS
    while _launchctl("print", agent).returncode == 0:
        require(time.monotonic() < deadline, f"launchd did not stop {agent}. {stopped.stderr.strip()}", ExaoneError)
        time.sleep(0.2)
    return True


def _launchctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["launchctl", *arguments], capture_output=True, text=True)
