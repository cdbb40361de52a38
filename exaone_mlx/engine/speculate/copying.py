"""Drafts by copying (prompt lookup): finds where the text's ending occurred before, and proposes what followed.

An agent reads a file with a number before each line, and quotes it back without the numbers, often as a JSON string.
The prompt's tokens then match for a line at most, so the search also has each document as it would be quoted.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple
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
USUAL_BREAKS = 1.3  # divided by the matching tokens, the odds of a break before anything has been learned
AT_FORK, AGREED, OPPOSED = 6.0, 0.2, 2.5  # what these signs multiply those odds by
PRIOR_BREAKS = 2  # seen and expected alike, so that the first few move the odds only a little
BREAKS_REMEMBERED = 50  # counts fade over about this many expected breaks
LAST_TIER = 7
MIN_CHANCE = 0.05
MIN_SPEED = 1.05  # over plain decoding, which a copy keeps from running a pass ahead


class Evidence(NamedTuple):
    """What is known of a proposed token, if the tokens proposed before it are right."""

    matching: int  # tokens
    at_fork: bool = False  # another occurrence of the same ending goes on differently here
    past_fork: bool = False
    agreed: bool | None = None  # whether another drafter expects the same token, if it has an opinion

    @property
    def usual_break(self) -> float:
        odds = USUAL_BREAKS / self.matching
        if self.at_fork:
            odds *= AT_FORK
        if self.agreed is not None:
            odds *= AGREED if self.agreed else OPPOSED
        return odds / (1 + odds)


@dataclass
class Breaks:
    """Fading counts of where copies stopped matching."""

    seen: float = 0.0
    expected: float = 0.0


class CopyOdds:
    """How likely a copy is to go on for one more token.

    In edited code the odds of a break fall about as 1 / the matching tokens. Each kind of evidence, and each doubling
    of those tokens, learns its own factor on the usual chance, from the breaks seen and the breaks expected.
    """

    def __init__(self) -> None:
        self._breaks: dict[tuple[object, ...], Breaks] = defaultdict(Breaks)

    def chance(self, evidence: Evidence) -> float:
        breaks = self._breaks_like(evidence)
        factor = (breaks.seen + PRIOR_BREAKS) / (breaks.expected + PRIOR_BREAKS)
        return max(MIN_CHANCE, 1 - evidence.usual_break * factor)

    def add(self, evidence: Evidence, hit: bool) -> None:
        breaks, usual = self._breaks_like(evidence), evidence.usual_break
        memory = 1 - usual / BREAKS_REMEMBERED
        breaks.expected = memory * breaks.expected + usual
        breaks.seen *= memory
        if not hit:
            breaks.seen += 1

    def _breaks_like(self, evidence: Evidence) -> Breaks:
        tier = min(LAST_TIER, evidence.matching.bit_length())
        return self._breaks[tier, evidence.at_fork, evidence.past_fork, evidence.agreed]


def _proposed(lookup: Lookup, opinion: int | None) -> Iterator[tuple[int, Evidence]]:
    """Each proposed token with its evidence. `opinion` is another drafter's first token."""
    if not lookup.match:
        return
    for offset, token in enumerate(lookup.proposal):
        agreed = None if offset or opinion is None else token == opinion
        yield token, Evidence(lookup.match.evidence + offset, offset == lookup.fork, offset > lookup.fork, agreed)


def quoted_forms(document: str, as_json: bool) -> list[str]:
    """The ways in which a reply may quote a document, other than as it stands."""
    bare = DIFF_HUNK.sub(lambda hunk: DIFF_MARGIN.sub("", hunk[0]), LINE_NUMBER.sub("", document))
    forms = [bare, json.dumps(bare, ensure_ascii=False)[1:-1]] if as_json else [bare]
    return [form for form in dict.fromkeys(forms) if form != document]


def _searchable(encode: Callable[[str], list[int]], document: str, as_json: bool) -> str:
    forms = quoted_forms(document[:MAX_DOCUMENT_CHARACTERS], as_json)
    return "".join(chr(token) for form in forms for token in encode(form))


class CopyDrafter(Drafter):
    def __init__(
        self, encode: Callable[[str], list[int]], opinion_of: Callable[[Sequence], int | None] = lambda _: None
    ) -> None:
        """`opinion_of` gives the token that another drafter expects next in a sequence, if it has one."""
        self._encode, self._opinion_of = encode, opinion_of
        self._opinions: WeakKeyDictionary[Sequence, int | None] = WeakKeyDictionary()  # from `plan` until `learn`
        self._searchable = lru_cache(2 * MAX_DOCUMENTS)(partial(_searchable, encode))
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._odds = CopyOdds()

    def plan(self, sequence: Sequence, limit: int, prices: Prices) -> Draft:
        lookup = self._lookups.get(sequence)
        if not lookup:
            return NO_DRAFT
        opinion = self._opinions[sequence] = self._opinion_of(sequence)
        best, best_speed, chance, tokens = 0, MIN_SPEED, 1.0, 1.0
        for length, (_, evidence) in enumerate(islice(_proposed(lookup, opinion), limit), 1):
            chance *= self._odds.chance(evidence)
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
        # A proposal can be compared with the sampled tokens even if it got no rows.
        proposed = _proposed(lookup, self._opinions.pop(sequence, None))
        for (token, evidence), actual in zip(proposed, sampled, strict=False):
            self._odds.add(evidence, token == actual)
            if token != actual:
                break
        lookup.extend(sequence.tokens[work.end :])

    def _sources(self, quotable: Quotable) -> str:
        documents = [self._searchable(text, quotable.as_json) for text in quotable.documents[-MAX_DOCUMENTS:]]
        prediction = self._encode(quotable.prediction[:MAX_DOCUMENT_CHARACTERS])
        return "".join([*documents, *map(chr, prediction)])
