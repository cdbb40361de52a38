"""Keeps a reply inside a grammar, drafts included."""

from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import InputError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_REASON_LENGTH = 300


class FailedMask(NamedTuple):
    row: int
    error: str


def _cannot_follow(error: str) -> InputError:
    reason = error.partition("\n")[0][:MAX_REASON_LENGTH]  # the rest is a dump of the matcher, with the reply's text
    if reason.startswith("NoExtension"):
        reason = "no value can satisfy it"
    return InputError(f"the reply cannot follow the schema: {reason}")


class Constraint:
    def __init__(self, vocabulary: "LLTokenizer", grammar: str) -> None:
        from llguidance import LLMatcher

        self.size = vocabulary.vocab_size
        self.matcher = LLMatcher(vocabulary, grammar, log_level=0)
        self._space = vocabulary.tokenize_str(" ")[0]
        self._failed: FailedMask | None = None  # among the rows of the last `masks`
        self.advance([])

    def advance(self, tokens: list[int], restart: bool = False) -> None:
        """Take the tokens that were sampled under the last `masks`. Raises if the grammar could not be enforced."""
        if restart:
            self.matcher.reset()
        elif self._failed and self._failed.row < len(tokens):
            raise _cannot_follow(self._failed.error)
        self.matcher.consume_tokens(tokens)
        if self.matcher.is_error():
            raise _cannot_follow(self.matcher.get_error())

    def masks(self, drafts: list[int]) -> mx.array:
        """The tokens allowed now and after each draft, [1 + drafts, vocabulary].

        This runs inside a pass that other requests share, so it never raises: `advance` reports a failure,
        and only if the reply reaches that row.
        """
        matcher = self.matcher.deep_copy()
        rows = np.zeros((1 + len(drafts), self.size), np.bool_)
        # Rows that get no mask allow only a space. A failed matcher allows only the end of the turn, which
        # would pass for a finished reply.
        rows[:, self._space] = True
        self._failed = None
        for row, draft in enumerate([*drafts, None]):
            allowed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():
                self._failed = FailedMask(row, matcher.get_error())
                break
            rows[row] = np.unpackbits(allowed, count=self.size, bitorder="little")
            if draft is None or not rows[row, draft]:
                break  # a forbidden draft is never sampled, so the rows after it are never used
            matcher.consume_token(draft)
        return mx.array(rows)
