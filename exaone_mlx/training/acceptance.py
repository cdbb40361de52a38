"""How often the engine would accept a layer's drafts on held-out text."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from ..engine.request import Sampling
from ..engine.sampling import noise_keys, noise_origin, sample
from ..model.network import MTP
from ..support.units import table
from .trainer import Part, Teacher
from .unroll import DEPTH, unroll

ALL, THINKING_OFF, THINKING_ON = "all", "thinking off", "thinking on"  # the groups, beside the languages
SAMPLED_ROWS = 32  # rows sampled at once: the sampler holds many copies of their logits


@dataclass
class Acceptance:
    """At each depth: the chains that reached it with every earlier draft right, and those that were right there too."""

    drafted: list[int]
    accepted: list[int]

    @property
    def rates(self) -> list[float]:
        return [accepted / max(1, drafted) for accepted, drafted in zip(self.accepted, self.drafted, strict=True)]

    @property
    def tokens_per_pass(self) -> float:
        """With `DEPTH` drafts in each pass of the trunk."""
        return 1 + float(np.cumprod(self.rates).sum())


class Judge:
    """Samples as the engine does, so the layer and the trunk meet the same noise at each position."""

    def __init__(self, teacher: Teacher, parts: list[Part], sampling: Sampling, window: int | None) -> None:
        self._teacher, self._parts = teacher, parts
        self._sampling, self._window = sampling, window
        self._own_tokens: dict[Part, np.ndarray] = {}

    def by_group(self, mtp: MTP) -> dict[str, Acceptance]:
        """Acceptance for all the text, for each thinking mode, and for each language."""
        groups: dict[str, Acceptance] = defaultdict(lambda: Acceptance([0] * DEPTH, [0] * DEPTH))
        for part in self._parts:
            example, hits = part.example, self.hits(mtp, part)
            mode = THINKING_ON if example.thinking else THINKING_OFF
            alive = np.ones(part.chains, bool)
            for depth in range(DEPTH):
                drafted = alive & part.is_within_text(depth)
                alive = drafted & hits[depth]
                for name in filter(None, (ALL, mode, example.language)):
                    groups[name].drafted[depth] += int(drafted.sum())
                    groups[name].accepted[depth] += int(alive.sum())
        return dict(groups)

    def hits(self, mtp: MTP, part: Part) -> list[np.ndarray]:
        """At each depth, whether each chain's draft is the token that the trunk samples."""
        piece = self._teacher.piece(part)
        # The state of the row after a chain's start gives the token after that.
        first_position = piece.position + piece.context + 2
        first_key = noise_origin(part.example.seed) + first_position
        if part not in self._own_tokens:
            self._own_tokens[part] = self._sample(piece.predicted_states, first_key)
        own = self._own_tokens[part]
        hits = []
        for depth, output in enumerate(unroll(mtp, [piece], self._window)):
            drafts = self._sample(output, first_key + depth)
            hits.append(drafts == own[depth : depth + part.chains])
        return hits

    def _sample(self, states: mx.array, first_key: int) -> np.ndarray:
        logits = self._teacher.logits(states)
        keys = noise_keys(list(range(first_key, first_key + len(states))))
        tokens = []
        for start in range(0, len(states), SAMPLED_ROWS):
            rows = slice(start, start + SAMPLED_ROWS)
            sampled, _ = sample(logits[rows], keys[rows], self._sampling)
            tokens.append(np.array(sampled))
        return np.concatenate(tokens)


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
