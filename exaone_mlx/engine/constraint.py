"""Keeps a reply inside a grammar, drafts included."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, Self

import mlx.core as mx
import numpy as np

from ..errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_REASON_LENGTH = 300
# llguidance recurses through a schema's references, and a thread's usual stack overflows with a SIGSEGV.
# Pages that are never reached cost nothing.
COMPILER_STACK_BYTES = 256 * 2**20
# An optional property takes four of the parser's items, and its default of 2000 fails at 500 of them.
MAX_PARSER_ITEMS = 20_000

_stack_size_lock = threading.Lock()


def compile_matcher(vocabulary: "LLTokenizer", source: str) -> "LLMatcher":
    """Other threads run while llguidance compiles. A grammar that is invalid gives a matcher in its error state."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS, verbose_errors=False)
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:  # the size is a setting of the whole process
            usual = threading.stack_size(COMPILER_STACK_BYTES)
            try:
                matcher = thread.submit(LLMatcher, vocabulary, source, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def first_problem(matcher: "LLMatcher", tokens: list[int]) -> str | None:
    """Why no token could be chosen after `tokens`, if that is so. The matcher is left as it was."""
    trial = matcher.deep_copy()
    if not trial.is_error() and trial.try_consume_tokens(tokens) == len(tokens):
        trial.compute_bitmask()
    return _reason(trial.get_error()) if trial.is_error() else None


class Grammar(str):
    """A grammar's source, with its compiled form. To JSON, and so to the other ranks, it is only the source."""

    matcher: "LLMatcher"

    def __new__(cls, source: str, vocabulary: "LLTokenizer") -> Self:
        grammar = super().__new__(cls, source)
        grammar.matcher = compile_matcher(vocabulary, source)
        return grammar

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class FailedMask(NamedTuple):
    row: int
    error: str


def _reason(error: str) -> str:
    """One line of llguidance's message. The rest quotes the grammar."""
    if error.startswith("NoExtension"):
        return "no value can satisfy it"
    if "oneOf constraints" in error:
        return "a value could match two options of a oneOf; use anyOf"
    if regex_error := re.search(r"^error: (.*)", error, re.MULTILINE):
        return regex_error[1][:MAX_REASON_LENGTH]
    line = error.partition("\n")[0].replace("Unsatisfiable schema", "no value can satisfy it")
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:MAX_REASON_LENGTH]


def _cannot_follow(error: str) -> InputError:
    return InputError(f"the reply cannot follow the schema: {_reason(error)}")


class Constraint:
    def __init__(self, vocabulary: "LLTokenizer", grammar: str) -> None:
        self.size = vocabulary.vocab_size
        if isinstance(grammar, Grammar):
            self.matcher = grammar.matcher.deep_copy()
        else:
            self.matcher = compile_matcher(vocabulary, grammar)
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
