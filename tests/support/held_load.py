"""The command line, with loads that do not end while the file $HOLD exists."""

import os
import runpy
import time

from exaone_mlx.runtime import startup

load_model = startup._load_model


def load_and_hold(*arguments):
    model = load_model(*arguments)
    while os.path.exists(os.environ["HOLD"]):
        time.sleep(0.02)
    return model


if __name__ == "__main__":
    startup._load_model = load_and_hold
    runpy.run_module("tests.support.hurried", run_name="__main__")
