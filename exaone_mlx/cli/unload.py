"""exaone-mlx unload"""

import argparse

from . import running
from .display import note
from .status import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_url_flag(parser, default="this user's running servers")


def run(args: argparse.Namespace) -> None:
    for server in running.named_or_all(args.url):
        if replies := server.status()["active_replies"]:
            note(f"The model will be unloaded once no reply is running. There are {replies} now.")
        print(describe(server, server.call("/unload", {})))
