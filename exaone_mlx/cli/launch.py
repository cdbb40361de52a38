"""exaone-mlx launch: becomes a coding agent that is told of the server by flags and variables, and by no file."""

import argparse
import json
import os
import shutil
import signal
from typing import NamedTuple

from ..errors import require
from ..server import agents
from ..server.access import KEY_VARIABLE
from ..server.agents import Target
from . import flags
from .display import note
from .running import add_url_flag, named_or_all

PACKAGES = {"codex": "@openai/codex", "claude": "@anthropic-ai/claude-code", "opencode": "opencode-ai"}
# These would take Claude Code to another provider, or have it send that provider's key to the server.
OTHER_PROVIDERS = ("ANTHROPIC_", "CLAUDE_CODE_USE_", "CLAUDE_CODE_OAUTH_")


class Invocation(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url_flag(parser, default="your running server")
    parser.add_argument("client", choices=list(PACKAGES))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the client's own")


def run(args: argparse.Namespace) -> None:
    program = shutil.which(args.client)
    require(program, f"{args.client} is not on the PATH; `npm install -g {PACKAGES[args.client]}` installs it")
    server, *others = named_or_all(args.url)
    urls = " and ".join(each.url for each in (server, *others))
    require(not others, f"you have servers at {urls}; choose one, with `exaone-mlx launch --url URL {args.client}`")
    status = server.status()
    if status["context_length"] is None:
        note(f"Waiting for {status['model']} to load.")
        status = server.call("/load", {})
    if status["is_demo"]:
        note(flags.DEMO_NOTICE)
    target = Target(server.url, status["model"], status["context_length"], status["needs_key"])
    note(f"Running {args.client} with {target.model} at {target.url}, in a context of {target.context} tokens.")

    arguments, environment = _invocation(args.client, target, server.key or "none", args.arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the client's commands would inherit
    os.execve(str(program), [args.client, *arguments], environment)


def _invocation(client: str, target: Target, key: str, own_arguments: list[str]) -> Invocation:
    """The key goes in the environment, since other users can read a process's arguments."""
    if client == "codex":
        settings = [f"--config={line}" for line in agents.codex_settings(target)]
        return Invocation([*settings, *own_arguments], os.environ | {KEY_VARIABLE: key})
    if client == "claude":
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(OTHER_PROVIDERS)}
        return Invocation(own_arguments, inherited | agents.claude_variables(target) | {"ANTHROPIC_AUTH_TOKEN": key})
    content = json.dumps(agents.opencode_settings(target))
    return Invocation(own_arguments, os.environ | {KEY_VARIABLE: key, "OPENCODE_CONFIG_CONTENT": content})
