"""Decides which sequences run, and which of their tokens a pass computes. The scheduler touches no array."""

import bisect
import itertools
import math
import sys
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from ..machine.plan import MIN_CHUNK, SHARED_CHUNK, MemoryPlan
from .cache.manager import CacheManager
from .request import Priority
from .sequence import Phase, Sequence
from .work import Draft, Work

STEPS_BETWEEN_CHUNKS = 8  # decoding steps between two chunks of a long prompt
BACKGROUND_CHUNK = 128  # short, because a new request waits for the pass to end
UNLIMITED = sys.maxsize
ARRIVAL = attrgetter("id")


class Place(NamedTuple):
    """A client's place in the line."""

    priority: Priority
    ticket: int  # drawn when the client joined the line, or last had a request admitted
    client: int


class Scheduler:
    def __init__(self, plan: MemoryPlan, attention_budget: int, caches: CacheManager) -> None:
        self.slots, self.chunk, self.attention_budget = plan.concurrency, plan.prefill_rows, attention_budget
        self.shared_chunk, self.attention_is_fused = plan.shared_chunk, plan.attention_is_fused
        self.caches = caches
        self.waiting: dict[int, list[Sequence]] = {}  # by client, in the order of arrival
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._tickets = itertools.count()
        self._places: dict[int, Place] = {}  # by client, while it has a request waiting or running
        self._line: list[Place] = []  # of the clients in `waiting`, in order
        self._steps_since_chunk = STEPS_BETWEEN_CHUNKS

    def add(self, sequence: Sequence) -> None:
        self.caches.look_up(sequence)
        client = sequence.request.client
        if client not in self._places:
            self._places[client] = Place(sequence.request.priority, next(self._tickets), client)
        if client not in self.waiting:
            bisect.insort(self._line, self._places[client])
        bisect.insort(self.waiting.setdefault(client, []), sequence, key=ARRIVAL)

    def finish(self, sequence: Sequence, keep: bool = True) -> None:
        """With `keep`, what the sequence has computed becomes a prefix."""
        sequence.phase = Phase.FINISHED
        if sequence in self.running:
            self.running.remove(sequence)
            self.caches.release(sequence, keep)
        else:
            self._dequeue(sequence)
            self.caches.forget(sequence)
        client = sequence.request.client
        if client not in self.waiting and not self._running_by_client()[client]:
            del self._places[client]

    # Who runs. A preemption needs the host to know every token, so the engine first reads back any pass in flight.

    def must_rearrange(self) -> bool:
        if any(self.caches.needs_to_grow(sequence) for sequence in self._computing()):
            return True
        sequence = self._next_in_line()
        return bool(sequence and (self._fits(sequence) or self._yielding_to(sequence)))

    def make_room_to_grow(self) -> None:
        """Grow the oldest cache first. Prefixes are evicted, and then the newest sequences are preempted."""
        for sequence in sorted(self._computing(), key=ARRIVAL):
            while sequence.phase is not Phase.WAITING and self.caches.needs_to_grow(sequence):
                if not self.caches.grow(sequence):
                    self._preempt(max(self.running, key=ARRIVAL))

    def next_to_admit(self) -> Sequence | None:
        """The first in line, if it fits or may preempt others. Nobody passes it, so a large request is not starved."""
        sequence = self._next_in_line()
        if sequence is None:
            return None
        while not self._fits(sequence):
            yielding = self._yielding_to(sequence)
            if yielding is None:
                return None
            self._preempt(yielding)
        return sequence

    def admit(self, sequence: Sequence, reusable: int) -> None:
        """Up to `reusable` of its tokens may come from a prefix. Its client goes to the end of the line."""
        self._dequeue(sequence)
        client = sequence.request.client
        place = self._places[client]
        self._places[client] = place._replace(ticket=next(self._tickets))
        if client in self.waiting:
            self._leave_line(place)
            bisect.insort(self._line, self._places[client])
        self.running.append(sequence)
        self.caches.admit(sequence, reusable)

    def _dequeue(self, sequence: Sequence) -> None:
        client = sequence.request.client
        self.waiting[client].remove(sequence)
        if not self.waiting[client]:
            del self.waiting[client]
            self._leave_line(self._places[client])

    def _leave_line(self, place: Place) -> None:
        del self._line[bisect.bisect_left(self._line, place)]

    def _computing(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.phase is not Phase.LOADING]

    def _running_by_client(self) -> Counter[int]:
        return Counter(sequence.request.client for sequence in self.running)

    def _next_in_line(self) -> Sequence | None:
        """The oldest request of one client: of those with the fewest running, the one that has waited longest."""
        if not self._line:
            return None
        running, ready = self._running_by_client(), []
        for place in self._line:
            if place.priority != self._line[0].priority:
                break
            if sequence := self._first_ready(self.waiting[place.client]):
                ready.append(sequence)
                if not running[place.client]:
                    break  # no later client can come before this one, so a long line costs nothing
        first = min(ready, key=lambda sequence: running[sequence.request.client], default=None)
        return None if first is None or self.caches.is_looking_up(first) else first

    def _first_ready(self, queue: list[Sequence]) -> Sequence | None:
        """While some requests wait for their leaders, later ones go ahead, and share the leaders' pass."""
        for sequence in queue:
            if not self._awaits_leader(sequence):
                return None if self._awaits_twin(sequence) else sequence
        return None

    def _awaits_leader(self, sequence: Sequence) -> bool:
        leader, fork = sequence.leader, sequence.request.fork
        if not (leader and fork) or leader.phase is Phase.FINISHED:
            return False
        is_behind = leader.phase is Phase.WAITING or leader.cache.length < fork.position
        return is_behind and self.caches.would_keep(len(leader.tokens))

    def _awaits_twin(self, sequence: Sequence) -> bool:
        """With n > 1, one request prefills the prompt, and the others then reuse its prefix."""
        request = sequence.request
        if len(request.prompt) <= MIN_CHUNK or not self.caches.would_keep(len(request.prompt)):
            return False
        prefilling = (other.request for other in self.running if other.uncomputed > MIN_CHUNK)
        return any(other.priority <= request.priority and other.prompt == request.prompt for other in prefilling)

    def _fits(self, sequence: Sequence) -> bool:
        if any(other.request.priority != sequence.request.priority for other in self.running):
            return False
        return len(self.running) < self.slots and self.caches.can_admit(sequence)

    def _yielding_to(self, sequence: Sequence) -> Sequence | None:
        """The sequence to preempt: one of lower priority, or the newest of a client with at least two more running."""
        running, request = self._running_by_client(), sequence.request
        share = running[request.client] + 1
        yielding = []
        for other in self.running:
            has_more_than_share = other.request.priority == request.priority and running[other.request.client] > share
            if other.request.priority > request.priority or has_more_than_share:
                yielding.append(other)
        return max(yielding, key=lambda other: (running[other.request.client], other.id), default=None)

    def _preempt(self, sequence: Sequence) -> None:
        """The sequence's cache becomes a prefix. When it runs again, it recomputes whatever of that was evicted."""
        assert sequence.pending is None
        self.running.remove(sequence)
        self.caches.release(sequence)
        sequence.phase = Phase.WAITING
        self.preemptions += 1
        self.add(sequence)

    # What a pass computes.

    @property
    def decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.phase is Phase.DECODE]

    def plan(self, drafts: dict[Sequence, Draft]) -> list[Work]:
        """`drafts` has an entry for each sequence that is decoding."""
        decodes = [Work(sequence, sequence.uncomputed, draft) for sequence, draft in drafts.items()]
        # Attention serves neighbouring spans in one call if they are as long, and their windows are full.
        decodes.sort(key=lambda work: (work.span.rows, -work.span.position))
        prefills = [sequence for sequence in self.running if sequence.phase is Phase.PREFILL]
        self._steps_since_chunk += 1
        return decodes + self._plan_prefills(prefills, beside_replies=bool(decodes))

    def chunk_at(self, position: int, attention: int) -> int:
        """The most rows whose attention, rows x (position + rows), is within the budget."""
        rows = (math.isqrt(position**2 + 4 * attention) - position) // 2
        return min(self.chunk, max(MIN_CHUNK, rows // MIN_CHUNK * MIN_CHUNK))

    def _plan_prefills(self, sequences: list[Sequence], beside_replies: bool) -> list[Work]:
        """Short prompts go first, but leave half of a pass to the oldest long one, so that it cannot starve."""
        sequences = sorted(sequences, key=ARRIVAL)
        short = [sequence for sequence in sequences if sequence.uncomputed <= SHARED_CHUNK]
        long = [sequence for sequence in sequences if sequence.uncomputed > SHARED_CHUNK]
        if beside_replies and self._steps_since_chunk <= STEPS_BETWEEN_CHUNKS:
            long = []
        if long:
            self._steps_since_chunk = 0

        rows = min(self.chunk, self.shared_chunk) if beside_replies else self.chunk
        # A pass over a long context takes seconds, so it is cut short if a reply or a short prompt waits for its end.
        # Otherwise whole chunks are faster: each reads every expert once.
        others_wait = beside_replies or (short and len(sequences) > 1)
        attention = UNLIMITED if self.attention_is_fused and not others_wait else self.attention_budget
        kept_rows, kept_attention = (rows // 2, attention // 2) if long else (0, 0)
        works = []
        for sequence in short + long:
            if long and sequence is long[0]:
                kept_rows = kept_attention = 0
            if rows <= kept_rows or attention <= kept_attention:
                continue
            position = sequence.cache.length
            count = min(sequence.uncomputed, rows - kept_rows, self.chunk_at(position, attention - kept_attention))
            if sequence.request.priority is Priority.BACKGROUND:
                count = min(count, BACKGROUND_CHUNK)
            works.append(Work(sequence, count))
            rows -= count
            attention -= count * (position + count)
        return works
