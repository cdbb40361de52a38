"""exaone-mlx convert"""

import argparse
import sys
from dataclasses import fields

from ..errors import require
from ..quantize.conversion import convert
from ..quantize.mtp import add_mtp
from ..quantize.options import Options
from ..units import format_bytes
from .display import note, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hf-path", "--model", help="a folder or a Hugging Face id (default: the bundled toy model)")
    add("--mlx-path", help="the folder to write (default: named after the source)")
    add("--dtype", help="float32, bfloat16 or float16, for scales and norms (default: as in the source)")
    add("--dry-run", action="store_true", help="print the plan, reading only the config and headers")
    add("--add-mtp", action="store_true", help="add the MTP layer of --hf-path to the mlx-lm conversion at --mlx-path")
    add = parser.add_argument_group(
        "size", "The default is the size of 5-bit experts with 6 bits for the rest, on every machine."
    ).add_argument
    add("--fit", metavar="SIZE", help="the best model that runs on a Mac with this much memory, as in 128GB")
    add("--macs", type=int, help="plan for this many Macs working as one")
    add("--context", type=int, metavar="TOKENS", help="the context to leave room for (default: 65536)")
    add("--kv-bits", type=int, choices=[4, 8], help="plan for running with this flag, whose cache is smaller")
    add("--bpw", type=float, help="average bits per weight, scales included")
    add("--q-bits", type=int, help="the same bits everywhere")
    add("--q-group-size", type=int, help="the same group size everywhere")
    add("-q", "--quantize", action="store_true", default=True, help="accepted as in mlx-lm; it is the default")
    add("--no-quantize", dest="quantize", action="store_false")
    add = parser.add_argument_group("calibration").add_argument
    add("--calibration-data", metavar="FILE", help='text, or JSON lines with "text" or "messages"')
    add(
        "--no-calibration",
        dest="calibration",
        action="store_false",
        help="faster, with more error and no quality report",
    )


def run(args: argparse.Namespace) -> None:
    if args.add_mtp:
        require(args.mlx_path, "--add-mtp needs --mlx-path: the conversion that lacks the layer")
        size = add_mtp(args.hf_path, args.mlx_path, args.q_bits, args.dry_run)
        print(f"{'Would add' if args.dry_run else 'Added'} the MTP layer ({format_bytes(size)}) to {args.mlx_path}")
        return
    if not args.hf_path:
        note("Converting the bundled demo model, a toy. Give --hf-path for the real K-EXAONE.")
    options = {field.name: getattr(args, field.name) for field in fields(Options)}
    with progress_bar("Converting") as advance:

        def progress(done: int, total: int) -> None:
            advance(done, total)
            if done and not sys.stderr.isatty():
                note(f"{done}/{total} shards")

        result = convert(args.hf_path, args.mlx_path, dry_run=args.dry_run, progress=progress, **options)
    print(*result.summary.lines(), *(result.report.lines() if result.report else []), sep="\n")
    if args.dry_run:
        print(f"{'disk needed':<18}{format_bytes(result.disk_needed)} in {result.path}")
        if args.quantize and args.calibration and not args.q_bits:
            print("Calibration moves bits between layers, within this size.")
    else:
        print(f"Wrote {result.path}. Run it with: exaone-mlx generate --model {result.path}")
