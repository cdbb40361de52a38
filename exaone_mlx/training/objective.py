"""The loss: at each depth, how far the layer's next-token distribution and its state are from the trunk's."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config import Config
from .layer import Parameters, build
from .teacher import Part, Teacher
from .unroll import DEPTH, Piece, unroll

DEPTH_DECAY = 0.5  # a deeper draft counts only if those before it were right
STATE_WEIGHT = 2.0  # the next draft reads this state, and it teaches much more per token than the distribution
SAMPLED_TOKENS = 512


class Target(NamedTuple):
    """What the trunk gives at one depth, with a row for each chain."""

    states: mx.array
    probabilities: mx.array  # over the shortlist
    weights: mx.array


class Batch(NamedTuple):
    """The whole head would cost more than the layer, so distributions are compared over a shortlist.

    It has every token that is likely somewhere in the batch, and a sample that stands for all the others.
    """

    pieces: list[Piece]
    head: mx.array  # the shortlist's rows
    log_counts: mx.array  # of how many tokens each stands for
    weights: list[mx.array]  # of each chain at each depth. They sum to 1.

    def log_probabilities(self, states: mx.array) -> mx.array:
        logits = mx.addmm(self.log_counts, states, self.head.T)
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)

    def targets(self) -> list[Target]:
        """At each depth."""
        states = [piece.predicted_states for piece in self.pieces]
        probabilities = [mx.exp(self.log_probabilities(rows)) for rows in states]
        return [
            Target(self._by_chain(states, depth), self._by_chain(probabilities, depth), weights)
            for depth, weights in enumerate(self.weights)
        ]

    def _by_chain(self, arrays: list[mx.array], depth: int) -> mx.array:
        """From each piece's array, the row that each of its chains predicts at `depth`."""
        rows = [array[depth : depth + piece.chains] for array, piece in zip(arrays, self.pieces, strict=True)]
        return mx.concatenate(rows)


def make_batch(teacher: Teacher, parts: Sequence[Part], rng: np.random.Generator, depth: int = DEPTH) -> Batch:
    pieces = [teacher.piece(part) for part in parts]

    # 1. The shortlist.
    likely_by_part = [teacher.likely_tokens(part, piece) for part, piece in zip(parts, pieces, strict=True)]
    likely = np.unique(np.concatenate(likely_by_part))
    others = np.setdiff1d(np.arange(teacher.vocab_size), likely, assume_unique=True)
    sampled = rng.choice(others, min(SAMPLED_TOKENS, len(others)), replace=False)
    log_counts = np.zeros(len(likely) + len(sampled), np.float32)
    if len(sampled):
        log_counts[len(likely) :] = math.log(len(others) / len(sampled))

    # 2. How much each draft counts.
    weights = []
    for step in range(depth):
        has_target = np.concatenate([part.is_within_text(step) for part in parts])
        weights.append(np.where(has_target, DEPTH_DECAY**step, 0.0))
    total = np.sum(weights)
    return Batch(
        pieces,
        teacher.head_rows(np.concatenate([likely, sampled])),
        mx.array(log_counts),
        [mx.array(weight / total, mx.float32) for weight in weights],
    )


def loss(parameters: Parameters, config: Config, batch: Batch) -> mx.array:
    total = mx.array(0.0)
    for output, target in _outputs_and_targets(parameters, config, batch):
        cross_entropy = -(target.probabilities * batch.log_probabilities(output)).sum(axis=-1)
        state_error = mx.abs(output - target.states).mean(axis=-1) / mx.abs(target.states).mean()
        total = total + (target.weights * (cross_entropy + STATE_WEIGHT * state_error)).sum()
    return total


def overlap(parameters: Parameters, config: Config, batch: Batch) -> mx.array:
    """The probability mass that the two distributions share: close to the acceptance rate, and much cheaper."""
    total = mx.array(0.0)
    for output, target in _outputs_and_targets(parameters, config, batch):
        shared = mx.minimum(target.probabilities, mx.exp(batch.log_probabilities(output))).sum(axis=-1)
        total = total + (target.weights * shared).sum()
    return total


def _outputs_and_targets(parameters: Parameters, config: Config, batch: Batch) -> Iterator[tuple[mx.array, Target]]:
    """At each depth."""
    targets = batch.targets()
    outputs = unroll(build(config, parameters), batch.pieces, config.mtp.window, depth=len(targets))
    return zip(outputs, targets, strict=True)
