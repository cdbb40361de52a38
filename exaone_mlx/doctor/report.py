"""The doctor's findings as Markdown."""

from ..kernels.trial import Outcome
from ..tables import table
from .agreement import Agreement
from .examine import Findings


def markdown(findings: Findings) -> str:
    sections = [table(["This machine", ""], list(findings.system.items()))]
    if findings.agreement:
        sections.append("The GPU against the CPU, on a small model with the real head size and formats:")
        sections.append(table(["Type", "KV", "Worst error", ""], [_agreement_row(each) for each in findings.agreement]))
    if findings.kernels:
        sections.append(f"Kernels against the stock operations, on {findings.timed_on}:")
        rows = [row for name, outcome in findings.kernels.items() for row in _kernel_rows(name, outcome)]
        sections.append(table(["Kernel", "Rows", "Stock µs", "Ours µs", "Speed-up", "Used"], rows))
    if to_do := findings.faults + findings.advice:
        sections.append("To fix:")
        sections.append("\n".join(f"- {line}" for line in to_do))
    else:
        sections.append("Nothing to fix.")
    return "\n\n".join(sections)


def _agreement_row(agreement: Agreement) -> list[str]:
    kv = f"{agreement.kv_bits}-bit" if agreement.kv_bits else "unquantized"
    error = f"{agreement.error:.3%} in a pass of {agreement.rows}"
    return [agreement.dtype, kv, error, "agrees" if agreement.passed else "DIFFERS"]


def _kernel_rows(name: str, outcome: Outcome) -> list[list[object]]:
    if outcome.fault:
        return [[name, "", "", "", "", "no: see below"]]
    rows: list[list[object]] = []
    for timing in outcome.timings:
        microseconds = [f"{1e6 * seconds:.1f}" for seconds in (timing.stock, timing.challenger)]
        speedup = f"{timing.stock / timing.challenger:.2f}x"
        rows.append([name, timing.rows, *microseconds, speedup, "yes" if timing.won else "no"])
    return rows
