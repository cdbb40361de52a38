"""Owns the queues: which sequences run, and which of their tokens a pass serves. It touches no array."""

import bisect
import itertools
import math
from collections import Counter, deque
from operator import attrgetter

from ..memory_plan import MAX_SAMPLED_ROWS, MIN_CHUNK, SHARED_CHUNK, MemoryPlan
from .cache.manager import CacheManager
from .request import Kind
from .sequence import Phase, Sequence
from .speculate.policy import DraftPolicy
from .work import Work

STEPS_BETWEEN_CHUNKS = 8  # of a long prompt, while replies are streaming
READ_AHEAD_CHUNK = 128  # short, because a real request waits for the pass to end
MAX_READ_AHEAD = 16
MIN_SHARED = 8  # a scored prompt waits for another if that saves it this many tokens
ARRIVAL = attrgetter("id")


class Scheduler:
    def __init__(self, plan: MemoryPlan, attention_budget: int, caches: CacheManager) -> None:
        self.slots, self.chunk, self.attention_budget = plan.concurrency, plan.prefill_rows, attention_budget
        self.caches = caches
        self.policy = DraftPolicy()
        self.waiting: dict[int, list[Sequence]] = {}  # by client, in the order of arrival
        self.running: list[Sequence] = []
        self.read_ahead: deque[Sequence] = deque(maxlen=MAX_READ_AHEAD)  # for when nothing else wants to run
        self.pauses = 0
        self._tickets = itertools.count()
        self._turns: dict[int, int] = {}  # by client: when it last joined the queue, or had a request admitted
        self._line: list[tuple[int, int]] = []  # the turn and the client of each queue in `waiting`, in order
        self._steps_since_chunk = STEPS_BETWEEN_CHUNKS

    def add(self, sequence: Sequence) -> None:
        self.caches.look_up(sequence)
        if sequence.request.kind is Kind.READ_AHEAD:
            self.read_ahead.append(sequence)
        else:
            client = sequence.request.client
            turn = self._turns.setdefault(client, next(self._tickets))
            if client not in self.waiting:
                bisect.insort(self._line, (turn, client))
            bisect.insort(self.waiting.setdefault(client, []), sequence, key=ARRIVAL)

    def finish(self, sequence: Sequence, keep: bool = True) -> None:
        """With `keep`, what it has computed becomes a prefix."""
        sequence.phase = Phase.FINISHED
        if sequence in self.running:
            self.running.remove(sequence)
            self.caches.release(sequence, keep)
        else:
            self._dequeue(sequence)
        client = sequence.request.client
        if client not in self.waiting and all(other.request.client != client for other in self.running):
            self._turns.pop(client, None)

    # Who runs. A pause needs the host to know every token, so the engine first settles any pass in flight.

    def must_rearrange(self) -> bool:
        if any(self.caches.needs_to_grow(sequence) for sequence in self._computing()):
            return True
        sequence = self._next_in_line()
        return bool(sequence and (self._fits(sequence) or self._yielding_to(sequence)))

    def make_room_to_grow(self) -> None:
        """Oldest first. Prefixes give way, and then the newest sequence is paused, so the oldest always finishes."""
        for sequence in sorted(self._computing(), key=ARRIVAL):
            while sequence.phase is not Phase.WAITING and self.caches.needs_to_grow(sequence):
                if not self.caches.grow(sequence):
                    self._pause(max(self.running, key=ARRIVAL))

    def next_to_admit(self) -> Sequence | None:
        """Makes way for it if that is fair. Nobody passes the first in line, so a large request is not starved."""
        sequence = self._next_in_line()
        if sequence is None:
            return None
        while not self._fits(sequence):
            yielding = self._yielding_to(sequence)
            if yielding is None:
                return None
            self._pause(yielding)
        return sequence

    def admit(self, sequence: Sequence) -> None:
        self._dequeue(sequence)
        client = sequence.request.client
        if client in self.waiting:
            self._leave_line(client)
        self._turns[client] = next(self._tickets)
        if client in self.waiting:
            self._line.append((self._turns[client], client))
        self.running.append(sequence)
        self.caches.admit(sequence)
        if sequence.unscored:
            self.caches.expect_forks(sequence, self._forks_from(sequence))

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence.request.kind is Kind.READ_AHEAD:
            self.read_ahead.remove(sequence)
            return
        queue = self.waiting[sequence.request.client]
        queue.remove(sequence)
        if not queue:
            del self.waiting[sequence.request.client]
            self._leave_line(sequence.request.client)

    def _leave_line(self, client: int) -> None:
        del self._line[bisect.bisect_left(self._line, (self._turns[client], client))]

    def _computing(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.phase is not Phase.LOADING]

    def _next_in_line(self) -> Sequence | None:
        """Of the clients with the fewest running, the one that has waited longest; and its oldest request."""
        held = Counter(sequence.request.client for sequence in self.running)
        ready = {}
        for _, client in self._line:
            if head := self._first_ready(self.waiting[client]):
                ready[client] = head
                if not held[client]:
                    break  # no later client can come before this one, so a long line costs nothing
        if ready:
            client = min(ready, key=lambda client: (held[client], self._turns[client]))
            first = ready[client]
        elif self.read_ahead and not self.running:
            first = self.read_ahead[-1]
        else:
            return None
        is_being_looked_up = first.disk_lookup and not first.disk_lookup.done()
        return None if is_being_looked_up else first

    def _first_ready(self, queue: list[Sequence]) -> Sequence | None:
        """While the answers to one question wait for it, the next questions go ahead, and share its pass."""
        for sequence in queue:
            if not any(self._can_follow(sequence, leader) for leader in self.running):
                return None if self._awaits_twin(sequence) else sequence
        return None

    def _can_follow(self, sequence: Sequence, leader: Sequence) -> bool:
        """Whether a running prompt is about to score enough of this one's tokens to be worth waiting for."""
        if not (sequence.request.scores_prompt and leader.unscored):
            return False
        own, other = sequence.request.prompt, leader.request.prompt
        position = max(leader.last_snapshot + MIN_SHARED, leader.cache.length + 1)
        if position >= min(len(own), len(other)) or own[position] != other[position]:
            return False
        return own[:position] == other[:position] and self.caches.would_keep(len(other))

    def _forks_from(self, leader: Sequence) -> set[int]:
        """The last position that each of its followers has in common with it."""
        forks = set()
        for sequence in itertools.chain.from_iterable(self.waiting.values()):
            if self._can_follow(sequence, leader):
                forks.add(_common_length(sequence.request.prompt, leader.request.prompt) - 1)
        return forks

    def _awaits_twin(self, sequence: Sequence) -> bool:
        """The choices of one prompt let the first compute it, and then start from its prefix."""
        prompt = sequence.request.prompt
        if len(prompt) <= MIN_CHUNK or not self.caches.would_keep(len(prompt)):
            return False
        prefilling = (other for other in self.running if other.uncomputed > MIN_CHUNK)
        return any(other.request.kind is Kind.REPLY and other.request.prompt == prompt for other in prefilling)

    def _fits(self, sequence: Sequence) -> bool:
        if any(other.request.kind is Kind.READ_AHEAD for other in self.running):
            return False
        return len(self.running) < self.slots and self.caches.can_admit(sequence)

    def _yielding_to(self, sequence: Sequence) -> Sequence | None:
        """Reading ahead yields to anyone. So does a client's newest request, if it would still have as many running."""
        held = Counter(other.request.client for other in self.running)
        share = held[sequence.request.client] + 1
        yielding = [s for s in self.running if s.request.kind is Kind.READ_AHEAD or held[s.request.client] > share]
        return max(yielding, key=lambda s: (held[s.request.client], s.id), default=None)

    def _pause(self, sequence: Sequence) -> None:
        """Its cache becomes a prefix. When it runs again, it recomputes whatever of that was evicted."""
        assert sequence.pending is None
        self.running.remove(sequence)
        self.caches.release(sequence)
        sequence.phase, sequence.guess = Phase.WAITING, None
        self.pauses += 1
        self.add(sequence)

    # What a pass computes.

    def plan(self) -> list[Work]:
        decodes = self._plan_decodes([sequence for sequence in self.running if sequence.phase is Phase.DECODE])
        prefills = [sequence for sequence in self.running if sequence.phase is Phase.PREFILL]
        self._steps_since_chunk += 1
        return decodes + self._plan_prefills(prefills, beside_replies=bool(decodes))

    def chunk_at(self, position: int, attention: int) -> int:
        """The most rows whose attention, rows x (position + rows), is within the budget."""
        rows = (math.isqrt(position**2 + 4 * attention) - position) // 2
        return min(self.chunk, max(MIN_CHUNK, rows // MIN_CHUNK * MIN_CHUNK))

    def _plan_decodes(self, sequences: list[Sequence]) -> list[Work]:
        if not sequences:
            return []
        self.policy.begin_step(sequences)
        spare_rows = max(0, MAX_SAMPLED_ROWS - len(sequences))
        works = []
        for sequence in sequences:
            draft = self.policy.choose(sequence).at_most(spare_rows)
            spare_rows -= draft.length
            works.append(Work(sequence, sequence.uncomputed, draft))
        # Attention serves neighbouring spans in one call if they are as long, and their windows are full.
        return sorted(works, key=lambda work: (work.span.rows, -work.span.position))

    def _plan_prefills(self, sequences: list[Sequence], beside_replies: bool) -> list[Work]:
        """Short prompts go first, but leave half of a pass to the oldest long one, so that it cannot starve."""
        sequences = sorted(sequences, key=ARRIVAL)
        short = [sequence for sequence in sequences if sequence.uncomputed <= SHARED_CHUNK]
        long = [sequence for sequence in sequences if sequence.uncomputed > SHARED_CHUNK]
        if beside_replies and self._steps_since_chunk <= STEPS_BETWEEN_CHUNKS:
            long = []
        if long:
            self._steps_since_chunk = 0

        rows = min(self.chunk, SHARED_CHUNK) if beside_replies else self.chunk
        attention = self.attention_budget
        kept_rows, kept_attention = (rows // 2, attention // 2) if long else (0, 0)
        works = []
        for sequence in short + long:
            if long and sequence is long[0]:
                kept_rows = kept_attention = 0
            if rows <= kept_rows or attention <= kept_attention:
                continue
            position = sequence.cache.length
            count = min(sequence.uncomputed, rows - kept_rows, self.chunk_at(position, attention - kept_attention))
            if sequence.request.kind is Kind.READ_AHEAD:
                count = min(count, READ_AHEAD_CHUNK)
            works.append(Work(sequence, count))
            rows -= count
            attention -= count * (position + count)
        return works


def _common_length(first: list[int], second: list[int]) -> int:
    differing = (position for position, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
