"""Keeps the outcomes of trials on disk, so that a machine tries each kernel once for each shape of model."""

import atexit
import hashlib
import json
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx

from ..checkpoint.writer import write_file
from ..locations import cache_folder, locked
from .trial import Outcome, Timing

CRASHED = "the process died while trying it"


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
    """One file, for this machine, this version of the kernels and one shape of model."""

    def __init__(self, shape: object) -> None:
        digest = hashlib.sha256(repr((machine(), shape)).encode())
        for source in sorted(Path(__file__).parent.rglob("*")):
            if source.suffix in (".py", ".h", ".kernel"):
                digest.update(source.read_bytes())
        self.path = cache_folder("kernels") / f"{digest.hexdigest()[:24]}.json"
        self.outcomes: dict[str, Outcome] = {}
        self.fresh: list[str] = []  # those that no earlier load has known of

    @contextmanager
    def opened(self, forget: bool = False) -> Iterator[None]:
        """One process at a time: another's trial would spoil the timing, and would look like a crash."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.path.parent):
            self._read(forget)
            yield

    def decide(self, name: str, trial: Callable[[], Outcome]) -> None:
        if name in self.outcomes:
            return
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
