"""Drafts by copying: finds where the text's ending occurred before, and proposes what followed."""

from collections import defaultdict
from typing import NamedTuple

from .request import MAX_DRAFTS

SEARCH_LENGTHS = (3, 6, 12, 24)
PASSAGE = 12  # a match this long is no coincidence, and where it breaks the copying is likely to resume
EDIT_TOKENS = 32  # the longest insertion or deletion that is followed


class Match(NamedTuple):
    """The text's last `length` tokens are also the ones before `end`."""

    end: int
    length: int
    resumed: bool = False  # it takes a passage up again, just after an edit

    @property
    def evidence(self) -> int:
        return self.length + 2 * self.resumed


class Lookup:
    def __init__(self, tokens: list[int]) -> None:
        self._text = ""  # one character for each token, so that str.rfind does the searching
        self._edit: tuple[int, int] | None = None  # where a passage and its copy last differed
        self.match: Match | None = None
        self.extend(tokens)

    def extend(self, tokens: list[int]) -> None:
        start = len(self._text)
        text = self._text = self._text + "".join(map(chr, tokens))
        match = self.match
        for position in range(start, len(text)):
            if not match:
                break
            if text[match.end] == text[position]:
                match = Match(match.end + 1, match.length + 1, match.resumed)
            else:
                self._edit = (match.end, position) if match.evidence >= PASSAGE else self._edit
                match = None
        if not match or match.length < SEARCH_LENGTHS[-1]:
            found = filter(None, (match, self._after_edit(), self._longest()))
            match = max(found, key=lambda match: match.evidence, default=None)
        self.match = match
        following = text[match.end : match.end + MAX_DRAFTS] if match else ""
        # A match that lies close behind means a short cycle, which goes on repeating.
        self.proposal = [ord(token) for token in (following * MAX_DRAFTS)[:MAX_DRAFTS]]

    def _longest(self) -> Match | None:
        text, match = self._text, None
        for length in SEARCH_LENGTHS:
            found = text.rfind(text[-length:], 0, match.end if match else -1)
            if found < 0:
                break
            match = Match(found + length, length)
        return match

    def _after_edit(self) -> Match | None:
        if not self._edit:
            return None
        text, (source, position) = self._text, self._edit
        written = len(text) - position
        if written > EDIT_TOKENS:
            return None
        for length in range(min(written, 3), 0, -1):
            found = text.find(text[-length:], source, min(source + EDIT_TOKENS, position))
            if found >= 0:
                return Match(found + length, length, resumed=True)
        return Match(source + 1, 0, resumed=True) if written == 1 else None  # one token for another


class CopyOdds:
    """How likely a copy is to go on for one more token, by the evidence behind it.

    In edited code the chance of a break falls about as 1 / evidence. Each doubling of the evidence
    learns its own factor on that, from the breaks seen and the breaks expected.
    """

    def __init__(self) -> None:
        self._breaks: dict[int, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))

    def chance(self, evidence: int) -> float:
        tier, usual = self._usual(evidence)
        seen, expected = self._breaks[tier]
        return max(0.05, 1 - usual * (seen + 2) / (expected + 2))

    def add(self, evidence: int, hit: bool) -> None:
        tier, usual = self._usual(evidence)
        (seen, expected), memory = self._breaks[tier], 1 - usual / 50
        self._breaks[tier] = (memory * seen + (not hit), memory * expected + usual)

    @staticmethod
    def _usual(evidence: int) -> tuple[int, float]:
        return min(7, evidence.bit_length()), 1.3 / evidence
