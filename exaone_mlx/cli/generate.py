"""exaone-mlx generate"""

import argparse
import json
import sys

from ..config import Json
from ..engine.ranks import launched_rank
from ..errors import require
from ..textfile import read_text
from . import flags
from .display import note, show
from .terminal_chat import chat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", "-p", help="- reads standard input; with no prompt, a terminal gets a chat")
    source.add_argument("--prompt-file", metavar="FILE", help="a UTF-8 text file")
    add = parser.add_argument
    add("--system-prompt")
    add("--ignore-chat-template", action="store_true", help="continue the prompt as plain text")
    add("--tools", metavar="JSON", help="a list of tool schemas, or a file with one; calls are printed as JSON lines")
    add("--tool-choice", help='"auto", "none", "required", or the name of a tool')
    add("--json-schema", metavar="JSON", help="a schema that the answer must follow, or a file with one")
    add("--stop", action="extend", nargs="+", default=[], help="end the answer before this text")
    add("--seed", type=int)
    add("--json", action="store_true", help="print the whole result as one JSON object")
    flags.add_sampling_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    if launched_rank():
        flags.load_model(args)  # serves rank 0, and exits with it
    interactive = args.prompt is None and not args.prompt_file and sys.stdin.isatty()
    require(
        not (args.ignore_chat_template and (interactive or args.system_prompt)),
        "--ignore-chat-template takes a prompt and no system prompt",
    )
    options = flags.sampling_options(args) | {"stop": args.stop, "seed": args.seed, "tool_choice": args.tool_choice}
    if args.tools:
        tools = flags.json_or_file(args.tools)
        options["tools"] = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if args.json_schema:
        options["json_schema"] = flags.json_or_file(args.json_schema)
    messages: list[Json] = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    text = "" if interactive else _prompt(args)

    with flags.load_model(args, read_ahead=interactive) as llm:
        if llm.is_demo:
            note(flags.DEMO_NOTICE)
        if interactive:
            chat(llm, messages, options)
            return
        prompt = text if args.ignore_chat_template else [*messages, {"role": "user", "content": text}]
        result = show(llm.stream(prompt, **options), quiet=args.json)
        if args.json:
            print(json.dumps(result.as_dict(), ensure_ascii=False))


def _prompt(args: argparse.Namespace) -> str:
    text = args.prompt
    if text in (None, "-"):
        text = read_text(args.prompt_file or "-")
        # Blank lines around a message are how the file was saved, not part of the question.
        text = text if args.ignore_chat_template else text.rstrip().lstrip("\n")
    require(text, "the prompt is empty; give one with --prompt")
    return str(text)
