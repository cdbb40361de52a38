"""Text to tokens and back. Control tokens come only from markup, never from a user's text."""

import re
import secrets
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import tokenizers

from ..checkpoint.files import Files
from ..errors import CheckpointError, InputError, require

if TYPE_CHECKING:
    from llguidance import LLTokenizer

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
AFTER_REASONING = "\n\n"  # between END_THINK and the answer
TURN_MARKS = ("<|system|>", "<|user|>", "<|tool|>", THINK)
COUNTING_CHARACTERS = 2**17

# Byte-level BPE spells each byte as one printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {
    chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def valid_unicode(text: str) -> str:
    """Half of a surrogate pair, which JavaScript leaves where it cuts an emoji in two, becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode: {error.reason} at character {error.start}") from None


class Tokenizer:
    def __init__(self, files: Files) -> None:
        source = files.read_bytes("tokenizer.json")
        try:
            self._bpe = tokenizers.Tokenizer.from_str(source.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{files.name}/tokenizer.json is damaged: {error}") from None
        byte_level = isinstance(self._bpe.decoder, tokenizers.decoders.ByteLevel)
        require(byte_level, "only byte-level tokenizers are implemented", CheckpointError)
        added = self._bpe.get_added_tokens_decoder()
        self._added = {id: token.content for id, token in added.items()}
        self.control = {t.content: id for id, t in added.items() if t.special or re.fullmatch(r"<\S+>", t.content)}
        self._bpe.add_special_tokens(list(self.control))
        self._bpe.encode_special_tokens = True
        self._bpe.no_truncation()
        self._bpe.no_padding()
        markup = sorted((text for text in self.control if not text[0].isalnum()), key=len, reverse=True)
        self._markup = re.compile(f"({'|'.join(map(re.escape, markup)) or '(?!)'})")
        self._openers = {text[0] for text in markup}
        self._shield = f"x{secrets.token_hex(6)}"

        self.vocab_size = files.config.vocab_size
        generation = files.read_json("generation_config.json", optional=True)
        ends = [generation.get("eos_token_id"), files.raw_config.get("eos_token_id"), self.control.get("<|endofturn|>")]
        self.stop_tokens = frozenset(
            id for end in ends for id in (end if isinstance(end, list) else [end]) if id is not None
        )
        self.boundaries = frozenset(self.control[mark] for mark in TURN_MARKS if mark in self.control)

    def shield(self, value: Any) -> Any:
        """Mark every string in `value` so that `encode` finds no control token in it, whatever surrounds it."""
        if isinstance(value, str):
            value = valid_unicode(value)
            for opener in self._openers:
                value = value.replace(opener, opener + self._shield)
        elif isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            return [self.shield(item) for item in value]
        return value

    def encode(self, markup: str) -> list[int]:
        _require_unicode(markup)
        return self._encode(markup)

    def running_counts(self, markup: str) -> Iterator[int]:
        """Roughly how many tokens a long text has so far, part by part. A short text gives nothing.

        Tokenizing takes some hundred bytes a character, so a caller can refuse a huge text without paying that.
        """
        if len(markup) <= 4 * COUNTING_CHARACTERS:
            return
        _require_unicode(markup)
        count = start = 0
        while start < len(markup):
            end = start + COUNTING_CHARACTERS
            # Never cut at a shield: its characters would be counted.
            shield = markup.find(self._shield, end - len(self._shield), end + len(self._shield))
            if shield >= 0:
                end = shield + len(self._shield)
            count += len(self._encode(markup[start:end]))
            start = end
            yield count

    def _encode(self, markup: str) -> list[int]:
        pieces = self._markup.split(markup)  # text, then a control token and text in turn
        texts = [text.replace(self._shield, "") for text in pieces[::2]]
        # Unlike `encode`, the batch form lets other threads run.
        first, *others = self._bpe.encode_batch_fast(texts, add_special_tokens=False)
        tokens: list[int] = first.ids
        for mark, encoded in zip(pieces[1::2], others, strict=True):
            tokens += [self.control[mark], *encoded.ids]
        return tokens

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        return bytes(_BYTE_OF[character] for character in self._bpe.id_to_token(token) or "")

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    @cached_property
    def grammar_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer(self._bpe.to_str(), n_vocab=self.vocab_size, eos_token=sorted(self.stop_tokens))
