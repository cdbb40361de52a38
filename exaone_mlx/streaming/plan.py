"""Plans the pool of a model with streamed experts, and projects its speed.

Each layer has slots, which keep some of its experts in memory. A pass that needs more experts than that reads the
others in waves, through buffers that all layers share.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..machine import memory
from ..machine.plan import MemoryPlan
from ..model.linear import MAX_ELEMENTS
from ..model.moe import StockExperts
from ..model.network import Model
from ..support.units import format_bytes
from .slots import BUFFERS, buffer_bytes, matrices_of

# The share of spare memory that goes to KV caches. The rest goes to slots.
CACHE_SHARE = 0.1
WAVES_A_LAYER = 8

SSD_RATE = 5e9  # bytes a second: assumed of a Mac's own disk, where none is measured
# mlx-lm's published speeds on an M3 Ultra fit 9.3 ms + bytes / 726 GB/s. A Max chip has two thirds of its bandwidth.
FIXED_SECONDS = 9.3e-3
MEMORY_RATE = 726e9 * 2 / 3
SYNCHRONISATION_SECONDS = 0.25e-3  # assumed, for each layer

# The share of a token's experts that must be read, by the share that is in memory. Measured on a trained 1.3B MoE.
RESIDENT_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
MISS_RATES = (1.0, 0.435, 0.18, 0.054, 0.0)


@dataclass(frozen=True)
class ExpertSizes:
    count: int  # in a layer
    layers: tuple[int, ...]  # the bytes of one expert, in each sparse layer
    most_slots: int  # the most experts that kernels can index in one stack

    @classmethod
    def of(cls, model: Model) -> "ExpertSizes":
        """`model` has all its experts, which may be placeholders."""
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
        """The experts in one wave. It is 0 when every expert has a slot."""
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
        """The largest pool that fits. If none does, the smallest, which `require_room` then refuses."""
        spare = limit - (memory.least_needed(resident) - sizes.total)
        room = spare * (1 - CACHE_SHARE)
        fitting = [slots for slots in range(1, sizes.most_slots + 1) if sizes.pool_bytes(slots) <= room]
        return cls.with_slots(resident, sizes, max(fitting, default=1))

    @property
    def share(self) -> float:
        return self.slots / self.sizes.count


def notice(pool: PoolPlan, resident: MemoryPlan, limit: int, is_limit_given: bool) -> str:
    """Tells the user that experts are streamed, and what would be faster."""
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


class Projection(NamedTuple):
    read_per_token: float  # bytes
    tokens_per_second: float
    least_tokens_per_second: float  # if routing had no pattern at all


def project(pool: PoolPlan, disk_rate: float = SSD_RATE) -> Projection:
    """The decoding speed of one reply with no drafts, on a Max chip."""
    sizes = pool.sizes
    routed = pool.memory.layout.config.experts_per_token * sum(sizes.layers)
    others = pool.memory.weights - sizes.pool_bytes(pool.slots)
    computing = FIXED_SECONDS + (others + routed) / MEMORY_RATE + len(sizes.layers) * SYNCHRONISATION_SECONDS
    read = routed * float(np.interp(pool.share, RESIDENT_SHARES, MISS_RATES))
    read_at_most = routed * (1 - pool.share)
    return Projection(
        read_per_token=read,
        tokens_per_second=1 / (computing + read / disk_rate),
        least_tokens_per_second=1 / (computing + read_at_most / disk_rate),
    )
