"""exaone-mlx bench"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from ..bench import agent, agent_task, scale, stand_ins, suite, workloads
from ..bench.workloads import DEMO_VARIANT, OURS, THEIRS, Case, Workload, without_mlx_lm
from ..checkpoint.files import DEMO, Folder
from ..checkpoint.hub.download import download
from ..config import Json
from ..errors import check_number, require
from ..model.synthetic import REAL_WIDTH
from ..runtime.startup import must_stream
from ..settings import Settings
from ..support.process import kept_awake
from . import flags
from .display import note

STAND_INS = "approximate experts"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a folder or a Hugging Face id (default: random scale models of 7.3 GB, built on the spot)")
    add("--repeats", type=int, default=3)
    add("--max-tokens", type=int, default=192)
    add("--only", nargs="+", metavar="WORD", help="the workloads whose names contain one of these; streaming; agent")
    add("--layers", type=int, default=48, help="of the scale model")
    add("--real-width", action="store_true", help="the quantized scale model at full width, for a GPU: 3.2 GiB a layer")
    add("--seed", type=int, default=0, help="of the scale model's prompts")
    add("--scale-dir", type=Path, help="keep the scale model here, for the next run")
    add("--json", action="store_true")
    task = parser.add_argument_group("with --only agent", "A coding agent makes the latest source edits again.")
    task.add_argument("--repository", type=Path, default=Path(), help="a git repository (default: this folder's)")
    task.add_argument("--turns", type=int, default=16, help="the user's messages, one for each commit (default: 16)")
    group = parser.add_argument_group("with --model", "Both engines get the adapter, and only ours the drafter.")
    group.add_argument("--mtp-variants", action="store_true", help="compare the kinds of MTP attention by acceptance")
    flags.add_setting_flags(group, "revision", "adapter_path", "drafter")


@kept_awake()
def run(args: argparse.Namespace) -> None:
    check_number("--repeats", args.repeats, 1, whole=True)
    check_number("--max-tokens", args.max_tokens, 6, whole=True)
    check_number("--layers", args.layers, 2, whole=True)
    check_number("--turns", args.turns, 1, whole=True)
    flags.require_model_for(args, "mtp_variants", "adapter_path", "drafter", "revision")
    require(not (args.model and args.real_width), "--real-width is for the scale model, not for --model")

    def wanted(name: str) -> bool:
        return not args.only or any(word in name for word in args.only)

    folder = download(args.model, args.revision) if args.model else None
    subject, every = _workloads(args, folder)
    chosen = [workload for workload in every if wanted(workload.name)]
    times_streaming = wanted("streaming") and not args.model
    task = _agent_task(args, folder) if "agent" in (args.only or []) else None
    names = [workload.name for workload in every] + ["agent"] + ([] if args.model else ["streaming"])
    is_streamed = bool(folder and _must_stream(args, folder))
    measures_stand_ins = is_streamed and wanted(STAND_INS)
    names += [STAND_INS] if is_streamed else []
    require(chosen or times_streaming or task or measures_stand_ins, f"--only matches none of: {'; '.join(names)}")
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.scale_dir or Path(scratch)) / f"{'real' if args.real_width else 'scale'}-{args.layers}"
        if chosen and not folder:
            note("Building the scale model")
            variants = {case.model for w in chosen for case in (w.case, w.baseline) if case} - {DEMO_VARIANT}
            scale.build(root, args.layers, variants, REAL_WIDTH if args.real_width else scale.SCALE_WIDTH)

        def locate(case: Case) -> Case:
            if folder:
                return replace(case, model=str(folder.path), adapter_path=args.adapter_path, drafter=args.drafter)
            return replace(case, model=str(DEMO if case.model == DEMO_VARIANT else root / case.model))

        measured = suite.measure(chosen, locate, args.repeats, note)
        streamed = _measure_streaming(args, root) if times_streaming else []
        replays = _replay_task(args, task, folder, Path(scratch)) if task else []
    figures = {
        "model": subject,
        "repeats": args.repeats,
        "hardware": suite.hardware(),
        "measured": measured,
        "streamed": streamed,
        "agent": replays,
    }
    sections = [suite.markdown(figures)]
    if folder and measures_stand_ins:
        note("Comparing approximate experts with exact ones")
        job = {"model": str(folder.path), "tokens": args.max_tokens}
        job |= {"adapter_path": args.adapter_path, "drafter": args.drafter}
        figures["approximate_experts"] = suite.in_own_process("stand_ins", job, STAND_INS)
        sections.append(stand_ins.markdown(figures["approximate_experts"]))
    print(json.dumps(figures, indent=1) if args.json else "\n\n".join(filter(None, sections)))


def _must_stream(args: argparse.Namespace, folder: Folder) -> bool:
    return must_stream(folder, Settings(adapter_path=args.adapter_path, drafter=args.drafter).with_adapters_drafter())


def _beyond_mlx_lm(args: argparse.Namespace, folder: Folder) -> str | None:
    """What the model has that keeps mlx-lm from loading it, if anything."""
    if _must_stream(args, folder):
        return "streamed experts (mlx-lm cannot load it here)"
    if args.adapter_path and Path(args.adapter_path).is_file():
        return "an adapter's checkpoint (mlx-lm cannot load one)"
    return None


def _agent_task(args: argparse.Namespace, folder: Folder | None) -> list[Json]:
    obstacle = folder and _beyond_mlx_lm(args, folder)
    require(not obstacle, f"--only agent compares with mlx-lm, so it cannot run a model with {obstacle}")
    return agent_task.conversation(args.repository, args.turns)


def _measure_streaming(args: argparse.Namespace, root: Path) -> list[Json]:
    if args.real_width:
        variant, shapes = f"0.6{scale.QUANTIZED}", [(root, args.layers, REAL_WIDTH)]
    else:
        wider = (root.with_name("quarter-width"), scale.QUARTER_WIDTH_LAYERS, scale.QUARTER_WIDTH)
        variant, shapes = "0.6", [(root, args.layers, scale.SCALE_WIDTH), wider]
    results = []
    for folder, layers, width in shapes:
        note(f"Streaming the experts of {folder.name}")
        scale.build(folder, layers, {variant}, width)
        job = {"model": str(folder / variant), "tokens": args.max_tokens // 3, "repeats": args.repeats}
        results.append(suite.in_own_process("streaming", job, "streaming"))
    return results


def _replay_task(args: argparse.Namespace, task: list[Json], folder: Folder | None, scratch: Path) -> list[Json]:
    model = folder.path if folder else scale.build_narrow(scratch / "narrow")
    steps, replays = agent.steps_of(task, model), []
    for engine in (OURS, THEIRS):
        note(f"Replaying an agent's {len(steps)} requests for {engine}")
        case = Case(engine, str(model), [], 0, adapter_path=args.adapter_path, drafter=args.drafter)
        replays.append(agent.replay(case, steps, projected_clock=folder is None))
    return replays


def _workloads(args: argparse.Namespace, folder: Folder | None) -> tuple[str, list[Workload]]:
    """What is measured, in words, and every workload for it."""
    if folder:
        every = workloads.real(args.model, args.max_tokens, args.mtp_variants, folder.config.context_length)
        if obstacle := _beyond_mlx_lm(args, folder):
            return f"{Path(args.model).name}, with {obstacle}", [without_mlx_lm(workload) for workload in every]
        return Path(args.model).name, every
    quantized = workloads.quantized(args.max_tokens, args.seed, targets=args.real_width)
    if args.real_width:
        return f"{args.layers} layers at the real width, in 5- and 6-bit bfloat16", quantized
    subject = f'the scale model with {args.layers} layers, in 5- and 6-bit bfloat16 where "quantized", or else float32'
    return subject, quantized + workloads.synthetic(args.max_tokens, args.seed)
