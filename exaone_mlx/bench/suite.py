"""Runs workloads in rounds, one process at a time, and sums them up."""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from itertools import zip_longest

import mlx.core as mx

from ..config import Json
from ..errors import require
from ..memory import physical_memory
from ..units import format_bytes
from .workloads import OURS, Run, Workload


def hardware() -> Json:
    return {
        "device": mx.device_info().get("device_name") or platform.processor(),
        "backend": "Metal" if mx.metal.is_available() else "CUDA" if mx.default_device() == mx.gpu else "CPU",
        "cores": os.cpu_count(),
        "memory": format_bytes(physical_memory()),
        "system": f"{platform.system()} {platform.machine()}",
        **{package: version(package) for package in ("mlx", "mlx-lm")},
    }


def measure(
    workloads: list[Workload],
    locate: Callable[[str], str],
    repeats: int,
    tell: Callable[[str], None],
    adapter_path: str | None = None,
) -> list[Json]:
    """Only one process holds weights at a time. Rounds alternate their order, so that drift favours neither engine."""
    groups: dict[str, dict[str, Run]] = defaultdict(dict)
    for run in (run for workload in workloads for run in (workload.run, workload.baseline) if run):
        groups[repr((run.model, run.interface, run.engine, run.settings))][repr(run)] = run
    samples: dict[str, list[Json]] = defaultdict(list)
    for repeat in range(repeats):
        for group in sorted(groups, reverse=repeat % 2 == 1):
            runs = list(groups[group].values())
            tell(f"round {repeat + 1} of {repeats}: {runs[0].engine} on {runs[0].model} ({runs[0].interface})")
            job = json.dumps(
                {
                    "seed": repeat + 1,
                    "runs": [asdict(run) | {"model": locate(run.model), "adapter_path": adapter_path} for run in runs],
                }
            )
            done = subprocess.run(
                [sys.executable, "-m", f"{__package__}.timing"], input=job, capture_output=True, text=True
            )
            require(done.returncode == 0, f"{runs[0].engine} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
            for run, figures in zip(runs, json.loads(done.stdout.splitlines()[-1]), strict=True):
                samples[repr(run)].append(figures)
    return [_result(workload, samples[repr(workload.run)], samples[repr(workload.baseline)]) for workload in workloads]


def _result(workload: Workload, ours: list[Json], baseline: list[Json]) -> Json:
    def summary(samples: list[Json]) -> Json:
        values = [sample[workload.metric] for sample in samples]
        return {"median": statistics.median(values), "values": values, "peak_memory": samples[-1].get("peak_memory")}

    def summed(name: str) -> list[int]:
        return [sum(column) for column in zip_longest(*(sample.get(name, []) for sample in ours), fillvalue=0)]

    result: Json = {"name": workload.name, "metric": workload.metric, "target": workload.target, "ours": summary(ours)}
    result["acceptance_by_position"] = [
        a / d for a, d in zip(summed("accepted_by_position"), summed("drafted_by_position"), strict=True)
    ]
    if workload.run.streams:
        result["longest_gap"] = max(sample["longest_gap"] for sample in ours)
    if workload.baseline:
        engine = workload.baseline.engine
        if engine == OURS:
            engine = "ours, alone" if workload.run.streams else "ours, plain"
        result["baseline"] = summary(baseline) | {"engine": engine}
        ratio = result["ours"]["median"] / max(1e-9, result["baseline"]["median"])
        result["speedup"] = 1 / ratio if workload.metric == "first_token" else ratio
    return result
