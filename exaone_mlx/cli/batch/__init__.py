"""exaone-mlx batch: answers a file of requests, and resumes."""

import argparse
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ...chat.options import OPTIONS
from ...chat.prompter import Prompt
from ...checkpoint.adapter import Adapter
from ...checkpoint.hub.download import download
from ...config import Json
from ...errors import require
from ...llm import LLM
from ...support.process import launched_rank
from ...support.textfile import read_text
from .. import flags
from ..display import note, progress_bar
from .output import JobSetup, OutputFile
from .requests import Requests, digest
from .runner import LineOutcome, LineRunner

# The settings and files that change what the model answers. The others may differ when a job is resumed.
ANSWER_SETTINGS = ("system_prompt", "dtype", "kv_bits", "approximate_experts")
ANSWER_FILES = ("chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
PART_DIGITS = 8  # every result repeats the set-up's parts
LOG_SECONDS = 30  # between lines of progress, where no terminal shows a bar


@dataclass
class Tally:
    total: int
    answered: int  # by this run or an earlier one
    failed: int = 0
    first_failure: str = ""
    cut: int = 0
    looped: int = 0
    tokens: int = 0

    def count(self, outcome: LineOutcome) -> None:
        if outcome.error:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {outcome.request.number}: {outcome.error}"
            return
        self.answered += 1
        self.tokens += sum(len(result.tokens) for result in outcome.results)
        self.cut += sum(result.finish_reason == "length" for result in outcome.results)
        self.looped += sum(result.loop_ended for result in outcome.results)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "input",
        metavar="IN.jsonl",
        help='each line has "messages" or a plain "prompt", and any options; or is in the batch format of OpenAI',
    )
    add("--output", "-o", type=Path, required=True, metavar="OUT.jsonl", help="if it exists, the job is resumed")
    add("--system-prompt", type=flags.unicode_text, metavar="TEXT", help='for "messages" that have none')
    flags.add_concurrency_flag(parser)
    flags.add_verbose_flag(parser, hides="progress")
    flags.add_request_flags(parser)
    flags.add_sampling_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    flags.follow_rank_zero(args)
    defaults = flags.sampling_options(args) | flags.request_options(args)
    with (
        closing(Requests(args.input)) as requests,
        closing(OutputFile(args.output, requests, _setup(args, defaults))) as output,
    ):
        tally = Tally(requests.count, answered=output.resume())
        if tally.answered:
            note(f"{args.output} already answers {tally.answered} of {tally.total} lines.")
        other_ranks_wait = launched_rank() is not None
        if tally.answered == tally.total and not other_ranks_wait:
            return
        if requests.has_text_prompts and args.verbose:
            note('A "prompt" is continued as plain text, with no chat template. To ask a question, use "messages".')
        with flags.load_model(args, read_ahead=False) as llm:
            _check_defaults(llm, defaults, requests)
            if llm.is_demo:
                note(flags.DEMO_NOTICE)
            try:
                _answer(llm, args, defaults, requests, output, tally)
            except KeyboardInterrupt:
                note(f"\nStopped at {tally.answered} of {tally.total} lines. The same command resumes.")
                raise
    if tally.cut:
        note(f"{tally.cut} replies were cut short, by max_tokens or by the context.")
    if tally.looped:
        note(f'{tally.looped} replies have "loop_ended": their reasoning only repeated itself, and was closed.')
    failures = f'{tally.failed} of {tally.total} lines failed, and have an "error" in {args.output}'
    require(not tally.failed, f"{failures}. The first was {tally.first_failure}")


def _check_defaults(llm: LLM, defaults: Json, requests: Requests) -> None:
    """Prepares one request, so that a bad flag fails now, and not in every line."""
    options = dict(defaults)
    if "tools" not in options:
        options.pop("tool_choice", None)  # the flag is for the tools that each line brings
    prompt: Prompt = [{"role": "user", "content": "Hello"}] if requests.has_conversations else "Hello"
    llm.prepare(prompt, **options)


def _setup(args: argparse.Namespace, defaults: Json) -> JobSetup:
    """All that decides an answer besides its own line."""
    options = {name: value for name, value in defaults.items() if name != "num_draft_tokens"}
    settings = {name: value for name in ANSWER_SETTINGS if (value := getattr(args, name))}
    folder = download(args.model, args.revision, must_fit=launched_rank() is None)  # as `load` will
    weights = {"model": folder.fingerprint()}
    if args.adapter_path is not None:
        weights["adapter"] = Adapter(args.adapter_path).fingerprint
    files = {name: read_text(folder.path / name) for name in ANSWER_FILES if name in folder.sizes}
    files["eos_token_id in config.json"] = folder.raw_config.get("eos_token_id", "")
    given = {_flag_of(name): value for name, value in (settings | options).items()}
    parts = {name: digest({name: value})[:PART_DIGITS] for name, value in (weights | files | given).items()}
    return JobSetup(digest(weights | settings | options), parts)


def _flag_of(name: str) -> str:
    spellings = OPTIONS[name].flags if name in OPTIONS else None
    return spellings[0] if spellings else f"--{name.replace('_', '-')}"


def _answer(
    llm: LLM, args: argparse.Namespace, defaults: Json, requests: Requests, output: OutputFile, tally: Tally
) -> None:
    started = logged = time.monotonic()

    def progress() -> str:
        speed = tally.tokens / (time.monotonic() - started)
        return f"{tally.answered} of {tally.total} lines answered, {tally.failed} failed | {speed:.1f} tokens/s"

    with progress_bar("Answering", shown=args.verbose) as advance:
        advance(tally.answered, tally.total)
        for outcome in LineRunner(llm, defaults, args.system_prompt).run(requests.unanswered()):
            output.write(outcome.request, outcome.fields)
            tally.count(outcome)
            advance(tally.answered + tally.failed, tally.total)
            if args.verbose and not sys.stderr.isatty() and time.monotonic() - logged > LOG_SECONDS:
                logged = time.monotonic()
                note(progress())
    if args.verbose:
        note(progress())
