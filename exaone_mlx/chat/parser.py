"""Splits a reply's tokens into reasoning, text and tool calls as they arrive. calls.py says what a call is."""

import codecs

from ..config import Json
from .calls import BODY_STARTS, CLOSE, OPEN, calls_may_follow, is_closed, read_calls, unmarked
from .events import Reasoning, Text, ToolCall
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
        # Marked text: what came before any calls, and what will be calls if the turn ends after it.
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
