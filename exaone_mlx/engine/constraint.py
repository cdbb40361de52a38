"""Keeps a reply inside a grammar, drafts included."""

from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from ..errors import require

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Constraint:
    def __init__(self, vocabulary: "LLTokenizer", grammar: str) -> None:
        from llguidance import LLMatcher

        self.size = vocabulary.vocab_size
        self.matcher = LLMatcher(vocabulary, grammar, log_level=0)
        self.advance([])

    def advance(self, tokens: list[int], restart: bool = False) -> None:
        if restart:
            self.matcher.reset()
        self.matcher.consume_tokens(tokens)
        require(not self.matcher.is_error(), f"the reply cannot follow the schema: {self.matcher.get_error()[:300]}")

    def masks(self, drafts: list[int]) -> mx.array:
        """The tokens allowed now and after each draft, [1 + drafts, vocabulary].

        A forbidden draft is never sampled, so the rows after it are never used.
        """
        matcher, rows = self.matcher.deep_copy(), []
        for draft in [*drafts, None]:
            allowed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            rows.append(np.unpackbits(allowed, count=self.size, bitorder="little"))
            if draft is None or not rows[-1][draft] or not matcher.consume_token(draft):
                break
        return mx.array(np.stack(rows + rows[-1:] * (1 + len(drafts) - len(rows))).view(np.bool_))
