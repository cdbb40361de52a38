"""The memory that holds a model's streamed experts."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx

from ..machine import memory
from .eviction import Residents
from .plan import PoolPlan
from .reader import Reader, Traffic
from .slots import Slots, Waves
from .warm_start import read_rankings, write_rankings

# Reads a layer's routing back. Returns None if the output that was queued is right, and otherwise the right output.
Check = Callable[[], mx.array | None]


class Pool:
    """What a model's streamed layers share. Layers are numbered among the sparse ones."""

    def __init__(self, plan: PoolPlan, layers: list[Slots], reader: Reader, record: Path) -> None:
        """`record` is the file that remembers the best experts between runs."""
        self.plan, self.layers, self.reader = plan, layers, reader
        first = [ranking[: plan.slots] for ranking in read_rankings(record, len(layers), plan.sizes.count)]
        self.residents = [Residents(plan.sizes.count, experts) for experts in first]
        wave_size = plan.sizes.wave_size(plan.own_slots)
        self.waves = Waves(layers, wave_size, max(plan.sizes.layers), reader) if wave_size else None
        self.is_prefill = False  # of the pass that is running
        self.missed = [True] * len(layers)  # by layer, in the latest decoding pass
        self.deferred_checks: list[Check] | None = None
        self._unfinished: list[mx.array] = []
        self._borrowing = len(layers)  # this many layers, from the first, have their borrowed slots
        self._cache_bytes, self._rows = 0, 1  # of the KV caches, and of the latest pass
        self._wired_bytes = 0  # MLX's active memory when the pool last fitted the wired limit

        for slots, experts in zip(layers, first, strict=True):
            reader.finish([read for slot, expert in enumerate(experts) for read in slots.fill(reader, slot, expert)])
        reader.traffic = Traffic()
        weakref.finalize(self, write_rankings, record, self.residents)  # when the model is closed, or else at exit

    def leave_room_for_caches(self, nbytes: int) -> None:
        """The KV caches are about to take `nbytes` in all. No pass may be half built."""
        self._cache_bytes = nbytes
        self._give_back()

    def leave_room_for_pass(self, rows: int) -> None:
        """Called before each pass, and borrows again what has come free."""
        self._rows = rows
        self._give_back()

        # Resizing copies a layer. So only one grows in a pass, and not one that would soon have to shrink again.
        margin = (self.plan.slots - self.plan.own_slots) * max(self.plan.sizes.layers)
        if self._borrowing < self.plan.borrowing_layers(self._cache_bytes + margin, rows):
            self._resize(self._borrowing, self.plan.slots)
            self._borrowing += 1
        elif mx.get_active_memory() < self._wired_bytes - memory.WIRING_SLACK:
            self._rewire()  # caches that were wired with the pool have gone, and temporaries must not take their place

    def _give_back(self) -> None:
        allowed = self.plan.borrowing_layers(self._cache_bytes, self._rows)
        while self._borrowing > allowed:
            self._resize(self._borrowing - 1, self.plan.own_slots)
            self._borrowing -= 1

    def _resize(self, layer: int, slots: int) -> None:
        """The layer keeps its best experts. New slots are vacant, and the next experts that miss get them."""
        residents = self.residents[layer]
        kept = residents.ranked()[: min(slots, residents.holds.sum())]
        sources = residents.slot_of[kept].tolist() + [0] * (slots - len(kept))
        mx.synchronize()  # the copy takes the memory of a pass, so the pass in flight must have ended
        self.layers[layer].resize(sources)
        residents.place(kept, slots)
        self._rewire()

    def _rewire(self) -> None:
        memory.rewire()
        self._wired_bytes = mx.get_active_memory()

    def submit(self, output: mx.array) -> mx.array:
        """All work that reads a slot goes through here. Left lazy, it could run after the slot had been reused."""
        self._unfinished.append(output)
        mx.async_eval(output)
        return output

    def take_unfinished(self) -> list[mx.array]:
        """What has been submitted since the last call. The caller waits for it before it writes to a slot."""
        unfinished, self._unfinished = self._unfinished, []
        return unfinished

    @contextmanager
    def deferring_checks(self) -> Iterator[list[Check]]:
        """Within this block a layer assumes that its experts are in memory, and leaves its check to the caller."""
        self.deferred_checks = []
        try:
            yield self.deferred_checks
        finally:
            self.deferred_checks = None
