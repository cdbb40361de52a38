"""What is left of the trunk once it is freed: its embedding, its head and its collected states."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..engine.sampling import largest
from ..model.linear import Matrix
from .examples import Example, Examples
from .unroll import CONTEXT_ROWS, DEPTH, PIECE_ROWS, Piece

LIKELY_TOKENS = 12


class Part(NamedTuple):
    """The rows of an example from which one piece's chains start."""

    example: Example
    first: int
    chains: int

    def is_within_text(self, depth: int) -> np.ndarray:
        """For each chain: near the end, there is no state to compare a deep draft with."""
        return self.first + 1 + depth + np.arange(self.chains) < self.example.rows


def parts_of(examples: list[Example]) -> Iterator[Part]:
    for example in examples:
        count = math.ceil(example.drafted_rows / PIECE_ROWS)
        for rows in np.array_split(np.arange(example.first, example.rows - 1), count):
            yield Part(example, int(rows[0]), len(rows))


class Teacher:
    def __init__(self, embedding: Matrix, head: Matrix, examples: Examples) -> None:
        self._embedding, self._head, self._examples = embedding, head, examples
        self.vocab_size = head.outputs
        self._likely: dict[Part, np.ndarray] = {}

    def piece(self, part: Part) -> Piece:
        start = max(0, part.first - CONTEXT_ROWS)
        end = part.first + part.chains + DEPTH
        tokens, states = self._examples.read(part.example, slice(start, min(end, part.example.rows)))
        # Past the example's end its last row is repeated, and `is_within_text` leaves those drafts out.
        padded = np.minimum(np.arange(end - start), len(tokens) - 1)
        return Piece(
            embedded=self._embedding.rows(mx.array(tokens[padded])).astype(mx.float32),
            states=mx.array(states[padded]).astype(mx.float32),
            position=part.example.position + start,
            context=part.first - start,
            chains=part.chains,
        )

    def logits(self, states: mx.array) -> mx.array:
        return self._head(states).astype(mx.float32)

    def head_rows(self, tokens: np.ndarray) -> mx.array:
        return self._head.rows(mx.array(tokens)).astype(mx.float32)

    def likely_tokens(self, part: Part, piece: Piece) -> np.ndarray:
        """Those that the trunk ranks among its first few, at any row that the part's chains predict."""
        if part not in self._likely:
            logits = self.logits(piece.predicted_states)
            self._likely[part] = np.unique(np.array(largest(logits, LIKELY_TOKENS)))
        return self._likely[part]
