"""Run real clients against the server: python -m tools.agents [codex] [claude] [opencode] [vercel]

The agents are started by `exaone-mlx launch` and carried through a task, and the Vercel AI SDK through a conversation.
Needs npm, to install them. They run in a scratch folder with a scratch home and a dummy key, and talk to a server on
loopback. Their telemetry and updates are off, and their proxy for any other address is a closed port.
"""

import argparse
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from tools.rigs.servers import ROOT, Server, serving

from . import task, vercel
from .clients import AGENTS, MODEL_NAME, Agent
from .model import write_model
from .scripted_server import Step, Turn

MESSAGES = ["Translate the greeting into Korean.", "Now read the tables."]
TYPING_SECONDS = 3  # in which the server reads ahead
SILENCE_IN_TIMEOUTS = 2
PACKAGES = {name: [kind.package] for name, kind in AGENTS.items()} | {"vercel": vercel.PACKAGES}


@contextmanager
def isolated_environment(scratch: Path) -> Iterator[dict[str, str]]:
    """Nothing of the user's is inherited but the PATH: no key, and no configuration."""
    for name in ("home", "tmp"):
        (scratch / name).mkdir(parents=True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and never listens
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "all_proxy": proxy, "no_proxy": "127.0.0.1"}
        environment = {"PATH": os.environ["PATH"], "HOME": str(scratch / "home"), "TMPDIR": str(scratch / "tmp")}
        environment |= {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(scratch / "cache")}  # for `launch`
        yield environment | proxies | {name.upper(): value for name, value in proxies.items()}


@contextmanager
def scripted_server(model: Path, scratch: Path, steps: list[Step], *flags: str, **settings: object) -> Iterator[Server]:
    script, record = scratch / "script.json", scratch / "record.jsonl"
    script.write_text(json.dumps(settings | {"steps": list(map(asdict, steps))}))
    record.touch()
    files = {"AGENT_SCRIPT": str(script), "AGENT_RECORD": str(record), "XDG_CACHE_HOME": str(scratch / "cache")}
    with serving("--model", model, *flags, module=["tools.agents.scripted_server"], **files) as server:
        yield server
        (scratch / "server.log").write_text(server.log.read_text())


def show_turns(scratch: Path) -> list[Turn]:
    """Prints and returns what the scripted server was asked."""
    turns = [Turn(**json.loads(line)) for line in (scratch / "record.jsonl").read_text().split("\n") if line]
    for turn, repeats in groupby(turns):
        tokens = f"{turn.prompt_tokens:6} tokens, {turn.cached_tokens:6} cached"
        print(f"  {turn.step:32}{tokens if turn.prompt else f'{len(list(repeats)):6} refused'}")
    return turns


def show_checks(checks: dict[str, bool]) -> bool:
    for name, passed in checks.items():
        print(f"  {'ok' if passed else 'FAILED':7}{name}", flush=True)
    return all(checks.values())


def converse(agent: Agent, transcript: Path) -> str:
    """Returns the agent's last answer."""
    runs = []
    for message in MESSAGES:
        if runs:
            time.sleep(TYPING_SECONDS)
        runs.append(agent.say(message, resume=bool(runs)))
    transcript.write_text("\n".join(run.stderr + run.stdout for run in runs))
    return runs[-1].stdout


def try_agent(kind: type[Agent], packages: Path, model: Path, scratch: Path, args: argparse.Namespace) -> bool:
    (scratch / "project").mkdir(parents=True)
    task.write_files(scratch / "project")
    with isolated_environment(scratch) as environment:
        agent = kind(packages / "node_modules/.bin", scratch / "home", scratch / "project", environment)
        steps = task.script(agent, silence=args.silence or SILENCE_IN_TIMEOUTS * agent.idle_seconds)
        asides = {"compaction_request": agent.compaction_request, "summary": task.SUMMARY}
        asides["title_request"] = agent.title_request
        flags = ["--served-model-name", MODEL_NAME, "--api-key", secrets.token_hex()]  # only `launch` can give a key
        with scripted_server(model, scratch, steps, *flags, keep_alive=args.keep_alive, **asides):
            print(agent.package, flush=True)
            output = converse(agent, scratch / "agent.log")
    turns = show_turns(scratch)
    print(f"  The least reuse before the overflow: {min(task.reuse(turns), default=0):.1%}")
    return show_checks(task.checks(agent, steps, turns, output))


def try_vercel(packages: Path, model: Path, scratch: Path) -> bool:
    print(" and ".join(vercel.PACKAGES), flush=True)
    with isolated_environment(scratch) as environment, scripted_server(model, scratch, vercel.STEPS) as server:
        run = vercel.converse(packages, server.url, environment)
    (scratch / "agent.log").write_text(run.stderr + run.stdout)
    return show_checks(vercel.checks(show_turns(scratch), run.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.agents", description=__doc__)
    add = parser.add_argument
    add("agents", nargs="*", default=list(PACKAGES), help=f"{', '.join(PACKAGES)}, or all (the default)")
    add("--packages", type=Path, help="a folder in which the agents are installed, or will be")
    add("--keep", action="store_true", help="keep the scratch folder, with the logs")
    add("--silence", type=float, metavar="SECONDS", help="(default: twice the idle timeout that the agent is given)")
    add("--no-keep-alive", dest="keep_alive", action="store_false", help="a control: the silence must then be fatal")
    args = parser.parse_args()
    if unknown := set(args.agents) - PACKAGES.keys():
        parser.error(f"no such agent: {', '.join(unknown)}")

    with tempfile.TemporaryDirectory(prefix="exaone-agents-") as temporary:
        scratch = Path(tempfile.mkdtemp(prefix="exaone-agents-") if args.keep else temporary).resolve()
        print(f"Working in {scratch}")
        packages = (args.packages or scratch / "packages").resolve()
        needed = [package for name in args.agents for package in PACKAGES[name]]
        if missing := [name for name in needed if not (packages / "node_modules" / name.rpartition("@")[0]).exists()]:
            subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--prefix", packages, *missing], check=True)
        model = write_model(scratch / "model")
        agents = [name for name in args.agents if name in AGENTS]
        passed = [try_agent(AGENTS[name], packages, model, scratch / name, args) for name in agents]
        if "vercel" in args.agents:
            passed.append(try_vercel(packages, model, scratch / "vercel"))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
