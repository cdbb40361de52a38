"""One reply in the making: the engine's updates go in, events come out."""

import math
import time

import mlx.core as mx

from ..engine.request import NOT_A_NUMBER, Update
from ..errors import ExaoneError, InputError, require
from .events import Done, Event, Progress, Reasoning, Result, Stats, Text, ToolCall
from .parser import Parser, Piece


class Reply:
    def __init__(self, parser: Parser, prompt_tokens: int) -> None:
        self.parser = parser
        self.result = Result(Stats(prompt_tokens))
        self._pieces: list[Piece] = []
        self._started = time.perf_counter()

    @property
    def done(self) -> bool:
        return bool(self.result.finish_reason)

    def feed(self, update: Update) -> list[Event]:
        result, stats = self.result, self.result.stats
        events: list[Event] = []
        if not result.tokens:
            stats.cached_tokens = update.cached
            stats.time_to_first_token = update.time - self._started
            events.append(Progress(update.prefilled, stats.prompt_tokens, update.cached))
        require(not any(math.isnan(entry.logprob) for entry in update.prompt_logprobs), NOT_A_NUMBER, ExaoneError)
        result.prompt_logprobs += update.prompt_logprobs

        pieces = self._take_tokens(update)
        reason = "stop" if self.parser.ended else update.finish_reason
        if reason:
            pieces += self.parser.finish(cut=reason != "stop")
        pieces = _merged(pieces)
        self._pieces += pieces
        events += pieces
        if reason:
            events.append(self._finish(reason, update.time))
        return events

    def _take_tokens(self, update: Update) -> list[Piece]:
        """Those after a stop string are no part of the reply, though the engine has made them."""
        result, stats, parser = self.result, self.result.stats, self.parser
        pieces: list[Piece] = []
        taken = 0
        for token in update.tokens:
            if parser.thinking:
                stats.reasoning_tokens += 1
            pieces += parser.feed(token)
            taken += 1
            if parser.ended:
                break
        result.tokens += update.tokens[:taken]
        result.logprobs += update.logprobs[:taken]
        stats.generated_tokens += taken
        stats.count_drafts(update.drafted, min(update.accepted, taken))
        return pieces

    def _finish(self, reason: str, now: float) -> Done:
        result, stats = self.result, self.result.stats
        result.text = "".join(piece.text for piece in self._pieces if isinstance(piece, Text))
        result.reasoning = "".join(piece.text for piece in self._pieces if isinstance(piece, Reasoning))
        result.tool_calls = [piece for piece in self._pieces if isinstance(piece, ToolCall)]
        result.finish_reason = self._checked_stop() if reason == "stop" else reason
        result.stop_string = self.parser.stopped_by
        result.context_full = reason == "length" and self.parser.limited_by_context
        stats.peak_memory = mx.get_peak_memory()
        stats.total_time = now - self._started
        stats.prompt_tokens_per_second = (stats.prompt_tokens - stats.cached_tokens) / stats.time_to_first_token
        if decoding_time := stats.total_time - stats.time_to_first_token:
            decoded = len(result.tokens) - 1  # the first token comes from the prefill
            stats.tokens_per_second = decoded / decoding_time
        return Done(result)

    def _checked_stop(self) -> str:
        """A reply that was held to a format or to a call ends with "stop" only if it is one."""
        parser = self.parser
        if self.result.tool_calls:
            return "tool_calls"
        # A grammar cannot rule out all that the parser refuses, such as 1e999 or a repeated key.
        if parser.enforced and parser.lost_a_call:
            raise InputError("the reply cannot follow the schema: its call has no one reading")
        if parser.exact_answer and parser.stopped_by is not None:
            return "length"
        return "stop"


def _merged(pieces: list[Piece]) -> list[Piece]:
    merged: list[Piece] = []
    for piece in pieces:
        last = merged[-1] if merged else None
        if isinstance(last, Reasoning | Text) and isinstance(piece, Reasoning | Text) and last.type == piece.type:
            merged[-1] = type(piece)(last.text + piece.text)
        else:
            merged.append(piece)
    return merged
