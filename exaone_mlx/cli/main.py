"""Dispatches to a subcommand, and turns errors into one line each.

Nothing slow is imported at the top: until `main` runs, Ctrl-C would print a traceback.
"""

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from ..support.process import plain_errors

# A command's module has its name, with underscores for hyphens, and defines `add_arguments` and `run`.
COMMANDS = {
    "setup": "choose a model for this Mac, get it, and save it as the default",
    "generate": "answer a prompt",
    "chat": "chat in the terminal",
    "batch": "answer a file of requests, one JSON object a line",
    "score": "measure a text's perplexity",
    "convert": "quantize a Hugging Face checkpoint",
    "serve": "serve the OpenAI, Anthropic and Ollama APIs",
    "service": "run the server at each login, or stop doing so",
    "launch": "run Codex, Claude Code or OpenCode with the server",
    "status": "show what the running server holds",
    "unload": "have the running server give its memory back",
    "train-drafter": "train the MTP layer on the model's own replies",
    "doctor": "check and time this machine",
    "bench": "measure speed beside mlx-lm",
}


class ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"exaone-mlx {version('exaone-mlx')} (MLX {version('mlx')}, mlx-lm {version('mlx-lm')})")
        parser.exit()


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="show the version and exit")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] not in COMMANDS:
        _overview().parse_args(arguments)  # exits, with the help, the version or an error
    command = _import_command(arguments[0])  # the others' imports would only delay the start
    _allow_any_character()
    with plain_errors():
        command.run(parse_command(*arguments))


def parse_command(name: str, *arguments: str) -> argparse.Namespace:
    """The arguments that a command would run with: these flags, over the user's saved settings."""
    from .saved_settings import parse_over_saved

    return parse_over_saved(name, list(arguments), COMMANDS, _parser_of)


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="exaone-mlx", description="K-EXAONE on MLX.")
    add_version_flag(parser)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    return parser


def _parser_of(name: str) -> argparse.ArgumentParser:
    from .saved_settings import add_opposite_switches

    summary = COMMANDS[name]
    parser = argparse.ArgumentParser(prog=f"exaone-mlx {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    add_version_flag(parser)
    _import_command(name).add_arguments(parser)
    add_opposite_switches(parser)
    return parser


def _import_command(name: str) -> ModuleType:
    """Ctrl-C kills the process during the import. A C extension would turn KeyboardInterrupt into an ImportError."""
    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return importlib.import_module(f".{name.replace('-', '_')}", __package__)
    finally:
        signal.signal(signal.SIGINT, previous)


def _allow_any_character() -> None:
    """Printing must not fail in the C locale, which claims ASCII, or in a locale that has no Hangul."""
    for file in (sys.stdout, sys.stderr):
        if isinstance(file, io.TextIOWrapper):
            encoding = "utf-8" if file.encoding == "ascii" else file.encoding
            file.reconfigure(encoding=encoding, errors="backslashreplace")
