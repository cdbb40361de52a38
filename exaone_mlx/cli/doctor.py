"""exaone-mlx doctor"""

import argparse
import json
import logging
import sys
from dataclasses import asdict

from ..doctor.examine import examine, markdown
from ..errors import require
from ..kernels import selection
from .display import note
from .flags import add_revision_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="load this conversion, and try the kernels anew on its own weights")
    add_revision_flag(parser)
    parser.add_argument("--adapter-path", metavar="DIR", help="with --model, load it with this LoRA adapter")
    parser.add_argument("--drafter", metavar="SOURCE", help="with --model, load it with this drafter")
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")


def run(args: argparse.Namespace) -> None:
    require(args.model or args.adapter_path is None, "--adapter-path needs --model")
    require(args.model or args.drafter is None, "--drafter needs --model")
    require(args.model or args.revision is None, "--revision needs --model")
    selection.log.setLevel(logging.ERROR)  # the report says the same
    findings = examine(args.model, note, args.adapter_path, args.drafter, args.revision)
    if args.json:
        report = asdict(findings)
        for name, outcome in findings.kernels.items():
            timings = [timing._asdict() | {"used": timing.won} for timing in outcome.timings]
            report["kernels"][name]["timings"] = timings
        print(json.dumps(report, indent=1))
    else:
        print(markdown(findings))
    if findings.faults:
        sys.exit(1)
