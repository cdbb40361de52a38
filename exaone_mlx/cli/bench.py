"""exaone-mlx bench"""

import argparse
import json
import tempfile
from pathlib import Path

from ..bench import counts, scale, suite, workloads
from ..checkpoint.hub import download
from ..engine.request import check_number
from ..errors import require
from .display import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a folder or a Hugging Face id (default: a random scale model of 3.6 GB, built on the spot)")
    add("--repeats", type=int, default=3)
    add("--max-tokens", type=int, default=192)
    add(
        "--only",
        nargs="+",
        metavar="WORD",
        help='the workloads whose names contain one of these; "counts" is the counted table',
    )
    add(
        "--mtp-variants",
        action="store_true",
        help="with --model, compare the MTP layer's attention variants by acceptance",
    )
    add("--layers", type=int, default=48, help="of the scale model")
    add("--seed", type=int, default=0, help="of the scale model's prompts")
    add("--scale-dir", type=Path, help="keep the scale model here, for the next run")
    add("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    for name, low in (("repeats", 1), ("max_tokens", 6), ("layers", 2)):
        check_number(f"--{name.replace('_', '-')}", getattr(args, name), low, whole=True)
    require(args.model or not args.mtp_variants, "--mtp-variants needs --model")

    def wanted(name: str) -> bool:
        return not args.only or any(word in name for word in args.only)

    every = (
        workloads.real(args.model, args.max_tokens, args.mtp_variants)
        if args.model
        else workloads.synthetic(args.max_tokens, args.seed)
    )
    chosen = [workload for workload in every if wanted(workload.name)]
    require(chosen or wanted("counts"), f"--only matches none of: {'; '.join(w.name for w in every)}; counts")
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.scale_dir or Path(scratch)) / f"scale-{args.layers}"
        folder = download(args.model).path if args.model else None
        if chosen and not folder:
            note("Building the scale model")
            scale.build(root, args.layers, {run.model for w in chosen for run in (w.run, w.baseline) if run})
        measured = suite.measure(chosen, lambda variant: str(folder or root / variant), args.repeats, note)
    report = {
        "model": Path(args.model).name if args.model else f"the float32 scale model with {args.layers} layers",
        "repeats": args.repeats,
        "hardware": suite.hardware(),
        "measured": measured,
        "counted": counts.count() if wanted("counts") else [],
    }
    print(json.dumps(report, indent=1) if args.json else suite.markdown(report))
