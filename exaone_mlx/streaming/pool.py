"""The memory that holds a model's streamed experts."""

import mlx.core as mx

from .eviction import Residents
from .plan import PoolPlan
from .reader import Reader, Traffic
from .slots import Slots, Waves


class Pool:
    """What a model's streamed layers share. Layers are numbered among the sparse ones."""

    def __init__(self, plan: PoolPlan, layers: list[Slots], reader: Reader) -> None:
        """At first, expert i is in slot i."""
        self.plan, self.layers, self.reader = plan, layers, reader
        self.residents = [Residents(plan.sizes.count, plan.slots) for _ in layers]
        wave_size = plan.sizes.wave_size(plan.slots)
        self.waves = Waves(layers, wave_size, max(plan.sizes.layers), reader) if wave_size else None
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

    def wait_for_device(self, chosen: mx.array) -> None:
        """A layer's one synchronisation. Within a pass, the routing depends on all that was submitted anyway."""
        unfinished, self._unfinished = self._unfinished, []
        mx.eval(chosen, unfinished)
