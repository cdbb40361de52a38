"""What a command does differently when mlx.launch runs it on several Macs."""

import argparse

from ..process import launched_rank
from . import flags


def follow_rank_zero(args: argparse.Namespace) -> None:
    """Only rank 0 returns, and runs the command. Any other loads its share of the model, and exits with rank 0."""
    if launched_rank():
        flags.load_model(args)
