"""Running the product as users do."""

import json
import os
import pty
import random
import re
import select
import socket
import subprocess
import sys
import termios
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tools.rigs.servers import ROOT, wait_for

PATIENT = ("-m", "tests.support.patient_rank")  # before a rank's own arguments
HURRIED_SERVER = ("tests.support.hurried", "serve")


def run(*arguments, input=b"", **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        input=input,
        capture_output=True,
        cwd=ROOT,
        env=os.environ | environment,
        timeout=600,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


class Terminal:
    """A command on a pseudo-terminal, which keeps its history under `home`."""

    # The chat asks for this mode whenever it waits for a line. A terminal then marks the two ends of a paste.
    BRACKETED_PASTE = "\x1b[?2004h"
    LINE_TAKEN = "\x1b[?2004l"

    def __init__(self, home, *arguments):
        self.ours, self.theirs = pty.openpty()
        termios.tcsetwinsize(self.ours, (24, 200))
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs),
            cwd=ROOT,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "XDG_STATE_HOME": str(home)},
            umask=0o022,
        )
        self._shown = bytearray()
        self._lines_entered = 0

    @property
    def screen(self):
        """All that has been written, with its escape sequences."""
        while select.select([self.ours], [], [], 0)[0]:
            self._shown.extend(os.read(self.ours, 4096))
        return self._shown.decode(errors="replace")

    def _await_prompt(self):
        def prompting():
            assert self.process.poll() is None, self.screen
            return self.screen.count(self.BRACKETED_PASTE) > self._lines_entered

        wait_for(prompting)

    def press(self, keys):
        os.write(self.ours, keys.encode())

    def enter(self, keys):
        """Types at the next prompt. Returns how much was on the screen before."""
        self._await_prompt()
        self._lines_entered += 1
        start = len(self.screen)
        self.press(keys)
        return start

    def say(self, keys):
        """Types a line, and returns the text that is shown in answer."""
        start = self.enter(f"{keys}\r")
        self._await_prompt()
        return re.sub(r"\x1b\[[?\d;]*[A-Za-z]|\r", "", self.screen[start:].partition(self.LINE_TAKEN)[2])

    def leave(self, keys):
        self.enter(keys)
        wait_for(lambda: self.screen and self.process.poll() is not None)
        assert self.process.returncode == 0 and "Traceback" not in self.screen

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)


def free_ports(count):
    """Consecutive, as mlx.launch takes them, and below those that the system hands to other sockets meanwhile."""
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        with ExitStack() as stack, suppress(OSError):
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return range(first, first + count)


def launch(count, *arguments):
    """Runs Python under mlx.launch. Ranks compile nothing, because on one machine they would write the same files."""
    launcher = [Path(sys.executable).with_name("mlx.launch"), "-n", count, "--starting-port", free_ports(count)[0]]
    environment = ["--env", "MLX_DISABLE_COMPILE=1", "--env", f"PYTHONPATH={ROOT}"]
    return run(*launcher, *environment, "--", sys.executable, *arguments)


@contextmanager
def ranks(tmp_path, commands, **environment):
    """Starts the processes as mlx.launch would, but each with its own arguments, and none killed for another."""
    hosts, processes = tmp_path / "hosts.json", []
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(len(commands))]))
    for rank, command in enumerate(commands):
        own = os.environ | environment | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hosts), "MLX_DISABLE_COMPILE": "1"}
        with open(tmp_path / f"{rank}.log", "w") as log:
            processes.append(
                subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log, cwd=ROOT, env=own)
            )
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
