"""Text to tokens and back. Control tokens come only from markup, never from a user's text."""

import logging
import re
import secrets
import shlex
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import tokenizers

from ..checkpoint.files import Files
from ..errors import CheckpointError, InputError, require

if TYPE_CHECKING:
    from llguidance import LLTokenizer

log = logging.getLogger(__name__)
THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
AFTER_REASONING = "\n\n"  # between END_THINK and the answer
TURN_MARKS = ("<|system|>", "<|user|>", "<|tool|>", THINK)
COUNTING_CHARACTERS = 2**17
TAG = re.compile(r"<\S+>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


def valid_unicode(text: str) -> str:
    """Half of a surrogate pair, which JavaScript leaves where it cuts an emoji in two, becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode: {error.reason} at character {error.start}") from None


def _read_bpe(files: Files) -> tokenizers.Tokenizer:
    source = files.read_bytes("tokenizer.json")
    try:
        bpe = tokenizers.Tokenizer.from_str(source.decode("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{files.name}/tokenizer.json is damaged: {error}") from None
    byte_level = isinstance(bpe.decoder, tokenizers.decoders.ByteLevel)
    require(byte_level, "only byte-level tokenizers are implemented", CheckpointError)
    _warn_if_rewritten(files, bpe)
    bpe.no_truncation()
    bpe.no_padding()
    bpe.post_processor = None  # it adds no token here, but it might trim a token's space from its offsets
    return bpe


def _warn_if_rewritten(files: Files, bpe: tokenizers.Tokenizer) -> None:
    """mlx-lm saves the tokenizer through transformers, whose GPT2Tokenizer keeps only the vocabulary and merges."""
    has_gpt2s_steps = bpe.normalizer is None and isinstance(bpe.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
    if not has_gpt2s_steps or "quantization" not in files.raw_config:
        return
    if files.read_json("tokenizer_config.json", optional=True).get("tokenizer_class") == "GPT2Tokenizer":
        log.warning(
            "The tokenizer of %s lost K-EXAONE's normalizer and split pattern when mlx-lm converted it, so text is "
            "split otherwise than in training, and replies may be worse. Replace its tokenizer.json with the "
            "original's: `hf download ORIGINAL_ID tokenizer.json --local-dir %s`",
            files.name,
            shlex.quote(files.name),
        )


def _stop_tokens(files: Files, control: dict[str, int]) -> frozenset[int]:
    tokens = [control.get("<|endofturn|>")]
    for settings in (files.read_json("generation_config.json", optional=True), files.raw_config):
        given = settings.get("eos_token_id")
        tokens += given if isinstance(given, list) else [given]
    return frozenset(token for token in tokens if token is not None)


class Tokenizer:
    def __init__(self, files: Files) -> None:
        self._bpe = _read_bpe(files)
        added = self._bpe.get_added_tokens_decoder()
        self._added = {id: token.content for id, token in added.items()}
        self.control = {
            token.content: id for id, token in added.items() if token.special or TAG.fullmatch(token.content)
        }

        # The library takes every control token for plain text. Only `_encode` finds them, by `_markup`.
        self._bpe.add_special_tokens(list(self.control))
        self._bpe.encode_special_tokens = True
        marks = sorted((text for text in self.control if not text[0].isalnum()), key=len, reverse=True)
        any_mark = "|".join(map(re.escape, marks)) or "(?!)"  # with no marks, a pattern that never matches
        self._markup = re.compile(f"({any_mark})")
        self._openers = {mark[0] for mark in marks}
        self._shield = f"x{secrets.token_hex(6)}"

        self.vocab_size = files.config.vocab_size
        self.stop_tokens = _stop_tokens(files, self.control)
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

    def encode_text(self, text: str) -> list[int]:
        """As `encode`, but a control token's spelling stays text."""
        return self._encode(self.shield(text))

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

    def offsets(self, markup: str) -> list[int]:
        """Where each token of `encode(markup)` begins in `markup`, which may be longer than its NFC form."""
        pieces = self._markup.split(markup)
        starts = list(accumulate(map(len, pieces), initial=0))
        offsets = []
        for i, encoded in enumerate(self._bpe.encode_batch(pieces[::2], add_special_tokens=False)):
            offsets += [starts[2 * i] + start for start, _ in encoded.offsets]
            offsets.append(starts[2 * i + 1])  # of the control token that follows this text
        return offsets[:-1]  # none follows the last text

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
