"""What the converter's tests share."""

from contextlib import contextmanager
from unittest import mock

import pytest

from exaone_mlx import convert
from exaone_mlx.quantize import corpus


def contents(folder, pattern="*"):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob(pattern) if file.is_file()}


def weights(folder):
    return contents(folder, "*.safetensors")


def write_calibration_text(folder):
    path = folder / "text.txt"
    path.write_text("The quick brown fox 잠겼다.\nIt jumps over 3.12 lazy dogs.\n" * 25, encoding="utf-8")
    return path


@contextmanager
def little_bundled_text():
    """Calibrates on the start of the bundled text, which is far quicker."""
    bundled = corpus.bundled

    def start(template, held_out):
        return [document[:100] for document in bundled(template, held_out)[:2]]

    with mock.patch.object(corpus, "bundled", start):
        yield


# For `python -c`: the command, in a process that can be killed.
CONVERT_ON_LITTLE_TEXT = """
import sys
from exaone_mlx.cli.main import main
from tests.conversions import little_bundled_text
with little_bundled_text():
    main(["convert", *sys.argv[1:]])
"""


def interrupt(source, out, after, **options):
    def stop(done, total):
        if done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, progress=stop, **options)
