"""Drafts by copying (prompt lookup): finds where the text's ending occurred before, and proposes what followed.

An agent reads a file with a number before each line, and quotes it back without the numbers, often as a JSON string.
The prompt's tokens then match for a line at most, so the search also has each document as it would be quoted.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from weakref import WeakKeyDictionary

from ..request import MAX_DRAFTS, Quotable
from ..sequence import Sequence
from ..work import NO_DRAFT, Draft, Work
from .costs import Prices
from .lookup import Lookup
from .speculator import Drafter

# What `cat -n`, grep and agents' tools put before a line: "  12\t", "12→", "12: ", "12 | " or "src/a.py:12:".
LINE_NUMBER = re.compile(r"^(?:[\w./-]+:\d+:| *L?\d+(?:\t|→| ?[:|] ?))", re.MULTILINE)
DIFF_HUNK = re.compile(r"^@@.*\n(?:[ +-].*\n?)+", re.MULTILINE)
DIFF_MARGIN = re.compile(r"^-.*\n?|^[ +]", re.MULTILINE)  # the removed lines go too, as the file no longer has them
MAX_DOCUMENT_CHARACTERS = 2**18  # tokenizing holds up the engine, by about a millisecond for every 1,000
MAX_DOCUMENTS = 128  # the latest of a conversation. Twice as many stay tokenized, since each turn sends them again.

# The odds of a copy.
USUAL_BREAKS = 1.3  # divided by the evidence, the chance of a break before anything has been learned
PRIOR_BREAKS = 2  # seen and expected alike, so that the first few move the odds only a little
BREAKS_REMEMBERED = 50  # counts fade over about this many expected breaks
LAST_TIER = 7
MIN_CHANCE = 0.05
MIN_SPEED = 1.05  # over plain decoding, which a copy keeps from running a pass ahead


@dataclass
class Breaks:
    """Fading counts of where copies stopped matching."""

    seen: float = 0.0
    expected: float = 0.0


class CopyOdds:
    """How likely a copy is to go on for one more token, by the evidence behind it.

    In edited code the chance of a break falls about as 1 / evidence. Each doubling of the evidence
    learns its own factor on that, from the breaks seen and the breaks expected.
    """

    def __init__(self) -> None:
        self._tiers = [Breaks() for _ in range(LAST_TIER + 1)]

    def chance(self, evidence: int) -> float:
        breaks, usual = self._tier(evidence), USUAL_BREAKS / evidence
        factor = (breaks.seen + PRIOR_BREAKS) / (breaks.expected + PRIOR_BREAKS)
        return max(MIN_CHANCE, 1 - usual * factor)

    def add(self, evidence: int, hit: bool) -> None:
        breaks, usual = self._tier(evidence), USUAL_BREAKS / evidence
        memory = 1 - usual / BREAKS_REMEMBERED
        breaks.expected = memory * breaks.expected + usual
        breaks.seen *= memory
        if not hit:
            breaks.seen += 1

    def _tier(self, evidence: int) -> Breaks:
        return self._tiers[min(LAST_TIER, evidence.bit_length())]


def quoted_forms(document: str, as_json: bool) -> list[str]:
    """The ways in which a reply may quote a document, other than as it stands."""
    bare = DIFF_HUNK.sub(lambda hunk: DIFF_MARGIN.sub("", hunk[0]), LINE_NUMBER.sub("", document))
    forms = [bare, json.dumps(bare, ensure_ascii=False)[1:-1]] if as_json else [bare]
    return [form for form in dict.fromkeys(forms) if form != document]


def _searchable(encode: Callable[[str], list[int]], document: str, as_json: bool) -> str:
    forms = quoted_forms(document[:MAX_DOCUMENT_CHARACTERS], as_json)
    return "".join(chr(token) for form in forms for token in encode(form))


class CopyDrafter(Drafter):
    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._searchable = lru_cache(2 * MAX_DOCUMENTS)(partial(_searchable, encode))
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._odds = CopyOdds()

    def plan(self, sequence: Sequence, limit: int, prices: Prices) -> Draft:
        lookup = self._lookups.get(sequence)
        if not lookup or not lookup.match:
            return NO_DRAFT
        best, best_speed, chance, tokens = 0, MIN_SPEED, 1.0, 1.0
        for length in range(1, limit + 1):
            chance *= self._odds.chance(lookup.match.evidence + length - 1)
            tokens += chance
            speed = tokens / (1 + prices.row * length)
            if speed > best_speed:
                best, best_speed = length, speed
            if chance < prices.row:
                break
        return Draft(lookup.proposal[:best], 0, best_speed, self)

    def will_draft(self, work: Work, prices: Prices) -> bool:
        return self.plan(work.sequence, MAX_DRAFTS, prices).length > 0

    def learn(self, work: Work, sampled: list[int]) -> None:
        sequence = work.sequence
        if sequence.request.depth is not None:  # a fixed depth asks for the MTP layer alone
            return
        lookup = self._lookups.get(sequence)
        if lookup is None:  # the first token has been sent, so indexing does not delay it
            self._lookups[sequence] = Lookup(sequence.tokens, self._sources(sequence.request.quotable))
            return
        if lookup.match:  # a proposal can be compared with the sampled tokens even if it got no rows
            for offset, (proposed, token) in enumerate(zip(lookup.proposal, sampled, strict=False)):
                self._odds.add(lookup.match.evidence + offset, proposed == token)
                if proposed != token:
                    break
        lookup.extend(sequence.tokens[work.end :])

    def _sources(self, quotable: Quotable) -> str:
        documents = [self._searchable(text, quotable.as_json) for text in quotable.documents[-MAX_DOCUMENTS:]]
        prediction = self._encode(quotable.prediction[:MAX_DOCUMENT_CHARACTERS])
        return "".join([*documents, *map(chr, prediction)])
