"""Carry Codex and Claude Code through a task: python -m tools.agents [codex] [claude]

Needs npm, to install them. They run in a scratch folder with a scratch home and a dummy key, and talk to a server on
loopback. Their telemetry and updates are off, and their proxy for any other address is a closed port.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from tools.servers import serving

from . import task
from .clients import AGENTS, Agent
from .model import write_model
from .scripted_server import Turn

MESSAGES = ["Translate the greeting into Korean.", "Now read the tables."]
TYPING_SECONDS = 3  # in which the server reads ahead
SILENCE_IN_TIMEOUTS = 2


def isolated_environment(scratch: Path, closed_port: int) -> dict[str, str]:
    """Nothing of the user's is inherited but the PATH: no key, and no configuration."""
    proxy = f"http://127.0.0.1:{closed_port}"
    proxies = {"http_proxy": proxy, "https_proxy": proxy, "all_proxy": proxy, "no_proxy": "127.0.0.1"}
    environment = {"PATH": os.environ["PATH"], "HOME": str(scratch / "home"), "TMPDIR": str(scratch / "tmp")}
    return environment | proxies | {name.upper(): value for name, value in proxies.items()}


def converse(agent: Agent, transcript: Path) -> str:
    """Returns the agent's last answer."""
    runs = []
    for message in MESSAGES:
        if runs:
            time.sleep(TYPING_SECONDS)
        runs.append(agent.say(message, resume=bool(runs)))
    transcript.write_text("\n".join(run.stderr + run.stdout for run in runs))
    return runs[-1].stdout


def try_agent(kind: type[Agent], programs: Path, model: Path, scratch: Path, args: argparse.Namespace) -> bool:
    for name in ("home", "tmp", "project"):
        (scratch / name).mkdir(parents=True)
    task.write_files(scratch / "project")
    script, record = scratch / "script.json", scratch / "record.jsonl"
    record.touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and never listens
        environment = isolated_environment(scratch, closed.getsockname()[1])
        agent = kind(programs, scratch / "home", scratch / "project", environment)
        steps = task.script(agent, silence=args.silence or SILENCE_IN_TIMEOUTS * agent.idle_seconds)
        settings = {"compaction_request": agent.compaction_request, "summary": task.SUMMARY}
        script.write_text(json.dumps(settings | {"keep_alive": args.keep_alive, "steps": list(map(asdict, steps))}))
        files = {"AGENT_SCRIPT": str(script), "AGENT_RECORD": str(record)}
        with serving("--model", model, module=["tools.agents.scripted_server"], **files) as server:
            context = server.call("/v1/models")[1]["data"][0]["context_length"]
            print(f"{agent.package}, with a context of {context} tokens", flush=True)
            agent.configure(server.url, context)
            output = converse(agent, scratch / "agent.log")
            (scratch / "server.log").write_text(server.log.read_text())

    turns = [Turn(**json.loads(line)) for line in record.read_text().split("\n") if line]
    for turn, repeats in groupby(turns):
        tokens = f"{turn.prompt_tokens:6} tokens, {turn.cached_tokens:6} cached"
        print(f"  {turn.step:32}{tokens if turn.prompt else f'{len(list(repeats)):6} refused'}")
    print(f"  The least reuse before the overflow: {min(task.reuse(turns), default=0):.1%}")
    checks = task.checks(agent.folder, steps, turns, output)
    for name, passed in checks.items():
        print(f"  {'ok' if passed else 'FAILED':7}{name}", flush=True)
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.agents", description=__doc__)
    add = parser.add_argument
    add("agents", nargs="*", default=list(AGENTS), help="codex, claude or both (the default)")
    add("--packages", type=Path, help="a folder in which the agents are installed, or will be")
    add("--keep", action="store_true", help="keep the scratch folder, with the logs")
    add("--silence", type=float, metavar="SECONDS", help="(default: twice the idle timeout that the agent is given)")
    add("--no-keep-alive", dest="keep_alive", action="store_false", help="a control: the silence must then be fatal")
    args = parser.parse_args()
    if unknown := set(args.agents) - AGENTS.keys():
        parser.error(f"no such agent: {', '.join(unknown)}")

    with tempfile.TemporaryDirectory(prefix="exaone-agents-") as temporary:
        scratch = Path(tempfile.mkdtemp(prefix="exaone-agents-") if args.keep else temporary).resolve()
        print(f"Working in {scratch}")
        packages = (args.packages or scratch / "packages").resolve()
        programs = packages / "node_modules/.bin"
        kinds = [AGENTS[name] for name in args.agents]
        if missing := [kind.package for kind in kinds if not (programs / kind.program).exists()]:
            subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--prefix", packages, *missing], check=True)
        model = write_model(scratch / "model")
        passed = [try_agent(kind, programs, model, scratch / kind.program, args) for kind in kinds]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
