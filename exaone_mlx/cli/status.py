"""exaone-mlx status"""

import argparse

from ..config import Json
from ..support.process import printable
from ..support.units import format_bytes, format_duration
from . import running
from .display import printable_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_url_flag(parser, default="this user's running servers")
    parser.add_argument("--json", action="store_true", help="print each server's /status as a line of JSON")


def run(args: argparse.Namespace) -> None:
    for server in running.named_or_all(args.url):
        status = server.status()
        print(printable_json({"url": server.url} | status) if args.json else describe(server, status))


def describe(server: running.Server, status: Json) -> str:
    process = f" (process {server.pid})" if server.pid else ""
    state = status["state"]
    if state == "loading" and status["loading"]["total"]:
        state += f", {format_bytes(status['loading']['processed'])} of {format_bytes(status['loading']['total'])}"
    lines = [f"{status['model']} at {server.url}{process}: {state}"]
    if state == "loaded":
        lines.append(f"Memory: {format_bytes(status['memory_bytes'])}")
        lines.append(f"Context: {status['context_length']} tokens")
        if status["idle_unload_seconds"]:
            lines.append(f"Unloads after {format_duration(status['idle_unload_seconds'])} with no request")
    if state == "unloaded":
        lines.append("Loads again at the next request")
    if status["active_replies"]:
        lines.append(f"Replies running or waiting: {status['active_replies']}")
    if status["problem"]:
        lines.append(f"Problem: {status['problem']}")
    return printable("\n  ".join(lines))
