"""Decides which sequences a pass serves, and how many of their tokens. It touches no array."""

from .policy import DraftPolicy
from .sequence import Sequence
from .work import Work

# Rows x context of one pass. It bounds both the pass's time, which Metal's watchdog limits,
# and the scores that unfused attention would hold.
ATTENTION_BUDGET = 2**26
MIN_CHUNK = 64
SHARED_CHUNK = 512  # while other replies are streaming
STEPS_BETWEEN_CHUNKS = 8
BACKGROUND_CHUNK = 128  # short, because a real request waits for the pass to end


class Scheduler:
    def __init__(self, prefill_step_size: int) -> None:
        self.chunk = prefill_step_size
        self.policy = DraftPolicy()
        self._steps_since_chunk = STEPS_BETWEEN_CHUNKS

    def chunk_at(self, position: int, attention: int = ATTENTION_BUDGET) -> int:
        return min(self.chunk, max(MIN_CHUNK, attention // (position + self.chunk) // MIN_CHUNK * MIN_CHUNK))

    def plan(self, running: list[Sequence]) -> list[Work]:
        decoding = [s for s in running if s.request.max_tokens and s.generated + (s.pending is not None)]
        works = []
        if decoding:
            self.policy.begin_step(decoding)
            works = [Work(sequence, sequence.unread, self.policy.choose(sequence)) for sequence in decoding]
            # Attention serves neighbouring spans in one call if they are as long, and their windows are full.
            works.sort(key=lambda work: (work.span.rows, -work.span.position))

        self._steps_since_chunk += 1
        rows = min(self.chunk, SHARED_CHUNK) if decoding else self.chunk
        attention = ATTENTION_BUDGET
        for sequence in sorted((s for s in running if s not in decoding), key=lambda s: s.unread):
            long = sequence.unread > SHARED_CHUNK
            if rows <= 0 or attention <= 0 or (decoding and long and self._steps_since_chunk <= STEPS_BETWEEN_CHUNKS):
                break
            affordable = self.chunk_at(sequence.cache.length, attention)
            read = min(sequence.unread, rows, affordable if sequence.request.max_tokens else BACKGROUND_CHUNK)
            works.append(Work(sequence, read))
            rows -= read
            attention -= read * (sequence.cache.length + read)
            if long:
                self._steps_since_chunk = 0
        return works
