"""exaone-mlx train-drafter"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn

from ..errors import require
from ..support.process import launched_rank
from ..training.run import DEFAULT_MINUTES, Watcher, train_drafter
from . import flags
from .display import note, open_bar

SECONDS_BETWEEN_LINES = 60  # where there is no terminal to draw a bar on


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="FILE", help='JSON lines of "prompt" or "messages", or plain text (default: bundled prompts)')
    add("--minutes", type=float, default=DEFAULT_MINUTES, help="of work, for the whole run (default: %(default)s)")
    add("--output", metavar="FILE", help="(default: in the adapter's folder, or else the model's, where it is used)")
    flags.add_concurrency_flag(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    require(launched_rank() is None, "train-drafter runs on one Mac, without mlx.launch")
    try:
        with _watcher() as watch:
            report = train_drafter(args.model, args.data, args.minutes, args.output, watch, **flags.settings(args))
    except KeyboardInterrupt:
        note("\nStopped. The same command resumes.")
        raise
    print(f"Trained on {report.training_tokens} tokens. Drafts accepted, before -> after:\n")
    print(report.table(), end="\n\n")
    if report.path is None:
        print("The trained layer is not clearly better, so nothing was written.")
    elif args.output:
        print(f"Wrote {report.path}. Use it with --drafter {report.path}")
    else:
        owner = "adapter" if args.adapter_path else "model"
        print(f"Wrote {report.path}, which this {owner} now uses. Deleting it undoes that.")


@contextmanager
def _watcher() -> Iterator[Watcher]:
    next_line, last_phase = 0.0, ""

    def watch(doing: str, seconds: float, limit: float) -> None:
        nonlocal next_line, last_phase
        text = f"{timedelta(seconds=round(seconds))} of {timedelta(seconds=round(limit))}  {doing}"
        phase = doing.partition(" (")[0]  # without its count
        bar.update(task, description=text, completed=seconds, total=limit)
        if bar.disable and (seconds >= next_line or phase != last_phase):
            note(text)
            next_line, last_phase = seconds + SECONDS_BETWEEN_LINES, phase

    with open_bar("{task.description}", BarColumn()) as bar:
        task = bar.add_task("Starting", total=None)
        yield watch
