"""What the converter's tests share."""

import signal
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
import pytest

from exaone_mlx import convert, load
from exaone_mlx.converter import corpus
from tests.support.processes import run
from tools.models.checkpoints import tokens

PROMPT = tokens(40)


def both_agree(folder, **options):
    """Whether mlx-lm and we give the same logits."""
    import mlx_lm  # slow to import

    theirs = mlx_lm.load(str(folder), **options)[0](mx.array([PROMPT]))[0]
    with load(folder) as llm:
        return mx.abs(llm.logits(PROMPT) - theirs).max().item() < 2e-3


def contents(folder, pattern="*"):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob(pattern) if file.is_file()}


def weights(folder):
    return contents(folder, "*.safetensors")


def write_calibration_text(folder):
    path = folder / "text.txt"
    path.write_text("The quick brown fox 잠겼다.\nIt jumps over 3.12 lazy dogs.\n" * 6, encoding="utf-8")
    return path


@contextmanager
def little_bundled_text():
    """Calibrates on the start of the bundled text, which is far quicker."""
    bundled = corpus.bundled

    def start(template, held_out):
        return [document[:100] for document in bundled(template, held_out)[:2]]

    with mock.patch.object(corpus, "bundled", start):
        yield


@contextmanager
def a_quarter_of_the_bundled_text():
    """Whole documents, and enough of them to calibrate well. The report still has all its held-out text."""
    bundled = corpus.bundled

    def every_fourth(template, held_out):
        return bundled(template, held_out)[:: 1 if held_out else 4]

    with mock.patch.object(corpus, "bundled", every_fourth):
        yield


CONVERT_UNTIL_KILLED = """
import os, signal, sys
from exaone_mlx.checkpoint.writer import Shard
from exaone_mlx.cli.main import main
from tests.support.conversions import little_bundled_text

fatal, *arguments = sys.argv[1:]
append = Shard.append
def append_and_die(shard, name, *rest):
    append(shard, name, *rest)
    if name.startswith(fatal):
        os.kill(os.getpid(), signal.SIGKILL)
Shard.append = append_and_die
with little_bundled_text():
    main(["convert", *arguments])
"""


def kill_while_writing(layer, *arguments):
    """Runs the command, on little text, until it is in the middle of that layer's shard."""
    assert run("-c", CONVERT_UNTIL_KILLED, f"model.layers.{layer}.mlp", *arguments).returncode == -signal.SIGKILL


def interrupt(source, out, after, **options):
    def stop(done, total):
        if done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, progress=stop, **options)
