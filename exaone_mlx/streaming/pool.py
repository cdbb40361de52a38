"""The memory that holds a model's streamed experts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from .eviction import Residents
from .plan import PoolPlan
from .reader import Reader, Traffic
from .slots import Slots, Waves

# Reads a layer's routing back. Returns None if the output that was queued is right, and otherwise the right output.
Check = Callable[[], mx.array | None]


class Pool:
    """What a model's streamed layers share. Layers are numbered among the sparse ones."""

    def __init__(self, plan: PoolPlan, layers: list[Slots], reader: Reader) -> None:
        """At first, expert i is in slot i."""
        self.plan, self.layers, self.reader = plan, layers, reader
        self.residents = [Residents(plan.sizes.count, plan.slots) for _ in layers]
        wave_size = plan.sizes.wave_size(plan.slots)
        self.waves = Waves(layers, wave_size, max(plan.sizes.layers), reader) if wave_size else None
        self.is_prefill = False  # of the pass that is running
        self.missed = [False] * len(layers)  # by layer, in the latest decoding pass
        self.deferred_checks: list[Check] | None = None
        self._unfinished: list[mx.array] = []

        # Any experts are better than none, and the kernels' trials would prove nothing on zeros.
        for slots in layers:
            reader.finish([read for expert in range(plan.slots) for read in slots.fill(reader, expert, expert)])
        reader.traffic = Traffic()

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
