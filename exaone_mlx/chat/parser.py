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
        self.tokenizer, self.tools, self.stop = tokenizer, tools, stop
        self.thinking, self.one_call = thinking, one_call
        self.exact_answer, self.calls_only, self.limited_by_context = exact_answer, calls_only, limited_by_context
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
        if self._to_skip:
            text, self._to_skip = text[self._to_skip :], max(0, self._to_skip - len(text))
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
        return [(Reasoning if self.thinking else Text)(text)] if text else []
