"""Log-probabilities as `/v1/completions` spells them: four lists, each with an item for every token."""

import codecs

from ..chat.tokenizer import Tokenizer
from ..config import Json
from ..engine.request import Logprob


class TextOffsets:
    """Where each token begins in a choice's text. The tokens that make up one character all begin where it does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def advance(self, token: int) -> int:
        offset = self._characters
        self._characters += len(self._utf8.decode(self._tokenizer.bytes_of(token)))
        return offset

    def restart_at(self, offset: int) -> None:
        self._utf8.reset()
        self._characters = offset


def columns(logprobs: list[Logprob], tokenizer: Tokenizer, offsets: TextOffsets) -> Json:
    return {
        "tokens": [tokenizer.decode([entry.token]) for entry in logprobs],
        "token_logprobs": [entry.logprob for entry in logprobs],
        "top_logprobs": [_alternatives(entry, tokenizer) for entry in logprobs],
        "text_offset": [offsets.advance(entry.token) for entry in logprobs],
    }


def _alternatives(entry: Logprob, tokenizer: Tokenizer) -> dict[str, float]:
    """The likeliest tokens, and the one that was taken. Parts of characters all read U+FFFD: the likeliest stays."""
    spelled: dict[str, float] = {}
    for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
        spelled.setdefault(tokenizer.decode([token]), logprob)
    return spelled
