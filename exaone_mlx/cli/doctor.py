"""exaone-mlx doctor: checks and times this machine, with no download."""

import argparse
import json
import logging
import platform
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..checkpoint.files import Folder
from ..checkpoint.hub.download import download
from ..config import Config
from ..converter.sizes import advise_on_236b
from ..errors import ExaoneError
from ..kernels import language, selection
from ..kernels.agreement import Agreement, compare_with_cpu
from ..kernels.trial import Outcome
from ..llm import LLM
from ..machine import memory
from ..model.attention import AddNorm, QKNorm
from ..model.moe import Router, StockExperts
from ..model.synthetic import REAL_WIDTH, RandomWeights, raw_config
from ..settings import Settings
from ..streaming import probe
from ..streaming.experts import pool_of
from ..streaming.plan import PoolPlan
from ..streaming.projection import SSD_RATE, project_speed
from ..support.units import format_bytes, table
from . import flags
from .display import note

SAMPLE_EXPERTS = 32  # a layer of them is 0.8 GiB: larger than any cache, and small enough for any Mac


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="load this conversion, and try the kernels anew on its own weights")
    flags.add_setting_flags(parser.add_argument_group("with --model"), "revision", "adapter_path", "drafter")
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")


def run(args: argparse.Namespace) -> None:
    flags.require_model_for(args, "adapter_path", "drafter", "revision")
    selection.log.setLevel(logging.ERROR)  # the report names faulty kernels itself
    findings = examine(args.model, adapter_path=args.adapter_path, drafter=args.drafter, revision=args.revision)
    if args.json:
        report = asdict(findings)
        for name, outcome in findings.kernels.items():
            timings = [timing._asdict() | {"used": timing.won} for timing in outcome.timings]
            report["kernels"][name]["timings"] = timings
        print(json.dumps(report, indent=1))
    else:
        print(_markdown(findings))
    if findings.faults:
        sys.exit(1)


@dataclass
class Findings:
    sizes: list[str] = field(default_factory=list)  # the lines of the advice on K-EXAONE-236B
    system: dict[str, str] = field(default_factory=dict)
    agreement: list[Agreement] = field(default_factory=list)
    timed_on: str = ""
    kernels: dict[str, Outcome] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


class SampleLayers(nn.Module):
    """The modules that kernels replace, at the real width, with random weights in a default conversion's formats."""

    def __init__(self) -> None:
        super().__init__()
        self.dtype = mx.bfloat16
        config, weights = Config.parse(raw_config(REAL_WIDTH)), RandomWeights(self.dtype)
        few_experts = replace(config, experts=SAMPLE_EXPERTS)
        self.layers = []
        for spec in (config.layers[0], config.layers[-1]):  # a sliding layer and a global one
            layer = nn.Module()
            layer.add_norm = AddNorm(config, weights, "norm")
            layer.qk_norm = QKNorm(config, spec, weights, "self_attn")
            layer.router = Router(config, weights, "mlp.gate")
            layer.experts = StockExperts(few_experts, weights, "mlp.switch_mlp", clamp=0)
            weights.materialize(layer)
            self.layers.append(layer)


def examine(model: str | None, **settings: Any) -> Findings:
    findings = Findings()
    if model:
        note("Loading the model")
        _try_on_model(model, Settings(kernels="off", **settings), findings)
    _describe_system(findings)
    _advise_on_sizes(findings, may_time_disk=not model)
    if not language.backend():
        findings.advice.append("MLX has no GPU here, so none was checked or timed. Use a Mac with Apple Silicon.")
        return findings

    note("Comparing the GPU with the CPU")
    findings.agreement = compare_with_cpu()
    if not all(each.passed for each in findings.agreement):
        findings.faults.append(
            "MLX's own operations give other results on the GPU than on the CPU, so replies here cannot be trusted. "
            "Update the system and MLX, and report this if it lasts."
        )
    if not model:
        note("Trying the kernels")
        findings.timed_on = "layers of K-EXAONE's width, with 5-bit experts in bfloat16"
        findings.kernels = selection.judge(SampleLayers(), again=True)
        findings.kernels.pop(selection.SORTING, None)  # it depends on the number of experts
    if not findings.kernels and findings.timed_on:
        findings.faults.append("No kernel is used, since their trials cannot be recorded. Set XDG_CACHE_HOME.")
    for name, outcome in findings.kernels.items():
        if outcome.fault:
            findings.faults.append(
                f'The "{name}" kernel is not used, because {outcome.fault}. That costs only speed; please report it.'
            )
    return findings


def _try_on_model(model: str, settings: Settings, findings: Findings) -> None:
    """The outcomes of these kernel trials replace those that `load` had recorded for the model."""
    try:
        with LLM(model, settings) as llm:
            findings.system["model"] = f"{llm.name} loads"
            findings.system["its context"] = f"{llm.context_length} tokens"
            pool = pool_of(llm.worker.engine.model)
            if pool or llm.context_length < llm.config.context_length:
                _advise_higher_limit(findings.advice)
            if pool:
                _project_streaming(findings, download(model, settings.revision), pool.plan)
            if language.backend():
                findings.timed_on = llm.name
                findings.kernels = selection.judge(llm.worker.engine.model, again=True)
    except ExaoneError as error:
        findings.faults.append(f"The model does not load: {error}")


def _describe_system(findings: Findings) -> None:
    machine, installed, wired = selection.machine(), memory.physical_memory(), memory.wired_limit()
    system = {
        "chip": machine["chip"],
        "system": f"{machine['system']}, {platform.machine()}",
        "GPU": language.NAMES.get(language.backend(), "none"),
        "software": f"exaone-mlx {version('exaone-mlx')}, {machine['mlx']}, Python {platform.python_version()}",
        "memory": format_bytes(installed),
        "wired limit": format_bytes(wired) if wired else "none",
        "a model may use": format_bytes(memory.device_memory()),
    }
    findings.system = system | findings.system
    if memory.too_old_to_wire():
        findings.faults.append(
            f"Update to macOS {memory.FIRST_MACOS_THAT_WIRES} or later. "
            "This version cannot keep the weights wired in memory, which makes a large model far slower."
        )


def _advise_on_sizes(findings: Findings, may_time_disk: bool) -> None:
    advice = advise_on_236b()
    if may_time_disk and any(choice.speed.is_streamed for choice in advice.choices):
        advice = advise_on_236b(_time_disk(findings, probe.rate_of_scratch_file))
    findings.sizes = advice.lines()
    if not advice.choices:
        findings.system["K-EXAONE-236B"] = "does not fit"
        findings.advice.append("K-EXAONE-236B does not run in this memory. A Mac with 64 GB can stream its experts.")
        return
    best = advice.choices[0]
    findings.system["K-EXAONE-236B"] = f"{best.flags}, at a projected {best.speed} tokens a second"
    if best.sysctl:
        _advise_higher_limit(findings.advice)


def _advise_higher_limit(advice: list[str]) -> None:
    command = memory.command_to_raise_limit()
    line = f"Raise the wired limit, again after each restart: `{command}`"
    if command and line not in advice:
        advice.append(line)


def _time_disk(findings: Findings, measure: Callable[[], float]) -> float:
    """Bytes a second. A disk that cannot be timed is taken to be as fast as a Mac's own."""
    note("Timing the disk")
    try:
        rate = measure()
    except OSError as error:
        findings.faults.append(f"The disk could not be timed: {error.strerror}.")
        return SSD_RATE
    findings.system["disk"] = f"{rate / 1e9:.1f} GB/s in parallel reads"
    return rate


def _project_streaming(findings: Findings, folder: Folder, pool: PoolPlan) -> None:
    rate = _time_disk(findings, partial(probe.rate_of_model, folder))
    size = sum(entry.nbytes for entry in folder.entries.values())
    if speed := project_speed(folder.config, size, pool.sizes.total, memory.device_memory(), disk_rate=rate):
        findings.system["its experts"] = (
            f"{pool.slots} of each layer's {pool.sizes.count} in memory: "
            f"a projected {speed} tokens a second on a Max chip"
        )


def _markdown(findings: Findings) -> str:
    sections = ["\n".join(findings.sizes), table(["This machine", ""], list(findings.system.items()))]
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
