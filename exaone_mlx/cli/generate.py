"""exaone-mlx generate"""

import argparse
import io
import os
import select
import sys

from ..config import Json
from ..errors import require
from ..support.textfile import read_text, stdin_is_launchers
from . import chat, flags
from .display import Printer, note, printable_json, show
from .remote import open_model

STDIN_NAMES = ("-", "/dev/stdin")
PIPE_PEEK_BYTES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompt",
        "-p",
        type=flags.unicode_text,
        help="follows any piped text and --prompt-file; with no prompt, a terminal gets a chat",
    )
    add("--prompt-file", metavar="FILE", help="a UTF-8 text file; - is standard input")
    add("--ignore-chat-template", action="store_true", help="continue the prompt as plain text")
    add(
        "--continue-final-message",
        "--prefill-response",
        type=flags.unicode_text,
        metavar="TEXT",
        help="the start of the answer, for the model to carry on from",
    )
    add("--json", action="store_true", help="print the whole result as one JSON object")
    chat.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    flags.follow_rank_zero(args)
    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    interactive = at_terminal and args.prompt is None and not args.prompt_file
    require(
        not (args.ignore_chat_template and (interactive or args.system_prompt)),
        "--ignore-chat-template takes a prompt and no system prompt",
    )
    require(
        args.continue_final_message is None or not (interactive or args.ignore_chat_template),
        "--continue-final-message takes a prompt and the chat template",
    )
    if interactive:
        chat.run(args)
    else:
        require(not args.load, "--load continues a chat, so it takes no prompt")
        require(not args.resume, "--resume continues a chat, so it takes no prompt")
        _answer(args)


def _answer(args: argparse.Namespace) -> None:
    options = flags.sampling_options(args) | flags.request_options(args)
    text = _prompt(args)
    messages: list[Json] = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages.append({"role": "user", "content": text})
    if args.continue_final_message is not None:
        messages.append({"role": "assistant", "content": args.continue_final_message})
        options["continue_final_message"] = True

    with open_model(args, read_ahead=False) as llm:
        if llm.is_demo:
            note(flags.DEMO_NOTICE)
        _refuse_launchers_input()
        stream = llm.stream(text if args.ignore_chat_template else messages, **options)
        result = show(stream, None if args.json else Printer(sys.stdout), args.verbose)
        if args.json:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")  # as JSON is, whatever the locale
            print(printable_json(result.as_dict()))
    _refuse_launchers_input()


def _prompt(args: argparse.Namespace) -> str:
    """Documents first and the question last: standard input, --prompt-file, --prompt."""
    documents = [_read_standard_input(args)]
    if args.prompt_file and args.prompt_file not in STDIN_NAMES:
        saved = read_text(args.prompt_file)
        require(saved, f"{args.prompt_file} is empty")
        documents.append(saved)
    question = "" if args.prompt in (None, "-") else args.prompt
    if args.ignore_chat_template:
        text = "".join([*documents, question])
    else:
        # Blank lines around a document are how the file was saved, not part of the question.
        documents = [document.rstrip().lstrip("\n") for document in documents]
        text = "\n\n".join(filter(None, [*documents, question]))
    require(text, "the prompt is empty; give one with --prompt")
    return text


def _read_standard_input(args: argparse.Namespace) -> str:
    """A pipe is read to its end, however long that takes. A terminal is read only if a flag names it."""
    named = args.prompt == "-" or args.prompt_file in STDIN_NAMES
    only_source = args.prompt is None and not args.prompt_file
    if named or only_source:
        return read_text("-")
    if stdin_is_launchers():
        note("Standard input is not read under mlx.launch, which never ends it.")
        return ""
    return "" if sys.stdin is None or sys.stdin.isatty() else read_text("-")


def _refuse_launchers_input() -> None:
    """Text that is piped into mlx.launch has no end to wait for, so it cannot be part of the prompt."""
    if stdin_is_launchers() and select.select([sys.stdin], [], [], 0)[0]:
        text = os.read(sys.stdin.fileno(), PIPE_PEEK_BYTES)
        require(not text.strip(), "under mlx.launch the prompt cannot be on standard input; use --prompt-file FILE")
