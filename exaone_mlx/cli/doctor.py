"""exaone-mlx doctor"""

import argparse
import json
import logging
import sys
from dataclasses import asdict

from ..doctor.examine import examine, markdown
from ..kernels import selection
from . import flags
from .display import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="load this conversion, and try the kernels anew on its own weights")
    flags.add_setting_flags(parser.add_argument_group("with --model"), "revision", "adapter_path", "drafter")
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")


def run(args: argparse.Namespace) -> None:
    flags.require_model_for(args, "adapter_path", "drafter", "revision")
    selection.log.setLevel(logging.ERROR)  # the report names faulty kernels itself
    findings = examine(args.model, note, adapter_path=args.adapter_path, drafter=args.drafter, revision=args.revision)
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
