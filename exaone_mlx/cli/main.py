"""Dispatches to a subcommand, and turns errors into one line each."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..engine.ranks import launched_rank
from ..errors import ExaoneError

COMMANDS = {
    "generate": "answer a prompt, or chat in the terminal",
    "score": "measure a text's perplexity",
    "convert": "quantize a Hugging Face checkpoint",
    "serve": "serve the OpenAI and Anthropic APIs",
    "train-drafter": "train the MTP layer on the model's own replies",
    "doctor": "check and time this machine",
    "bench": "measure speed beside mlx-lm",
}


@contextmanager
def plain_errors() -> Iterator[None]:
    logging.basicConfig(format="%(message)s", level=logging.ERROR if launched_rank() else logging.WARNING)
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit flushes into it again
        sys.exit(141)
    except (ExaoneError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="exaone-mlx", description="K-EXAONE on MLX.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in arguments[:1]:  # the others' imports would only delay the start
            command = importlib.import_module(f".{name.replace('-', '_')}", __package__)
            command.add_arguments(subparser)
    args = parser.parse_args(arguments)
    with plain_errors():
        command.run(args)
