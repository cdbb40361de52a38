"""The benchmark's figures as Markdown."""

from ..config import Json
from ..tables import table
from ..units import format_bytes

POSITIONS_SHOWN = 4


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
    if report["counted"]:
        rows = [
            [name, step["operations"], step["kernels"], f"{step['python_ms']:.2f}"]
            for name, step in report["counted"].items()
        ]
        sections += [
            "Counted for one step at K-EXAONE-236B's shapes.",
            table(["", "Graph operations", "Kernels", "Python ms"], rows),
        ]
    if report["projected"]:
        header = ["", *report["projected"][0]["speedup"]]
        sections += [
            "Projected, not measured: the default size on an M3 Ultra, over mlx-lm's 6-bit speed, and tokens a second.",
            table(header, [_projected_row(setup) for setup in report["projected"]]),
        ]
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


def _projected_row(setup: Json) -> list[str]:
    speeds = setup["tokens_per_second"]
    return [setup["name"], *(f"{speedup:.2f}x ({speeds[name]:.0f})" for name, speedup in setup["speedup"].items())]
