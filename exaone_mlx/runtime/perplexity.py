"""Scores a text of any length, in windows that each fit the context."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import ExaoneError, check_number, require
from .events import Stream
from .loaded import LoadedModel

TOKENS_AT_ONCE = 2**14  # short windows are submitted together, so that they share passes


@dataclass(frozen=True)
class Score:
    """How likely the model finds a text. Nothing comes before the first token, so it has no log-probability."""

    tokens: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)  # natural logarithms, of `tokens[1:]`
    logprob: float  # their sum
    perplexity: float
    window: int
    stride: int


class Window(NamedTuple):
    start: int
    first_new: int  # the tokens before this were scored in an earlier window, and are only context here
    end: int

    @property
    def overlap(self) -> int:
        """How many of its log-probabilities an earlier window has given. Its first token has none."""
        return self.first_new - self.start - 1


def windows_over(length: int, window: int, stride: int) -> Iterator[Window]:
    """Each token but the first is new in exactly one. The last window reaches back, so that it is as long as any."""
    end = min(window, length)
    yield Window(0, 1, end)
    while end < length:
        first_new, end = end, min(end + stride, length)
        yield Window(end - window, first_new, end)


def score(
    llm: LoadedModel,
    text: object,
    window: int | None,
    stride: int | None,
    progress: Callable[[int, int], object] | None,
) -> Score:
    window = llm.context_length if window is None else window
    check_number("window", window, 2, llm.context_length, whole=True)
    stride = window // 2 if stride is None else stride
    check_number("stride", stride, 1, window, whole=True)
    stride = min(stride, window - 1)  # a window's first token is only context
    tokens = llm.prompter.tokens_to_score(text)
    require(len(tokens) > 1, "scoring needs at least two tokens, since the first has no log-probability")

    windows = list(windows_over(len(tokens), window, stride))
    at_once = max(1, TOKENS_AT_ONCE // window)
    logprobs: list[float] = []

    def report(scored: int) -> None:
        if progress:
            progress(len(logprobs) + scored, len(tokens) - 1)

    for first in range(0, len(windows), at_once):
        logprobs += _score_together(llm, tokens, windows[first : first + at_once], report)
    total = math.fsum(logprobs)
    return Score(tokens, logprobs, total, _perplexity(total / len(logprobs)), window, stride)


def _score_together(
    llm: LoadedModel, tokens: list[int], windows: list[Window], report: Callable[[int], None]
) -> list[float]:
    stream = Stream(llm, [llm.prompter.prepare_scoring(tokens[window.start : window.end]) for window in windows])
    results = {window: job.reply.result for window, job in zip(windows, stream.jobs, strict=True)}
    with closing(stream):
        for _ in stream:
            report(sum(max(0, len(result.prompt_logprobs) - window.overlap) for window, result in results.items()))

    logprobs = []
    for window, result in results.items():
        if result.finish_reason == "cancelled":
            raise ExaoneError("the model was closed before the text had been scored")
        logprobs += [entry.logprob for entry in result.prompt_logprobs[window.overlap :]]
    return logprobs


def _perplexity(mean_logprob: float) -> float:
    try:
        return math.exp(-mean_logprob)
    except OverflowError:  # only a broken model is that bad
        return math.inf
