"""Run `python convert.py --help`. The same as `exaone-mlx convert`."""

import sys

from exaone_mlx.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
