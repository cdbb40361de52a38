"""Finds where a text's ending occurred before, and follows that passage as the text grows."""

from os.path import commonprefix
from typing import NamedTuple

from ..request import MAX_DRAFTS

SEARCH_LENGTHS = (1, 2, 3, 6, 12, 24)
PASSAGE = 12  # a match this long is no coincidence, and where it breaks the copying is likely to resume
EDIT_TOKENS = 32  # the longest insertion or deletion that is followed
RESUME_TOKENS = 3  # the most that are compared to find where a copy resumes
RESUME_EVIDENCE = 2  # taking a passage up again counts as this many more matching tokens
RIVALS = 3  # how many other occurrences of the ending are compared with a match


class Repeat(NamedTuple):
    """The text's last `length` tokens are also the ones before `end`."""

    end: int
    length: int
    resumed: bool = False  # it takes a passage up again, just after an edit

    @property
    def evidence(self) -> int:
        return self.length + RESUME_EVIDENCE if self.resumed else self.length


class Edit(NamedTuple):
    """Where a passage and its copy last differed."""

    in_passage: int
    in_copy: int


class Lookup:
    def __init__(self, tokens: list[int], sources: str = "") -> None:
        """`sources` is searched as if it came before the tokens."""
        self._text = sources  # one character for each token, so that str.rfind does the searching
        self._edit: Edit | None = None
        self.match: Repeat | None = None
        self.extend(tokens)

    def extend(self, tokens: list[int]) -> None:
        start = len(self._text)
        text = self._text = self._text + "".join(map(chr, tokens))
        match = self.match
        for position in range(start, len(text)):
            if not match:
                break
            if text[match.end] == text[position]:
                match = Repeat(match.end + 1, match.length + 1, match.resumed)
            else:
                if match.evidence >= PASSAGE:
                    self._edit = Edit(match.end, position)
                match = None
        if not match or match.length < SEARCH_LENGTHS[-1]:
            found = filter(None, (match, self._after_edit(), self._longest()))
            match = max(found, key=lambda match: match.evidence, default=None)
        self.match = match
        following = text[match.end : match.end + MAX_DRAFTS] if match else ""
        # A match that lies close behind means a short cycle, which goes on repeating.
        self.proposal = [ord(token) for token in (following * MAX_DRAFTS)[:MAX_DRAFTS]]
        self.fork = self._first_fork(match, following) if match else MAX_DRAFTS

    def _first_fork(self, match: Repeat, following: str) -> int:
        """How many of the proposed tokens also follow the ending's other occurrences."""
        text, fork = self._text, MAX_DRAFTS
        ending = text[len(text) - min(match.length, SEARCH_LENGTHS[-1]) :]
        end = len(text)
        for _ in range(RIVALS):
            found = text.rfind(ending, 0, end - 1)
            if found < 0 or not ending:
                break
            end = found + len(ending)
            if end != match.end:
                fork = min(fork, len(commonprefix([following, text[end : end + MAX_DRAFTS]])))
        return fork

    def _longest(self) -> Repeat | None:
        text, match = self._text, None
        for length in SEARCH_LENGTHS:
            # The ending must not match itself, and a longer match cannot lie after the last shorter one.
            end = match.end if match else len(text) - 1
            found = text.rfind(text[-length:], 0, end)
            if found < 0:
                break
            match = Repeat(found + length, length)
        return match

    def _after_edit(self) -> Repeat | None:
        if not self._edit:
            return None
        text, edit = self._text, self._edit
        written = len(text) - edit.in_copy
        if written > EDIT_TOKENS:
            return None
        end = min(edit.in_passage + EDIT_TOKENS, edit.in_copy)
        for length in range(min(written, RESUME_TOKENS), 0, -1):
            found = text.find(text[-length:], edit.in_passage, end)
            if found >= 0:
                return Repeat(found + length, length, resumed=True)
        if written == 1:  # one token in the place of another
            return Repeat(edit.in_passage + 1, 0, resumed=True)
        return None
