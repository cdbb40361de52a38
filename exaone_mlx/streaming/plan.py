"""Plans the pool of a model with streamed experts.

Each layer has slots, which keep some of its experts in memory. A pass that needs more experts than that reads the
others in waves, through buffers that all layers share. Some of the slots are borrowed, from the memory that is
planned for the longest context and the longest pass.
"""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

from ..machine import memory
from ..machine.plan import PREFILL_ROWS, MemoryPlan
from ..model.linear import MAX_ELEMENTS
from ..model.moe import StockExperts
from ..model.network import Model
from ..support.units import format_bytes
from .slots import BUFFERS, buffer_bytes, matrices_of

# The share of spare memory that goes to KV caches. The rest goes to slots.
CACHE_SHARE = 0.1
# A prefill chunk reads nearly every absent expert, so chunks are as long as this share of spare memory allows.
LONG_CHUNKS, CHUNK_SHARE = (8192, 4096), 0.25
LAYERS_IN_FLIGHT = 2  # the host waits for each layer's routing, so only the end of the layer before is still held
WAVES_A_LAYER = 8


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
    memory: MemoryPlan  # whose weights have the pool, with no borrowed slots, in place of the experts
    limit: int
    own_slots: int  # in each layer, whatever the contexts and the pass need
    slots: int  # in a layer that has its borrowed slots too, as each has at the start

    @classmethod
    def within(cls, resident: MemoryPlan, sizes: ExpertSizes, limit: int, may_lengthen: bool = True) -> "PoolPlan":
        """The largest pool that fits. If none does, the smallest, which `require_room` then refuses.

        With `may_lengthen`, prefill chunks may be longer than those of `resident`.
        """
        plan = replace(resident, weights=resident.weights - sizes.total, layers_in_flight=LAYERS_IN_FLIGHT)
        spare = limit - memory.least_needed(plan)
        room = spare * (1 - CACHE_SHARE)

        # 1. The chunk. It is whole beside replies too, since a short one would read as much from the disk.
        if sizes.pool_bytes(sizes.count) > room:
            # Attention that is not fused holds every score, which keeps chunks short anyway.
            long_chunks = LONG_CHUNKS if may_lengthen and plan.attention_is_fused else ()
            for rows in (*long_chunks, plan.prefill_rows):
                longer = replace(plan, prefill_rows=rows, shared_chunk=rows)
                added = longer.working_bytes - plan.working_bytes
                if added <= CHUNK_SHARE * spare and sizes.pool_bytes(1) <= room - added:
                    plan, room = longer, room - added
                    break

        # 2. The slots that are never given back.
        own = max((slots for slots in range(1, sizes.most_slots + 1) if sizes.pool_bytes(slots) <= room), default=1)
        plan = replace(plan, weights=plan.weights + sizes.pool_bytes(own))

        # 3. The slots that every layer can borrow beside a short conversation.
        short_context = plan.cache_bytes(memory.least_needed(plan))
        for slots in range(sizes.most_slots, own, -1):
            pool = cls(sizes, plan, limit, own, slots)
            if pool.borrowing_layers(short_context) == len(sizes.layers):
                return pool
        return cls(sizes, plan, limit, own, own)

    def borrowing_layers(self, cache_bytes: int, rows: int = 1) -> int:
        """How many layers, from the first, can have their borrowed slots beside these KV caches and a pass."""
        plan = self.memory
        # An ordinary chunk always has room, since taking slots back would cost more time than they save.
        this_pass = replace(plan, prefill_rows=min(plan.prefill_rows, max(rows, PREFILL_ROWS))).working_bytes
        layer_copy = self.slots * max(self.sizes.layers)  # is made between passes, when a layer changes its size
        unused = plan.cache_bytes(self.limit) - cache_bytes + plan.working_bytes - max(this_pass, layer_copy)
        borrowed = accumulate((self.slots - self.own_slots) * expert for expert in self.sizes.layers)
        return sum(nbytes <= max(0, unused) for nbytes in borrowed)

    @property
    def memory_at_start(self) -> MemoryPlan:
        borrowed = (self.slots - self.own_slots) * sum(self.sizes.layers)
        return replace(self.memory, weights=self.memory.weights + borrowed)


def notice(pool: PoolPlan, resident: MemoryPlan, limit: int, is_limit_given: bool) -> str:
    """Tells the user that experts are streamed, and what would be faster."""
    sizes = pool.sizes
    held = format_bytes(pool.slots * sum(sizes.layers))
    state = (
        f"Streaming experts from the disk: up to {pool.slots} of each layer's {sizes.count} are in memory "
        f"({held} of {format_bytes(sizes.total)}), and a context can have {pool.memory.context(limit)} tokens."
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
