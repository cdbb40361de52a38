"""Drafts by copying: finds where the text's ending occurred before, and proposes what followed."""

from .request import MAX_DRAFTS

MATCH_LENGTHS = (3, 6, 12, 24)


class Lookup:
    def __init__(self, tokens: list[int]) -> None:
        self._text = ""  # one character for each token, so that str.rfind does the searching
        self.extend(tokens)

    def extend(self, tokens: list[int]) -> None:
        text = self._text = self._text + "".join(map(chr, tokens))
        self.matched, end = 0, len(text) - 1
        for length in MATCH_LENGTHS:
            found = text.rfind(text[-length:], 0, end)
            if found < 0:
                break
            self.matched, end = length, found + length
        following = text[end : end + MAX_DRAFTS] if self.matched else ""
        # A match that lies close behind means a short cycle, which goes on repeating.
        self.proposal = [ord(token) for token in (following * MAX_DRAFTS)[:MAX_DRAFTS]]
