"""Puts kernels into a model, from outside, where this machine's trials say that they belong."""

import atexit
import hashlib
import json
import logging
import platform
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..checkpoint.writer import write_file
from ..model.network import Model
from ..support.folders import cache_folder, locked
from .fused import ROW_COUNTS, Fused, FusedAddNorm, FusedExperts, FusedQKNorm, FusedRouter
from .trial import Outcome, Timing, try_kernel, try_sorting

log = logging.getLogger(__name__)
KINDS: tuple[type[Fused], ...] = (FusedExperts, FusedRouter, FusedAddNorm, FusedQKNorm)
SORTING = "sorted experts"
CRASHED = "the process died while trying it"
TIMED_ROW_COUNTS = sorted({*ROW_COUNTS, *(2**power for power in range(16))})  # all that a trial can try

Gather = Callable[[int], list[int]]  # from this rank's number to every rank's


class Site(NamedTuple):
    """Where a stock module is."""

    owner: nn.Module
    attribute: str


def sites(model: nn.Module, kind: type[Fused]) -> list[Site]:
    found = []
    for owner in model.modules():
        found += [Site(owner, name) for name, child in owner.items() if isinstance(child, kind.replaces)]
    return found


def install(model: nn.Module, kind: type[Fused], row_counts: Collection[int] = ROW_COUNTS) -> None:
    for owner, attribute in sites(model, kind):
        fused = kind(owner[attribute], row_counts)
        if fused.is_supported and row_counts:
            owner[attribute] = fused


def judge(model: nn.Module, again: bool = False) -> dict[str, Outcome]:
    """Each trial's outcome on a stock model, by name. A trial that this machine has run is not repeated."""
    trials: dict[str, Callable[[], Outcome]] = {}
    variants = set()
    for kind in KINDS:
        layers = [kind(owner[attribute]) for owner, attribute in sites(model, kind)]
        if supported := [layer for layer in layers if layer.is_supported]:
            trials[kind.name] = partial(try_kernel, supported, model.dtype)
            variants |= {repr(layer.variant) for layer in supported}
    if experts := [FusedExperts(owner[attribute]) for owner, attribute in sites(model, FusedExperts)]:
        trials[SORTING] = partial(try_sorting, experts, model.dtype)

    verdicts = Verdicts((model.dtype, sorted(variants), sorted(trials)))
    try:
        verdicts.complete(trials, forget=again)
    except OSError as error:
        # With no record, a kernel that kills the process would do so at every start.
        log.warning("Using stock operations only: cannot write to %s: %s.", verdicts.path.parent, error.strerror)
        return {}
    for name in verdicts.fresh:
        if fault := verdicts.outcomes[name].fault:
            log.warning(
                'Using stock operations in place of the "%s" kernel, because %s. '
                "`exaone-mlx doctor --model` tries it again.",
                name,
                fault,
            )
    return verdicts.outcomes


def apply(model: Model, outcomes: dict[str, Outcome], gather: Gather | None = None) -> None:
    """Ranks must round alike, so each rank uses a kernel only where it won on every rank."""

    def on_every_rank(condition: bool) -> bool:
        return all(gather(int(condition))) if gather else condition

    def won_everywhere(name: str) -> list[int]:
        won_here = outcomes.get(name, Outcome()).row_counts
        return [rows for rows in TIMED_ROW_COUNTS if on_every_rank(rows in won_here)]

    # Unless every rank has timed sorting, the experts keep their own threshold for it.
    if on_every_rank(bool(outcomes.get(SORTING, Outcome()).timings)):
        _set_sorting_threshold(model, won_everywhere(SORTING))
    for kind in KINDS:
        install(model, kind, won_everywhere(kind.name))


def _set_sorting_threshold(model: Model, sorted_wins: Collection[int]) -> None:
    for owner, attribute in sites(model, FusedExperts):
        experts = owner[attribute]
        # Down from the length that is sure to pay, for as long as sorting kept winning.
        experts.sort_from_rows = experts.sorting_surely_pays_from
        while (shorter := _power_of_two_below(experts.sort_from_rows)) in sorted_wins:
            experts.sort_from_rows = shorter


def _power_of_two_below(number: int) -> int:
    at_or_above = 1 << (number - 1).bit_length()
    return at_or_above // 2


def machine() -> dict[str, str]:
    """All that decides how a kernel is compiled, and how it rounds."""
    device = mx.device_info()
    macos = platform.mac_ver()[0]
    return {
        "chip": str(device.get("device_name", "")),
        "system": f"macOS {macos}" if macos else platform.system(),
        "mlx": f"MLX {mx.__version__}",
    }


class Verdicts:
    """The stored outcomes: one file for this machine, this version of the kernels and one shape of model."""

    def __init__(self, shape: object) -> None:
        digest = hashlib.sha256(repr((machine(), shape)).encode())
        for source in sorted(Path(__file__).parent.rglob("*")):
            if source.suffix in (".py", ".h", ".kernel"):
                digest.update(source.read_bytes())
        self.path = cache_folder("kernels") / f"{digest.hexdigest()[:24]}.json"
        self.outcomes: dict[str, Outcome] = {}
        self.fresh: list[str] = []  # the trials whose outcomes no earlier load has reported

    def complete(self, trials: dict[str, Callable[[], Outcome]], forget: bool) -> None:
        """Runs the trials that have no stored outcome, or with `forget`, every trial."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # One process at a time: another's trial would spoil the timing, and would look like a crash.
        with locked(self.path.parent):
            self._read(forget)
            for name, trial in trials.items():
                if name not in self.outcomes:
                    self._run(name, trial)

    def _run(self, name: str, trial: Callable[[], Outcome]) -> None:
        # Only a process that dies leaves this mark: an orderly exit, as after Ctrl-C, takes it back.
        self._write(trying=name)
        atexit.register(self._write)
        try:
            self.outcomes[name] = trial()
            self.fresh.append(name)
        finally:
            atexit.unregister(self._write)
            self._write()

    def _read(self, forget: bool) -> None:
        try:
            stored = json.loads(self.path.read_bytes())
            trying = stored["trying"]
            self.outcomes = {
                name: Outcome([Timing(*timing) for timing in outcome["timings"]], outcome["fault"])
                for name, outcome in stored["outcomes"].items()
            }
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return  # trying again costs only seconds
        if forget:
            self.outcomes = {}
        if trying:
            self.outcomes[trying] = Outcome(fault=CRASHED)
            self.fresh.append(trying)
            self._write()

    def _write(self, trying: str | None = None) -> None:
        outcomes = {name: asdict(outcome) for name, outcome in self.outcomes.items()}
        write_file(self.path, {"machine": machine(), "trying": trying, "outcomes": outcomes})
