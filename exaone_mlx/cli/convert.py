"""exaone-mlx convert"""

import argparse
import shlex
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields

from rich.progress import BarColumn, TimeElapsedColumn

from ..converter.conversion import convert
from ..converter.mtp import add_mtp
from ..converter.options import MLX_LM_KEYWORDS, Options
from ..converter.publish import upload
from ..converter.recipe import sysctl_on_this_mac
from ..errors import require
from ..support.units import format_bytes, format_duration
from .display import note, open_bar

UNTYPICAL_SHARDS = 2  # the embedding and the dense layer, which say little about the layers of experts
SHARDS_REMEMBERED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hf-path", "--model", help="a folder or a Hugging Face id (default: the bundled toy model)")
    add("--revision", help="a branch, tag or commit of that id (default: the latest, as it is at the start)")
    add("--mlx-path", help="the folder to write (default: named after the source)")
    add("--dtype", help="float32, bfloat16 or float16, for scales and norms (default: as in the source)")
    add("--dry-run", action="store_true", help="print the plan, reading only the config and headers")
    add("--add-mtp", action="store_true", help="add the MTP layer of --hf-path to the mlx-lm conversion at --mlx-path")
    add = parser.add_argument_group(
        "size", "The default is the size of 5-bit experts with 6 bits for the rest, on every machine."
    ).add_argument
    add("--fit", metavar="SIZE", help="the best model that runs on a Mac with this much memory, as in 128GB")
    add("--macs", type=int, help="plan for this many Macs working as one")
    add("--context", metavar="TOKENS", help="the context to leave room for, as in 128K (default: 64K)")
    add("--kv-bits", type=int, choices=[4, 8], help="plan for running with this flag, whose cache is smaller")
    add("--bpw", type=float, help="average bits per weight, scales included")
    add("--q-bits", type=int, help="the same bits everywhere")
    add("--q-group-size", type=int, help="the same group size everywhere")
    add("-q", "--quantize", action="store_true", default=True, help="accepted as in mlx-lm; it is the default")
    add("--no-quantize", dest="quantize", action="store_false")
    add = parser.add_argument_group("calibration").add_argument
    add("--calibration-data", metavar="FILE", help="text or JSON to calibrate on, beside the bundled text")
    add("--no-calibration", dest="calibration", action="store_false", help="faster; more error, and no quality report")
    add = parser.add_argument_group("sharing").add_argument
    add("--upload-repo", metavar="ID", help="upload the result there; without --hf-path, the conversion at --mlx-path")
    add("--public", action="store_true", help="make that repository public (default: private)")
    add = parser.add_argument_group("mlx-lm's other flags").add_argument
    add("--q-mode", metavar="MODE", help="only affine, the default")
    add("--quant-predicate", metavar="RECIPE", help="refused: use --bpw or --fit")
    add("-d", "--dequantize", action="store_true", help="refused: convert the original with --no-quantize")
    add("--trust-remote-code", action="store_true", help="has no effect: no code of the source is run")


def run(args: argparse.Namespace) -> None:
    if args.add_mtp:
        _add_mtp(args)
    elif args.upload_repo and not args.hf_path:
        _upload(args)
    else:
        _convert(args)


def _add_mtp(args: argparse.Namespace) -> None:
    require(args.mlx_path, "--add-mtp needs --mlx-path: the conversion that lacks the layer")
    size = add_mtp(args.hf_path, args.mlx_path, args.q_bits, args.dry_run, args.revision)
    print(f"{'Would add' if args.dry_run else 'Added'} the MTP layer ({format_bytes(size)}) to {args.mlx_path}")
    if args.upload_repo:
        _upload(args)


def _upload(args: argparse.Namespace) -> None:
    require(args.mlx_path, "--upload-repo needs --hf-path to convert, or --mlx-path of a finished conversion")
    files = upload(args.mlx_path, args.upload_repo, public=args.public, dry_run=args.dry_run)
    if args.dry_run:
        print(f"Would upload to {args.upload_repo}:", *files, sep="\n")
    else:
        print(f"Uploaded {args.mlx_path} to {args.upload_repo}.")


def _convert(args: argparse.Namespace) -> None:
    if not args.hf_path:
        note("Converting the bundled demo model, a toy. Give --hf-path for the real K-EXAONE.")
    names = [*MLX_LM_KEYWORDS, *(field.name for field in fields(Options))]
    names += ["revision", "upload_repo", "public", "dry_run"]
    keywords = {name: getattr(args, name) for name in names}
    with conversion_progress() as progress:
        result = convert(args.hf_path, args.mlx_path, progress=progress, **keywords)

    if args.dry_run and result.advice:
        print(*result.advice.lines(), "", "The plan for this command:", sep="\n")
    print(*result.summary.lines(), sep="\n")
    if command := sysctl_on_this_mac(result.summary):
        print(f"{'run first':<18}on this Mac, and again after each restart: {command}")
    if result.report:
        print(*result.report.lines(), sep="\n")
    if args.dry_run:
        if result.download:
            print(f"{'download':<18}{format_bytes(result.download)}")
        print(f"{'disk needed':<18}{format_bytes(result.disk_needed)} in {result.path}")
        if args.quantize and args.calibration and not args.q_bits:
            print("Calibration moves bits between layers, within this size.")
        return
    print(f"Wrote {result.path}. Run it with: exaone-mlx generate --model {shlex.quote(str(result.path))}")
    if args.upload_repo:
        print(f"Uploaded it to {args.upload_repo}.")


class TimeLeft:
    """An estimate from the times of the latest shards that this run made. An outage does not move their median."""

    def __init__(self) -> None:
        self._durations: deque[float] = deque(maxlen=SHARDS_REMEMBERED)
        self._done: int | None = None
        self._since = 0.0

    def update(self, done: int, total: int, now: float) -> float | None:
        """In seconds, or None while it is unknown. `done` stands still while a resumed run replays its shards."""
        if self._done == done - 1 and done > UNTYPICAL_SHARDS:
            self._durations.append(now - self._since)
        self._done, self._since = done, now
        return statistics.median(self._durations) * (total - done) if self._durations else None


@contextmanager
def conversion_progress() -> Iterator[Callable[[int, int], None]]:
    time_left = TimeLeft()
    shown = 0

    def progress(done: int, total: int) -> None:
        nonlocal shown
        status = f"{done}/{total} shards"
        if seconds := time_left.update(done, total, time.monotonic()):
            status += f", about {format_duration(seconds)} left"
        bar.update(task, completed=done, total=total, description=status)
        if bar.disable and done != shown:
            note(status)
        shown = done
        if done == total:
            bar.stop()  # an upload shows bars of its own

    with open_bar("Converting", BarColumn(), TimeElapsedColumn(), "{task.description}") as bar:
        task = bar.add_task("", total=None)
        yield progress
