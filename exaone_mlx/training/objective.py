"""The loss: at each depth, how far the layer's next-token distribution and its state are from the trunk's."""

import math
from collections.abc import Sequence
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

    def targets(self, depth: int) -> list[tuple[mx.array, mx.array]]:
        """The trunk's states and probabilities for each chain, at each depth."""
        states = [piece.states[piece.context + 1 :] for piece in self.pieces]
        probabilities = [mx.exp(self.log_probabilities(rows)) for rows in states]

        def at(arrays: list[mx.array], step: int) -> mx.array:
            pairs = zip(arrays, self.pieces, strict=True)
            return mx.concatenate([array[step : step + piece.chains] for array, piece in pairs])

        return [(at(states, step), at(probabilities, step)) for step in range(depth)]


def make_batch(teacher: Teacher, parts: Sequence[Part], rng: np.random.Generator, depth: int = DEPTH) -> Batch:
    pieces = [teacher.piece(part) for part in parts]
    likely = np.unique(np.concatenate([teacher.likely_tokens(*pair) for pair in zip(parts, pieces, strict=True)]))
    others = np.setdiff1d(np.arange(teacher.vocab_size), likely, assume_unique=True)
    sampled = rng.choice(others, min(SAMPLED_TOKENS, len(others)), replace=False)
    log_counts = np.zeros(len(likely) + len(sampled), np.float32)
    if len(sampled):
        log_counts[len(likely) :] = math.log(len(others) / len(sampled))

    weights = [
        DEPTH_DECAY**step * np.concatenate([part.is_within_text(step) for part in parts]) for step in range(depth)
    ]
    total = np.sum(weights)
    return Batch(
        pieces,
        teacher.head_rows(np.concatenate([likely, sampled])),
        mx.array(log_counts),
        [mx.array(weight / total, mx.float32) for weight in weights],
    )


def loss(parameters: Parameters, config: Config, batch: Batch) -> mx.array:
    depth = len(batch.weights)
    outputs = unroll(build(config, parameters), batch.pieces, config.mtp.window, depth)
    total = mx.array(0.0)
    for output, (states, probabilities), weight in zip(outputs, batch.targets(depth), batch.weights, strict=True):
        cross_entropy = -(probabilities * batch.log_probabilities(output)).sum(axis=-1)
        state_error = mx.abs(output - states).mean(axis=-1) / mx.abs(states).mean()
        total = total + (weight * (cross_entropy + STATE_WEIGHT * state_error)).sum()
    return total


def overlap(parameters: Parameters, config: Config, batch: Batch) -> mx.array:
    """The probability mass that the two distributions share: close to the acceptance rate, and much cheaper."""
    depth = len(batch.weights)
    outputs = unroll(build(config, parameters), batch.pieces, config.mtp.window, depth)
    total = mx.array(0.0)
    for output, (_, probabilities), weight in zip(outputs, batch.targets(depth), batch.weights, strict=True):
        shared = mx.minimum(probabilities, mx.exp(batch.log_probabilities(output))).sum(axis=-1)
        total = total + (weight * shared).sum()
    return total
