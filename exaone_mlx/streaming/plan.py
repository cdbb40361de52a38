"""How many of each layer's experts fit in memory, and what the user is told of it."""

import math
from dataclasses import dataclass, replace

from .. import memory
from ..memory_plan import MemoryPlan
from ..model.experts import StockExperts
from ..model.linear import MAX_ELEMENTS
from ..model.network import Model
from ..units import format_bytes
from .slots import buffer_bytes, matrices_of
from .waves import BUFFERS

# Of the memory that the other weights and a pass leave, this much goes to contexts and prefixes, and the rest to slots.
CACHE_SHARE = 0.1
WAVES_A_LAYER = 8


@dataclass(frozen=True)
class ExpertSizes:
    count: int  # in a layer
    layers: tuple[int, ...]  # the bytes of one expert, in each sparse layer
    most_slots: int  # that kernels can index in one stack

    @classmethod
    def of(cls, model: Model) -> "ExpertSizes":
        """`model` is unstreamed, and may be of placeholders."""
        count = model.config.experts
        layers = []
        most_elements = 1  # in one expert's part of a stack
        for experts in model.modules():
            if isinstance(experts, StockExperts):
                stacks = matrices_of(experts.gate_up) + matrices_of(experts.down)
                layers.append(sum(array.nbytes for stack in stacks for array in stack.arrays) // count)
                most_elements = max(most_elements, *(stack.arrays[0].size // count for stack in stacks))
        return cls(count, tuple(layers), min(count, MAX_ELEMENTS // most_elements))

    @property
    def total(self) -> int:
        return self.count * sum(self.layers)

    def wave_size(self, slots: int) -> int:
        """A small pool gets small waves, and a whole one none."""
        most_in_a_buffer = MAX_ELEMENTS // buffer_bytes(1, max(self.layers))
        return min(slots, self.count - slots, math.ceil(self.count / WAVES_A_LAYER), most_in_a_buffer)

    def pool_bytes(self, slots: int) -> int:
        wave_size = self.wave_size(slots)
        waves = BUFFERS * buffer_bytes(wave_size, max(self.layers)) if wave_size else 0
        return slots * sum(self.layers) + waves


@dataclass(frozen=True)
class PoolPlan:
    sizes: ExpertSizes
    slots: int  # in each layer
    memory: MemoryPlan  # whose weights have the pool in place of the experts

    @classmethod
    def with_slots(cls, resident: MemoryPlan, sizes: ExpertSizes, slots: int) -> "PoolPlan":
        return cls(sizes, slots, replace(resident, weights=resident.weights - sizes.total + sizes.pool_bytes(slots)))

    @classmethod
    def within(cls, resident: MemoryPlan, sizes: ExpertSizes, limit: int) -> "PoolPlan":
        """The largest pool that fits. If none does, the smallest, for `require_room` to refuse."""
        spare = limit - (memory.least_needed(resident) - sizes.total)
        room = spare * (1 - CACHE_SHARE)
        fitting = [slots for slots in range(1, sizes.most_slots + 1) if sizes.pool_bytes(slots) <= room]
        return cls.with_slots(resident, sizes, max(fitting, default=1))

    @property
    def share(self) -> float:
        return self.slots / self.sizes.count


def notice(pool: PoolPlan, resident: MemoryPlan, limit: int, is_limit_given: bool) -> str:
    sizes = pool.sizes
    held = format_bytes(pool.slots * sum(sizes.layers))
    state = (
        f"Streaming experts from the disk: {pool.slots} of each layer's {sizes.count} are in memory "
        f"({held} of {format_bytes(sizes.total)}), beside a context of {pool.memory.context(limit)} tokens."
    )
    needed = memory.least_needed(resident)
    command = memory.command_to_raise_limit()
    raised = memory.usable_on_mac(memory.physical_memory())
    if needed <= limit:
        faster = "The whole model fits, and is faster without --stream-experts."
    elif is_limit_given:
        faster = f"A higher --memory-limit is faster; the whole model needs {format_bytes(needed)}."
    elif command and needed <= raised:
        faster = f"The whole model fits, and is faster, after `{command}`."
    elif command:
        faster = f"{PoolPlan.within(resident, sizes, raised).slots} fit, which is faster, after `{command}`."
    else:
        faster = f"A faster disk or more memory would be faster; the whole model needs {format_bytes(needed)}."
    return f"{state} {faster}"
