"""Splits a reply's tokens into reasoning, text and tool calls as they arrive."""

import codecs

from ..config import Json
from .calls import inside_value, parse_call
from .events import Reasoning, Text, ToolCall
from .tokenizer import CALL, END_CALL, END_THINK, THINK, Tokenizer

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
        continuing: bool = False,
        limited_by_context: bool = False,
    ) -> None:
        self.limited_by_context = limited_by_context  # the context leaves less room than max_tokens
        self.tokenizer, self.tools, self.stop = tokenizer, tools, stop
        self.thinking, self.one_call = thinking, one_call
        self.ended = False  # by a stop string, or by the only call allowed
        self.stopped_by: str | None = None
        tags = [THINK, END_THINK] * chat + [CALL, END_CALL] * bool(tools)
        self._tags = {tokenizer.control[tag]: tag for tag in tags if tag in tokenizer.control}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._call: list[str] | None = None
        self._held = ""  # may yet turn out to be a stop string, or padding before a tag
        self._after_tag = thinking and not continuing
        self._first = not continuing

    def feed(self, token: int) -> list[Piece]:
        first, self._first = self._first, False
        if token in self.tokenizer.stop_tokens:
            return []
        tag = self._tags.get(token)
        if tag is None:
            return self.text(self._utf8.decode(self.tokenizer.bytes_of(token)))
        if self._call is not None:
            if tag in (THINK, CALL) or inside_value("".join(self._call)):
                return self.text(tag)
            return self._end_call() + (self.feed(token) if tag == END_THINK else [])
        if tag == CALL or (tag == END_THINK and self.thinking) or (tag == THINK and first):
            self._utf8.reset()
            pieces = self._wrap(self._held.rstrip())
            self._held, self._after_tag = "", True
            if tag == CALL:
                self._call = []
            else:
                self.thinking = tag == THINK
            return pieces
        return self.text(tag)

    def text(self, text: str) -> list[Piece]:
        if self._call is not None:
            self._call.append(text)
            return []
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        text = self._held + text
        stops = [] if self.thinking else self.stop
        if found := [(text.find(stop) + len(stop), -len(stop), stop) for stop in stops if stop in text]:
            end, _, self.stopped_by = min(found)
            self._held, self.ended = "", True
            return self._wrap(text[: end - len(self.stopped_by)])
        safe = len(text.rstrip()) if self.thinking or self.tools else len(text)
        for stop in stops:
            starts = range(max(0, len(text) - len(stop) + 1), safe)
            safe = next((start for start in starts if stop.startswith(text[start:])), safe)
        self._held = text[safe:]
        return self._wrap(text[:safe])

    def finish(self) -> list[Piece]:
        """The bytes of an unfinished character are dropped."""
        pieces = self._end_call() if self._call is not None else []
        return pieces + self._wrap(self._held.rstrip() if self.thinking else self._held)

    def _end_call(self) -> list[Piece]:
        body, self._call = "".join(self._call or []), None
        if call := parse_call(body, self.tools):
            self.ended = self.one_call
            return [call]
        return self.text(body.replace(END_CALL, ""))

    def _wrap(self, text: str) -> list[Piece]:
        return [(Reasoning if self.thinking else Text)(text)] if text else []
