"""exaone-mlx generate"""

import argparse
import io
import json
import os
import select
import stat
import sys

from ..config import Json
from ..errors import require
from ..textfile import read_text
from . import chat, flags
from .display import Printer, note, show
from .launching import follow_rank_zero

STDIN_NAMES = ("-", "/dev/stdin")
# A pipe whose writer is slow looks just like one that was inherited and that nobody will ever write to.
PIPE_WAIT_SECONDS = 5
PIPE_PEEK_BYTES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompt",
        "-p",
        type=flags.unicode_text,
        help="follows any piped text and --prompt-file; with no prompt, a terminal gets a chat",
    )
    add("--prompt-file", metavar="FILE", help="a UTF-8 text file; - waits for standard input, however long it takes")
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
    follow_rank_zero(args)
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
        _answer(args)


def _answer(args: argparse.Namespace) -> None:
    options = flags.sampling_options(args) | flags.request_options(args)
    piped = _read_standard_input(args)
    text = _prompt(args, piped or "")
    messages: list[Json] = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages.append({"role": "user", "content": text})
    if args.continue_final_message is not None:
        messages.append({"role": "assistant", "content": args.continue_final_message})
        options["continue_final_message"] = True

    with flags.load_model(args, read_ahead=False) as llm:
        if llm.is_demo:
            note(flags.DEMO_NOTICE)
        stream = llm.stream(text if args.ignore_chat_template else messages, **options)
        result = show(stream, None if args.json else Printer(sys.stdout), args.verbose)
        if args.json:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")  # as JSON is, whatever the locale
            print(json.dumps(result.as_dict(), ensure_ascii=False))
    if piped is None:
        _require_no_late_input()


def _prompt(args: argparse.Namespace, piped: str) -> str:
    """Documents first and the question last: standard input, --prompt-file, --prompt."""
    documents = [piped]
    if args.prompt_file and args.prompt_file not in STDIN_NAMES:
        saved = read_text(args.prompt_file)
        require(saved, f"{args.prompt_file} is empty")
        documents.append(saved)
    question = "" if args.prompt in (None, "-") else _unescaped(args.prompt)
    if args.ignore_chat_template:
        text = "".join([*documents, question])
    else:
        # Blank lines around a document are how the file was saved, not part of the question.
        documents = [document.rstrip().lstrip("\n") for document in documents]
        text = "\n\n".join(filter(None, [*documents, question]))
    require(text, "the prompt is empty; give one with --prompt")
    return text


def _unescaped(prompt: str) -> str:
    """mlx-lm's rule. It also catches LaTeX and Windows paths, so the user is told."""
    text = prompt.replace("\\n", "\n").replace("\\t", "\t")
    if text != prompt:
        note(r"\n and \t in --prompt are read as a line break and a tab. Piped text and --prompt-file stay as written.")
    return text


def _read_standard_input(args: argparse.Namespace) -> str | None:
    """None if it was left unread, though something may yet arrive on it."""
    named = args.prompt == "-" or args.prompt_file in STDIN_NAMES
    only_source = args.prompt is None and not args.prompt_file
    if named or only_source:
        require(not _is_launchers_pipe(), "mlx.launch never ends standard input; use --prompt or --prompt-file FILE")
        return read_text("-")
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if _is_launchers_pipe():
        return None
    if _is_ready(PIPE_WAIT_SECONDS):
        return read_text("-")
    note(
        f"Nothing came on standard input in {PIPE_WAIT_SECONDS} seconds, so it is left out. "
        "Use --prompt-file - to wait for it, or < /dev/null to skip the wait."
    )
    return None


def _is_launchers_pipe() -> bool:
    """mlx.launch passes its own input on through a pipe that it never closes."""
    return "MLX_RANK" in os.environ and sys.stdin is not None and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)


def _is_ready(wait_seconds: float) -> bool:
    """Whether standard input has data, or has ended."""
    readable, _, _ = select.select([sys.stdin], [], [], wait_seconds)
    return bool(readable)


def _require_no_late_input() -> None:
    """An answer that missed its document must not pass for a success."""
    late = os.read(sys.stdin.fileno(), PIPE_PEEK_BYTES) if _is_ready(0) else b""
    require(not late.strip(), "the text on standard input was not part of the prompt; give it with --prompt-file")
