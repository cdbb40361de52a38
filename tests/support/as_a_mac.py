"""The command line as on a Mac: python -m tests.support.as_a_mac GB COMMAND ... It calibrates on little text."""

import sys

import pytest

from exaone_mlx.cli.main import main
from tests.support.conversions import little_bundled_text
from tests.support.mac import pretend_mac

if __name__ == "__main__":
    installed, *arguments = sys.argv[1:]
    with pytest.MonkeyPatch.context() as patch, little_bundled_text():
        pretend_mac(patch, int(installed))
        main(arguments)
