"""Runs workloads in rounds, one process at a time, and sums them up."""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

import mlx.core as mx

from ..config import Json
from ..errors import require
from ..kernels import language
from ..machine.memory import physical_memory
from ..support.units import format_bytes, table
from .workloads import OURS, Run, Workload

POSITIONS_SHOWN = 4


def hardware() -> Json:
    return {
        "device": mx.device_info().get("device_name") or platform.processor(),
        "backend": language.NAMES.get(language.backend(), "CPU"),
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
    groups = _by_process(workloads)
    samples: dict[str, list[Json]] = defaultdict(list)  # by the run's repr, since a run holds lists
    for number in range(1, repeats + 1):
        in_order = groups if number % 2 == 1 else groups[::-1]
        for place, runs in enumerate(in_order, 1):
            first = runs[0]
            step = f"round {number} of {repeats}, process {place} of {len(groups)}"
            tell(f"{step}: {len(runs)} runs of {first.engine} on {first.model} ({first.interface})")
            located = [asdict(replace(run, model=locate(run.model), adapter_path=adapter_path)) for run in runs]
            figures = in_own_process("timing", {"seed": number, "runs": located}, first.engine)
            for run, sample in zip(runs, figures, strict=True):
                samples[repr(run)].append(sample)

    results = []
    for workload in workloads:
        results.append(_result(workload, samples[repr(workload.run)], samples[repr(workload.baseline)]))
    return results


def in_own_process(module: str, job: Json, name: str) -> Any:
    """Runs a module of this package, which reads a job on stdin and prints its figures as a last line of JSON."""
    command = [sys.executable, "-m", f"{__package__}.{module}"]
    done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
    last_error = done.stderr.strip().rpartition("\n")[2]
    require(done.returncode == 0, f"{name} failed: {last_error}")
    return json.loads(done.stdout.splitlines()[-1])


def _by_process(workloads: list[Workload]) -> list[list[Run]]:
    """Every run once. Those that can share a loaded model are together."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for workload in workloads:
        for run in filter(None, (workload.run, workload.baseline)):
            group = groups[repr((run.model, run.interface, run.engine, run.settings))]
            if run not in group:
                group.append(run)
    return [groups[key] for key in sorted(groups)]


def _result(workload: Workload, ours: list[Json], baseline: list[Json]) -> Json:
    def summary(samples: list[Json]) -> Json:
        values = [sample[workload.metric] for sample in samples]
        return {"median": statistics.median(values), "values": values, "peak_memory": samples[-1].get("peak_memory")}

    def summed(name: str) -> list[int]:
        return [sum(column) for column in zip_longest(*(sample.get(name, []) for sample in ours), fillvalue=0)]

    result: Json = {"name": workload.name, "metric": workload.metric, "target": workload.target, "ours": summary(ours)}
    counts = zip(summed("accepted_by_position"), summed("drafted_by_position"), strict=True)
    result["acceptance_by_position"] = [accepted / drafted for accepted, drafted in counts]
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


def markdown(report: Json) -> str:
    sections = []
    if report["measured"]:
        machine = ", ".join(f"{name} {value}" for name, value in report["hardware"].items())
        header = ["Workload", "exaone-mlx", "Baseline", "Speed-up", "Target", "Accepted by position", "Peak memory"]
        sections += [
            f"Measured: {report['model']}, in tokens a second "
            f"(median of {report['repeats']}, ± half the range); {machine}.",
            table(header, [_measured_row(result) for result in report["measured"]]),
        ]
    for result in report["measured"]:
        if "longest_gap" in result:
            sections.append(f"{result['name']}: the longest gap in a stream was {1e3 * result['longest_gap']:.0f} ms.")
    for streamed in report["streamed"]:
        sections += _streamed_sections(streamed)
    return "\n\n".join(sections)


def _measured_row(result: Json) -> list[str]:
    ours, baseline, target = result["ours"], result.get("baseline"), result["target"]
    baseline_figure = speedup = verdict = ""
    peaks = [ours["peak_memory"]]
    if baseline:
        baseline_figure = _figure(baseline, result["metric"])
        speedup = f"{result['speedup']:.2f}x {baseline['engine']}"
        peaks.append(baseline["peak_memory"])
    if target:
        verdict = f"{target:.2f}x {'met' if result['speedup'] >= target else 'MISSED'}"
    accepted = " ".join(f"{rate:.2f}" for rate in result["acceptance_by_position"][:POSITIONS_SHOWN])
    memory = " / ".join(format_bytes(peak) for peak in peaks if peak)
    return [result["name"], _figure(ours, result["metric"]), baseline_figure, speedup, verdict, accepted, memory]


def _streamed_sections(streamed: Json) -> list[str]:
    names = ("expert_bytes", "model_bytes", "limit", "peak_resident_memory")
    expert, size, limit, peak = (format_bytes(streamed[name]) for name in names)
    rows = []
    for row in streamed["rows"]:
        times = [f"{1e3 * row[name]:.1f}" for name in ("seconds", "computing", "reading")]
        ratio = f"{row['ratio']:.2f}x ({min(row['ratios']):.2f}-{max(row['ratios']):.2f})"
        verdict = f"{row['target']:.2f}x {'met' if row['ratio'] <= row['target'] else 'MISSED'}"
        tokens = "same" if row["same_tokens"] else "differ"
        rows.append([row["name"], *times, format_bytes(row["bytes_read"]), ratio, verdict, tokens])
    return [
        f"Measured with streamed experts of {expert}: a model of {size} under a limit of {limit}, "
        f"where the process's resident memory peaked at {peak}. Computing is the time of the model in memory, and "
        "reading is at the disk's parallel rate. A step is set against their sum, and prefill against the longer.",
        table(["", "ms", "Computing ms", "Reading ms", "Read", "Ratio", "At most", "Tokens"], rows),
    ]


def _figure(summary: Json, metric: str) -> str:
    median, values = summary["median"], summary["values"]
    spread = (max(values) - min(values)) / 2 / max(1e-9, median)
    value = f"{median * 1e3:.0f} ms" if metric == "first_token" else f"{median:.1f}"
    return f"{value} ±{spread:.0%}"
