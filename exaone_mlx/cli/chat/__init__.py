"""exaone-mlx chat"""

import argparse
import sys
from pathlib import Path

from ...errors import InputError
from .. import flags
from ..display import note
from ..remote import RemoteModel, measure, open_model
from ..running import add_url_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", type=flags.unicode_text, metavar="TEXT")
    add_url_flag(parser, default="your running server, if it has this model and these settings")
    parser.add_argument(
        "--no-server", dest="server", action="store_false", help="load the model here, whatever is running"
    )
    flags.add_verbose_flag(parser, hides="the reasoning, progress and figures")
    add = parser.add_argument_group("the chat").add_argument
    add("--load", type=Path, metavar="FILE", help="continue a saved chat")
    add("--resume", action="store_true", help="continue your last chat")
    add("--no-history", dest="history", action="store_false", help="keep neither the chat nor what is typed on disk")
    add("--no-markdown", dest="markdown", action="store_false", help="show answers as the model wrote them")
    flags.add_request_flags(parser)
    flags.add_sampling_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    # Imported here, since prompt_toolkit and rich would delay every `generate` that is not a chat.
    from . import saved
    from .kept import KeptChats
    from .keyboard import open_keyboard
    from .session import COMMANDS, Session

    flags.follow_rank_zero(args)
    options = flags.sampling_options(args) | flags.request_options(args)
    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    kept = KeptChats() if args.history and at_terminal else None
    # A chat that cannot be continued fails before the slow load.
    transcript, file = saved.load(args.load) if args.load else (saved.Transcript(), None)
    if args.resume and not args.load:
        if kept is None:
            raise InputError("--resume needs a terminal, and cannot be used with --no-history")
        transcript = kept.resume(1)
    if args.system_prompt is not None:
        transcript.system = args.system_prompt
    if "thinking" in options:
        transcript.thinking = options.pop("thinking")

    with open_model(args) as llm, open_keyboard(list(COMMANDS), args.history) as keyboard:
        measure(llm, [{"role": "user", "content": "Hello"}], options)  # a bad flag fails now, not at every message
        if isinstance(llm, RemoteModel):
            llm.start_loading()  # while the user types
        if llm.is_demo:
            note(flags.DEMO_NOTICE)
        Session(llm, keyboard, options, transcript, file, kept, args.markdown, args.verbose).run()
