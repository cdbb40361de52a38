"""Splits a reply's tokens into reasoning, text and tool calls as they arrive."""

import codecs

from ..config import Json
from .calls import ends_call, parse_call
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
        continuing: bool = False,  # the reply carries on from the caller's text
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
        self.calls_only = calls_only
        self.limited_by_context = limited_by_context
        self.ended = False  # by a stop string, or by the only call allowed
        self.stopped_by: str | None = None
        self.lost_a_call = False  # one did not parse, and became text
        tags = [THINK, END_THINK] if chat else []
        if tools:
            tags += [CALL, END_CALL]
        self._tags = {tokenizer.control[tag]: tag for tag in tags if tag in tokenizer.control}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._call: list[str] | None = None
        self._held = ""  # may yet turn out to be a stop string, or padding before a tag
        self._after_tag = thinking and not continuing  # the padding after a tag is dropped
        self._to_skip = 0  # characters of padding before an exact answer
        self._first = not continuing

    def feed(self, token: int) -> list[Piece]:
        first, self._first = self._first, False
        if token in self.tokenizer.stop_tokens:
            return []
        tag = self._tags.get(token)
        if tag is None:
            return self.text(self._utf8.decode(self.tokenizer.bytes_of(token)))
        self._utf8.reset()
        if self._call is not None:
            return self._tag_in_call(tag, "".join(self._call))
        if tag != THINK or first:
            return self._open_section(tag)
        return self.text(tag)

    def _tag_in_call(self, tag: str, body: str) -> list[Piece]:
        if tag == THINK or not ends_call(body, tag):
            return self.text(tag)
        pieces = self._end_call(parse_call(body, self.tools, closed=tag == END_CALL))
        if tag == END_CALL or self.ended:
            return pieces
        return pieces + self._open_section(tag)

    def _open_section(self, tag: str) -> list[Piece]:
        """Begin the reasoning, the answer or a call. A tag that closes nothing is text."""
        if tag == END_CALL or (tag == END_THINK and not self.thinking):
            return self.text(tag)
        pieces = self._wrap(self._held.rstrip())
        self._held, self._after_tag = "", True
        if tag == CALL:
            self._call = []
        else:
            self.thinking = tag == THINK
        if tag == END_THINK and self.exact_answer:
            self._after_tag, self._to_skip = False, len(AFTER_REASONING)
        return pieces

    def text(self, text: str) -> list[Piece]:
        if self._call is not None:
            self._call.append(text)
            return []
        text = self._held + self._without_padding(text)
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

    def finish(self, cut: bool = False) -> list[Piece]:
        """`cut` says that the model had not ended its turn. The bytes of an unfinished character are dropped."""
        pieces: list[Piece] = []
        if self._call is not None:
            body = "".join(self._call)
            pieces = self._end_call(None if cut else parse_call(body, self.tools, closed=False))
        return pieces + self._wrap(self._held.rstrip() if self.thinking else self._held)

    def _end_call(self, call: ToolCall | None) -> list[Piece]:
        body, self._call = "".join(self._call or []), None
        if call:
            self.ended = self.one_call
            return [call]
        self.lost_a_call = True
        return self.text(body.replace(END_CALL, ""))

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
