"""exaone-mlx bench"""

import argparse
import json
import tempfile
from pathlib import Path

from ..bench import counts, projection, report, scale, suite, workloads
from ..checkpoint.files import DEMO
from ..checkpoint.hub import download
from ..checks import check_number
from ..errors import require
from ..model.synthetic import REAL_WIDTH
from .display import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a folder or a Hugging Face id (default: random scale models of 4.8 GB, built on the spot)")
    add("--adapter-path", metavar="DIR", help="with --model, a LoRA adapter for both engines")
    add("--repeats", type=int, default=3)
    add("--max-tokens", type=int, default=192)
    add(
        "--only",
        nargs="+",
        metavar="WORD",
        help='the workloads whose names contain one of these; "counts" is the counted and projected tables',
    )
    add(
        "--mtp-variants",
        action="store_true",
        help="with --model, compare the MTP layer's attention variants by acceptance",
    )
    add("--layers", type=int, default=48, help="of the scale model")
    add("--real-width", action="store_true", help="the quantized scale model at full width, for a GPU: 3.2 GiB a layer")
    add("--seed", type=int, default=0, help="of the scale model's prompts")
    add("--scale-dir", type=Path, help="keep the scale model here, for the next run")
    add("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    for name, low in (("repeats", 1), ("max_tokens", 6), ("layers", 2)):
        check_number(f"--{name.replace('_', '-')}", getattr(args, name), low, whole=True)
    require(args.model or not args.mtp_variants, "--mtp-variants needs --model")
    require(args.model or args.adapter_path is None, "--adapter-path needs --model")
    require(not (args.model and args.real_width), "--real-width is for the scale model, not for --model")

    def wanted(name: str) -> bool:
        return not args.only or any(word in name for word in args.only)

    subject, every = _workloads(args)
    chosen = [workload for workload in every if wanted(workload.name)]
    require(chosen or wanted("counts"), f"--only matches none of: {'; '.join(w.name for w in every)}; counts")
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.scale_dir or Path(scratch)) / f"{'real' if args.real_width else 'scale'}-{args.layers}"
        folder = download(args.model).path if args.model else None
        if chosen and not folder:
            note("Building the scale model")
            variants = {run.model for w in chosen for run in (w.run, w.baseline) if run} - {workloads.DEMO_VARIANT}
            scale.build(root, args.layers, variants, REAL_WIDTH if args.real_width else scale.SCALE_WIDTH)

        def locate(variant: str) -> str:
            return str(folder or (DEMO if variant == workloads.DEMO_VARIANT else root / variant))

        measured = suite.measure(chosen, locate, args.repeats, note, args.adapter_path)
    counted, projected = {}, []
    if wanted("counts"):
        counted = counts.count()
        projected = projection.project(counted[counts.STOCK]["kernels"], counted[counts.FUSED]["kernels"])
    figures = {
        "model": subject,
        "repeats": args.repeats,
        "hardware": suite.hardware(),
        "measured": measured,
        "counted": counted,
        "projected": projected,
    }
    print(json.dumps(figures, indent=1) if args.json else report.markdown(figures))


def _workloads(args: argparse.Namespace) -> tuple[str, list[workloads.Workload]]:
    """What is measured, in words, and every workload for it."""
    if args.model:
        context_length = download(args.model).config.context_length
        return Path(args.model).name, workloads.real(args.model, args.max_tokens, args.mtp_variants, context_length)
    quantized = workloads.quantized(args.max_tokens, args.seed, targets=args.real_width)
    if args.real_width:
        return f"{args.layers} layers at the real width, in 5- and 6-bit bfloat16", quantized
    subject = f'the scale model with {args.layers} layers, in 5- and 6-bit bfloat16 where "quantized", or else float32'
    return subject, quantized + workloads.synthetic(args.max_tokens, args.seed)
