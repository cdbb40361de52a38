"""Stacks whose matrices the host overwrites in place. To MLX they are ordinary `StockExperts`.

A slice update would copy a whole stack whenever queued work still held it. So reads go straight into its buffer, which
MLX lends through the buffer protocol. That buffer never moves: MLX donates only what nobody else refers to.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..checkpoint.files import TYPE_NAMES
from ..checkpoint.layout import Layout
from ..checkpoint.loader import StoredWeights
from ..model.experts import StockExperts
from ..model.linear import PARTS, Adapted, Joined, Linear
from .reader import Piece, Read, Reader

PROJECTIONS = 3  # of an expert: gate, up and down
ALIGNMENT = 256  # of an array within a shared buffer


def is_routed(name: str) -> bool:
    return ".switch_mlp." in name


class SlotWeights(StoredWeights):
    """A checkpoint's weights, but each stack of routed experts is only checked, and comes as `slots` empty ones."""

    def __init__(self, layout: Layout, dtype: mx.Dtype, slots: int) -> None:
        super().__init__(layout, dtype)
        self.slots = slots

    def read(self, name: str) -> mx.array:
        if not is_routed(name):
            return super().read(name)
        _, *matrix = self.layout.shape(name)
        return mx.zeros((self.slots, *matrix), self.layout.dtype(name))


class Target(NamedTuple):
    """Where one tensor of the checkpoint goes."""

    name: str
    memory: np.ndarray  # [slots, bytes]
    dtype: str


class Slots:
    """`experts` computes with them. `path` is the layer's name in `layout`."""

    def __init__(self, experts: StockExperts, layout: Layout, path: str) -> None:
        self.experts, self._layout, self._path = experts, layout, path
        gate_up = matrices_of(experts.gate_up)
        if len(gate_up) == 1:  # fused: an expert's gate rows are above its up rows
            gate = self._targets("gate_proj", gate_up[0], piece=0, pieces=2)
            up = self._targets("up_proj", gate_up[0], piece=1, pieces=2)
        else:
            gate, up = self._targets("gate_proj", gate_up[0]), self._targets("up_proj", gate_up[1])
        self._projections = [gate, up, self._targets("down_proj", *matrices_of(experts.down))]

    def _targets(self, projection: str, stack: Linear, piece: int = 0, pieces: int = 1) -> list[Target]:
        targets = []
        for name, array in stack.tensors(f"{self._path}.{projection}").items():
            memory = _bytes_of(array).reshape(len(array), pieces, -1)[:, piece]
            targets.append(Target(name, memory, TYPE_NAMES[str(array.dtype)]))
        return targets

    def fill(self, reader: Reader, slot: int, expert: int) -> list[Read]:
        """No unfinished work may read the slot, and none may be queued until these reads are done."""
        reads = []
        for targets in self._projections:  # side by side, since a layer often lacks only one expert
            pieces = [Piece(self._layout.expert(name, expert), memory[slot], dtype) for name, memory, dtype in targets]
            reads.append(reader.start(pieces))
        return reads

    def within(self, buffer: mx.array, slots: int) -> "Slots":
        """Slots for the same layer in a buffer of bytes, which layers of any format can share."""
        used = 0

        def place(stack: mx.array) -> mx.array:
            nonlocal used
            start, size = used, slots * stack.nbytes // len(stack)
            used += math.ceil(size / ALIGNMENT) * ALIGNMENT
            view = buffer[start : start + size].view(stack.dtype).reshape(slots, *stack.shape[1:])
            assert np.may_share_memory(_bytes_of(view), _bytes_of(buffer)), "none of these operations copies"
            return view

        twin = copy.copy(self.experts)
        twin.gate_up = _with_arrays(twin.gate_up, place)
        twin.down = _with_arrays(twin.down, place)
        return Slots(twin, self._layout, self._path)


def buffer_bytes(slots: int, expert_bytes: int) -> int:
    """What `Slots.within` needs."""
    most_arrays = PROJECTIONS * len(PARTS)
    return slots * expert_bytes + most_arrays * ALIGNMENT


def matrices_of(projection: Any) -> list[Linear]:
    """The stacks that come from the checkpoint. An adapter's are small, and hold every expert."""
    if isinstance(projection, Adapted):
        return matrices_of(projection.base)
    return projection.parts if isinstance(projection, Joined) else [projection]


def _with_arrays(projection: Any, change: Callable[[mx.array], mx.array]) -> Any:
    if isinstance(projection, Adapted):
        return Adapted(_with_arrays(projection.base, change), projection.a, projection.b)
    if isinstance(projection, Joined):
        return Joined([part.map(change) for part in projection.parts])
    return projection.map(change)


def _bytes_of(array: mx.array) -> np.ndarray:
    memory = np.asarray(memoryview(array.view(mx.uint8)))
    assert memory.flags.c_contiguous and memory.flags.writeable
    return memory
