"""Times workloads in rounds, one process at a time, and reports their medians."""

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
from typing import Any

import mlx.core as mx

from ..config import Json
from ..errors import require
from ..kernels import language
from ..machine.memory import physical_memory
from ..support.units import format_bytes, table
from . import agent
from .workloads import OURS, Case, Workload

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
    workloads: list[Workload], locate: Callable[[Case], Case], repeats: int, tell: Callable[[str], None]
) -> list[Json]:
    """Only one process holds weights at a time. Rounds alternate their order, so that drift favours neither engine."""
    groups = _by_process(workloads)
    samples: dict[str, list[Json]] = defaultdict(list)  # by the case's repr, since a case holds lists
    for number in range(1, repeats + 1):
        in_order = groups if number % 2 == 1 else groups[::-1]
        for place, cases in enumerate(in_order, 1):
            first = cases[0]
            step = f"round {number} of {repeats}, process {place} of {len(groups)}"
            tell(f"{step}: {len(cases)} cases of {first.engine} on {first.model} ({first.interface})")
            located = [asdict(locate(case)) for case in cases]
            figures = in_own_process("timing", {"seed": number, "cases": located}, first.engine)
            for case, sample in zip(cases, figures, strict=True):
                samples[repr(case)].append(sample)
    return [_result(each, samples[repr(each.case)], samples[repr(each.baseline)]) for each in workloads]


def in_own_process(module: str, job: Json, name: str) -> Any:
    """Runs a module of this package, which reads a job on stdin and prints its figures as a last line of JSON."""
    command = [sys.executable, "-m", f"{__package__}.{module}"]
    done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
    last_error = done.stderr.strip().rpartition("\n")[2]
    require(done.returncode == 0, f"{name} failed: {last_error}")
    return json.loads(done.stdout.splitlines()[-1])


def _by_process(workloads: list[Workload]) -> list[list[Case]]:
    """Every distinct case, grouped so that the cases of a group can share one loaded model."""
    groups: dict[str, list[Case]] = defaultdict(list)
    for workload in workloads:
        for case in filter(None, (workload.case, workload.baseline)):
            group = groups[repr((case.model, case.interface, case.engine, case.settings))]
            if case not in group:
                group.append(case)
    return [groups[key] for key in sorted(groups)]


def _result(workload: Workload, ours: list[Json], baseline: list[Json]) -> Json:
    def summary(samples: list[Json]) -> Json:
        values = [sample[workload.metric] for sample in samples]
        return {"median": statistics.median(values), "values": values, "peak_memory": samples[-1].get("peak_memory")}

    def summed(name: str) -> list[int]:
        replies = [counts for sample in ours for counts in sample.get(name, [])]
        return [sum(column) for column in zip_longest(*replies, fillvalue=0)]

    result: Json = {"name": workload.name, "metric": workload.metric, "target": workload.target, "ours": summary(ours)}
    counts = zip(summed("accepted_by_position"), summed("drafted_by_position"), strict=True)
    result["acceptance_by_position"] = [accepted / drafted for accepted, drafted in counts]
    if workload.case.other_replies:
        result["longest_gap"] = max(sample["longest_gap"] for sample in ours)
    if workload.baseline:
        engine = workload.baseline.engine
        if engine == OURS:
            engine = "ours, alone" if workload.case.other_replies else "ours, plain"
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
    if report["agent"]:
        sections += agent.sections(report["agent"])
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
