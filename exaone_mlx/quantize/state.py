"""What a conversion knows between two shards, in the form that its journal stores."""

from dataclasses import asdict

import mlx.core as mx

from ..model.linear import Format
from .calibrate import Calibrator
from .journal import Saved
from .plan import Formats, Plan
from .report import Report
from .streams import Streams

# Raise this when the calibration text, the streams or the measured sensitivities change their meaning.
# A state saved by another method is not used, but rebuilt from the finished shards. The first was not numbered.
METHOD = 2


def is_current(saved: Saved) -> bool:
    return saved.state.get("method") == METHOD


def snapshot(done: int, plan: Plan, calibrator: Calibrator | None, report: Report | None) -> Saved:
    saved = Saved({"method": METHOD, "done": done, "decided": plan.decided, "measured": plan.measured})
    saved.state["report"] = asdict(report) if report else None
    if calibrator:
        saved.state |= {"documents": calibrator.documents, "streams": list(calibrator.streams)}
        for name, streams in calibrator.streams.items():
            for side, documents in vars(streams).items():
                saved.arrays |= {f"{name}.{side}.{i}": array for i, array in enumerate(documents)}
    return saved


def decided_formats(saved: Saved) -> Formats:
    return {name: Format(*format) if format else None for name, format in saved.state["decided"].items()}


def restore_plan(saved: Saved, plan: Plan, calibrator: Calibrator | None) -> None:
    state = saved.state
    plan.decided = decided_formats(saved)
    plan.measured = state["measured"]
    if calibrator:
        # A template may print the date, so the text is not rendered again.
        calibrator.documents = state["documents"]
        calibrator.held_out = calibrator.documents[-len(calibrator.held_out) :]


def restore_outputs(saved: Saved, calibrator: Calibrator | None) -> Report | None:
    """Gives the calibrator its hidden states back, and returns the report if it was made."""
    if calibrator:
        mx.eval(saved.arrays)  # read from disk now: the GPU's watchdog would not let it wait for that
        for name in saved.state["streams"]:
            original = [saved.arrays[f"{name}.original.{i}"] for i in range(len(calibrator.documents))]
            quantized = [saved.arrays[f"{name}.quantized.{i}"] for i in range(len(calibrator.held_out))]
            calibrator.streams[name] = Streams(original, quantized)
    report = saved.state["report"]
    return Report(**report) if report else None
