"""Times the commands that use a running server: python -m tools.measure.beside_a_server [--model M] [--repeats 7]"""

import argparse
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from tools.measure.command_line import run
from tools.rigs.servers import serving

PROMPT_IS_READY = b"\x1b[?2004h"  # the line editor asks for bracketed paste whenever it waits for a line


def chat_until_ready(flags: list[str]) -> tuple[float, float]:
    """Seconds on the clock and on the processor, until the chat waits for a message."""
    ours, theirs = pty.openpty()
    started, shown = time.perf_counter(), b""
    command = [sys.executable, "-m", "exaone_mlx", "chat", *flags]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as chat:
        os.close(theirs)
        while PROMPT_IS_READY not in shown:
            shown += os.read(ours, 4096)
        cost = time.perf_counter() - started, sum(psutil.Process(chat.pid).cpu_times()[:2])
        chat.kill()
    os.close(ours)
    assert b"on the server" in shown, shown
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    flags = ["--model", args.model] if args.model else []
    commands = {"generate": [*flags, "-p", "Hi", "-m", "1"], "status": [], "launch": ["codex"], "unload": []}
    costs: dict[str, list] = {name: [] for name in ("chat", *commands)}
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or `generate` would read a pipe
    with tempfile.TemporaryDirectory() as home:
        os.environ |= dict.fromkeys(("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"), home) | {"TERM": "xterm"}
        os.symlink("/usr/bin/true", f"{home}/codex")  # so that only `launch` itself is timed
        os.environ["PATH"] = f"{home}{os.pathsep}{os.environ['PATH']}"
        with serving(*flags) as server:
            for _ in range(args.repeats):
                server.call("/load", {})
                costs["chat"].append(chat_until_ready(flags))
                for name, arguments in commands.items():
                    costs[name].append(run(["-m", "exaone_mlx", name, *arguments])[:2])
    for name, samples in costs.items():
        seconds, processor = map(statistics.median, zip(*samples, strict=True))
        print(f"{name}: {seconds:.2f} s, and {processor:.2f} s of the processor")


if __name__ == "__main__":
    main()
