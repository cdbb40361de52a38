"""Splits a reply's tokens into reasoning, text and tool calls as they arrive. calls.py says what a call is."""

import codecs
import math
import time

import mlx.core as mx

from ..config import Json
from ..engine.request import NOT_A_NUMBER, Update
from ..errors import ExaoneError, InputError, require
from .calls import BODY_STARTS, CLOSE, OPEN, calls_may_follow, is_closed, read_calls, unmarked
from .events import Done, Event, Progress, Reasoning, Result, Stats, Text, ToolCall
from .tokenizer import AFTER_REASONING, CALL, END_CALL, END_THINK, THINK, Tokenizer

Piece = Reasoning | Text | ToolCall


class Parser:
    """Only control tokens are tags: one that the model spells out in ordinary tokens is text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: bool,
        thinking: bool,
        tools: list[Json],
        stop: list[str],
        one_call: bool = False,
        begun: str = "",  # the caller's text that the reply carries on from
        exact_answer: bool = False,  # the answer is held to a format, so its spaces count
        calls_only: bool = False,  # a call is forced
        limited_by_context: bool = False,  # the context leaves less room than max_tokens
    ) -> None:
        self.tokenizer = tokenizer
        self.thinking = thinking
        self.tools = tools
        self.stop = stop
        self.one_call = one_call
        self.exact_answer = exact_answer
        self.enforced = exact_answer or calls_only  # a grammar lets no text stand beside a call
        self.limited_by_context = limited_by_context
        self.ended = False  # by a stop string, or by the only call allowed
        self.stopped_by: str | None = None
        self.lost_a_call = False  # the turn ended in something that began as a call, and is not one

        tags = {THINK: THINK, END_THINK: END_THINK} if chat else {}
        if tools:
            tags |= {CALL: OPEN, END_CALL: CLOSE}
        self._tags = {tokenizer.control[tag]: mark for tag, mark in tags.items() if tag in tokenizer.control}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._first = not begun
        # Marked text. The tail is the text from an opening tag on, which becomes calls if the turn ends after it.
        self._reasoning, self._answer = ([begun], []) if thinking else ([], [begun])
        self._tail: list[str] = []
        self._tail_has_body = self._tail_ends_in_tag = False
        self._held = ""  # may yet turn out to be a stop string, or padding before a tag
        self._after_tag = thinking and not begun  # the padding after a tag is dropped
        self._to_skip = 0  # characters of padding before an exact answer

    def feed(self, token: int) -> list[Piece]:
        first, self._first = self._first, False
        if token in self.tokenizer.stop_tokens:
            return []
        tag = self._tags.get(token)
        if tag is None:
            return self._take(self._utf8.decode(self.tokenizer.bytes_of(token)))
        self._utf8.reset()
        if tag == THINK and first:
            self.thinking = self._after_tag = True
            return []
        if tag == END_THINK and self.thinking:
            return self._end_reasoning()
        return self._take(tag)

    def finish(self, cut: bool = False) -> list[Piece]:
        """`cut` says that the model had not ended its turn. The bytes of an unfinished character are dropped."""
        pieces: list[Piece] = []
        if self._tail and not cut:
            calls = read_calls("".join(self._tail), self.tools)
            answer = None if self.thinking else "".join(self._answer)
            if calls and calls_may_follow("".join(self._reasoning), answer):
                return [*self._wrap(self._held.rstrip()), *(calls[:1] if self.one_call else calls)]
            self.lost_a_call = True
            if self.thinking:  # the engine let the turn end for a call, so this is all the answer there is
                pieces = self._wrap(self._held.rstrip())
                self._held, self.thinking = "", False
        pieces += self._release_tail()
        return pieces + self._wrap(self._held.rstrip() if self.thinking else self._held)

    def _end_reasoning(self) -> list[Piece]:
        pieces = self._release_tail() + self._wrap(self._held.rstrip())
        self._held, self.thinking = "", False
        if self.exact_answer:
            self._after_tag, self._to_skip = False, len(AFTER_REASONING)
        else:
            self._after_tag = True
        return pieces

    def _take(self, text: str) -> list[Piece]:
        """Text from an opening tag on is kept back, until the turn ends or the text proves not to be calls."""
        pieces = self._release_tail() if self._tail and self._ends_tail(text) else []
        if self.ended:
            return pieces
        if not self._tail and text != OPEN:
            return pieces + self._emit(text)
        self._tail.append(text)
        if text.strip():
            self._tail_ends_in_tag = text == CLOSE
        if self.enforced and text == CLOSE and (calls := read_calls("".join(self._tail), self.tools)):
            self._tail, self._tail_has_body = [], False
            self._held, self._after_tag, self.ended = "", True, self.one_call
            return [*pieces, *calls]
        return pieces

    def _ends_tail(self, text: str) -> bool:
        """Whether `text` shows that the tail cannot be the reply's last calls."""
        if not text.strip():
            return False
        if not self._tail_has_body:
            body = ("".join(self._tail[1:]) + text).lstrip()
            self._tail_has_body = body.startswith(BODY_STARTS)
            return not self._tail_has_body and not any(start.startswith(body) for start in BODY_STARTS)
        return self._tail_ends_in_tag and text != OPEN and is_closed("".join(self._tail))

    def _release_tail(self) -> list[Piece]:
        tail, self._tail, self._tail_has_body = "".join(self._tail), [], False
        return self._emit(tail) if tail else []

    def _emit(self, marked: str) -> list[Piece]:
        marked = self._without_padding(marked)
        (self._reasoning if self.thinking else self._answer).append(marked)
        text = self._held + unmarked(marked)
        stops = [] if self.thinking else self.stop
        if stop := _first_completed(stops, text):
            self._held, self.ended, self.stopped_by = "", True, stop
            return self._wrap(text[: text.index(stop)])

        # Hold back what may prove to be the padding before a tag, or the start of a stop string.
        tag_may_follow = self.thinking or self.tools
        safe = len(text.rstrip()) if tag_may_follow else len(text)
        for stop in stops:
            safe = min(safe, _start_of_partial(stop, text))
        self._held = text[safe:]
        return self._wrap(text[:safe])

    def _without_padding(self, text: str) -> str:
        """Drops the blanks that the template puts after a tag."""
        skipped = min(self._to_skip, len(text))
        self._to_skip -= skipped
        text = text[skipped:]
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text

    def _wrap(self, text: str) -> list[Piece]:
        if not text:
            return []
        return [Reasoning(text) if self.thinking else Text(text)]


def _first_completed(stops: list[str], text: str) -> str | None:
    """The stop string that ends first in `text`. Of two that end together, the longer."""
    found = [stop for stop in stops if stop in text]
    return min(found, key=lambda stop: (text.index(stop) + len(stop), -len(stop)), default=None)


def _start_of_partial(stop: str, text: str) -> int:
    """Where `text` ends in a beginning of `stop`, or else its length."""
    for start in range(max(0, len(text) - len(stop) + 1), len(text)):
        if stop.startswith(text[start:]):
            return start
    return len(text)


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

        result.loop_ended = update.loop_ended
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
        """Tokens after a stop string are no part of the reply, though the engine has made them."""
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
