"""exaone-mlx serve, and the flags that it shares with the mlx-lm adapter."""

import argparse
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from ..config import Json
from ..errors import InputError
from ..llm import LLM
from ..server.access import Access, parse_origins
from ..settings import Settings
from . import flags
from .display import note
from .running import KEY_VARIABLE, Server, recorded, setup_of

IDLE_MINUTES = 60  # outlasts a break, since unloading also drops the prompts that are cached in memory
MAX_IDLE_MINUTES = 10**6


class Serving(NamedTuple):
    llm: LLM
    defaults: Json  # for the options that a request leaves out
    access: Access
    listener: socket.socket


def number_of_minutes(text: str) -> float:
    minutes = float(text)
    if not 0 <= minutes <= MAX_IDLE_MINUTES:
        raise argparse.ArgumentTypeError(f"expected up to {MAX_IDLE_MINUTES} minutes, or 0 for never")
    return minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument(
        "--idle-unload",
        type=number_of_minutes,
        default=IDLE_MINUTES,
        metavar="MINUTES",
        help="give the memory back after this long with no request; 0 never does (default: %(default)s)",
    )


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="anything but loopback needs --api-key (default: %(default)s)")
    add("--port", type=int, default=8080, help="(default: %(default)s)")
    add("--api-key", default=os.environ.get(KEY_VARIABLE), help=f"or set {KEY_VARIABLE}")
    add("--allowed-origins", default="", help="web origins that may call, with commas; * is any text (default: none)")
    add("--log-level", type=str.lower, default="info", choices=["debug", "info", "warning", "error", "critical"])
    add("--served-model-name", metavar="NAME", help="the model's name in responses (default: its folder or id)")
    add("--seed", type=int, help="for requests that give none (default: random)")
    flags.add_concurrency_flag(parser)
    flags.add_verbose_flag(parser, hides="the log of requests")
    flags.add_sampling_flags(parser)
    flags.add_model_flags(parser)


def _stop_once(number: int, frame: FrameType | None) -> None:
    """Later signals are ignored: one that cut the shutdown short would exit with the engine still inside MLX."""
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    sys.exit(0)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=512)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small chunks wait for acknowledgements
    return listener


def _own_url(listener: socket.socket) -> str:
    """Where this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def listening(args: argparse.Namespace) -> Iterator[Serving]:
    """The model is not loaded yet: a bad flag or a port that is taken must not cost the minutes that loading takes."""
    logging.getLogger("exaone_mlx.server").setLevel(args.log_level.upper() if args.verbose else logging.WARNING)
    access = Access(args.host, args.api_key, parse_origins(args.allowed_origins))
    defaults = flags.sampling_options(args)
    if args.seed is not None:
        defaults["seed"] = args.seed
    flags.follow_rank_zero(args)
    with listen(args.host, args.port) as listener:
        signal.signal(signal.SIGTERM, _stop_once)
        with LLM(args.model, Settings.from_keywords(flags.settings(args)), start=False) as llm:
            llm.name = args.served_model_name or llm.name
            yield Serving(llm, defaults, access, listener)


def announce(serving: Serving) -> None:
    """After the first load."""
    llm, defaults, access, listener = serving
    signal.signal(signal.SIGINT, _stop_once)
    llm.prepare([0], **defaults)  # so that a bad default fails now, and not in every request
    if llm.is_demo:
        note(flags.DEMO_NOTICE)
    note(f"The context holds {llm.context_length} tokens on this machine.")
    note(f"Serving {llm.name} on http://{access.host}:{listener.getsockname()[1]}")


def run(args: argparse.Namespace) -> None:
    from ..server.app import answering
    from ..server.service import Service

    with listening(args) as serving:
        llm, defaults, access, listener = serving
        service = Service(llm, defaults, idle_seconds=60 * args.idle_unload or None)
        key = access.run_key if access.api_key else None
        record = Server(_own_url(listener), key, os.getpid(), setup_of(args))
        with answering(service, access, listener, args.log_level), recorded(record):
            note(f"Listening at {record.url}, and loading {llm.name}.")
            service.keeper.load()
            announce(serving)
            service.keeper.run()
