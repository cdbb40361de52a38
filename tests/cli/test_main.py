"""What every command shares: its start, its errors and Ctrl-C."""

import os
import signal
import tomllib

import pytest

from tests.support.processes import run
from tools.rigs.servers import ROOT


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "-p", "a", "--model", "/no/such"], "/no/such"),
        (["generate", "-p", "a", "--top-p", "7"], "top_p"),
        (["generate", "-p", "a", "--tools", "{oops"], "not valid JSON"),
        (["generate"], "prompt is empty"),
        (["generate", "-p", "a", "--prompt-file", os.devnull], f"{os.devnull} is empty"),
        (["convert", "--q-bits", "7"], "--q-bits"),
        (["serve", "--host", "0.0.0.0"], "--api-key"),
        (["serve", "--draft-model", "x"], "--draft-model"),
        (["bench", "--only", "nothing"], "--only"),
    ],
)
def test_errors_are_one_line(arguments, named):
    done = run("-m", "exaone_mlx", *arguments)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("error: ") and named in done.stderr


def test_the_version_needs_no_mlx():
    shown = run("-X", "importtime", "-m", "exaone_mlx", "--version")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert shown.stdout.startswith(f"exaone-mlx {version} (MLX ") and "mlx.core" not in shown.stderr


INTERRUPT_AN_IMPORT = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == "numpy" and os.kill(os.getpid(), signal.SIGINT))
runpy.run_path("generate.py", run_name="__main__")
"""


def test_ctrl_c_during_the_imports_is_quiet():
    done = run("-c", INTERRUPT_AN_IMPORT)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")
