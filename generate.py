"""Run `python generate.py --help`. The same as `exaone-mlx generate`."""

import sys

from exaone_mlx.cli.main import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
