"""What a run tells the user at its end."""

from dataclasses import dataclass
from pathlib import Path

from ..tables import table
from .acceptance import ALL, THINKING_OFF, THINKING_ON, Acceptance
from .unroll import DEPTH


@dataclass(frozen=True)
class Report:
    before: dict[str, Acceptance]
    after: dict[str, Acceptance]
    training_tokens: int
    path: Path | None  # None if the trained layer was no better, and so was not written

    def table(self) -> str:
        header = ["Held-out text", "Tokens", *(f"Draft {depth + 1}" for depth in range(DEPTH)), "Tokens a pass"]
        modes = [name for name in (THINKING_OFF, THINKING_ON) if name in self.after]
        languages = sorted(self.after.keys() - {ALL, *modes}, key=str.lower)
        return table(header, [self._row(name) for name in (ALL, *modes, *languages)])

    def _row(self, name: str) -> list[object]:
        before, after = self.before[name], self.after[name]
        rates = [f"{old:.0%} -> {new:.0%}" for old, new in zip(before.rates, after.rates, strict=True)]
        return [name, after.drafted[0], *rates, f"{before.tokens_per_pass:.2f} -> {after.tokens_per_pass:.2f}"]
