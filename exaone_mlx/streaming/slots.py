"""Memory that the host overwrites with experts: slots in a layer, and a ring of buffers for experts that get none."""

import copy
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..checkpoint.files import TYPE_NAMES
from ..checkpoint.layout import Layout
from ..checkpoint.loader import StoredWeights
from ..model.linear import PARTS, Adapted, Joined, Linear
from ..model.moe import StockExperts
from .reader import Copy, Read, Reader

PROJECTIONS = 3  # of an expert: gate, up and down
ALIGNMENT = 256  # of an array within a shared buffer
BUFFERS = 4  # for waves: while one wave is computed and the one before it ends, two more are being read


def is_routed(name: str) -> bool:
    return ".switch_mlp." in name


class SlotWeights(StoredWeights):
    """A checkpoint's weights, but each stack of routed experts is only checked, and comes as `slots` of zeros."""

    def __init__(self, layout: Layout, dtype: mx.Dtype, slots: int) -> None:
        super().__init__(layout, dtype)
        self.slots = slots

    def read(self, name: str) -> mx.array:
        if not is_routed(name):
            return super().read(name)
        _, *matrix = self.layout.shape(name)
        return mx.zeros((self.slots, *matrix), self.layout.dtype(name))


class Destination(NamedTuple):
    """Where one tensor of the checkpoint goes."""

    name: str
    memory: np.ndarray  # [slots, bytes]
    dtype: str


class Slots:
    """The stacks of `experts`, as memory to read into. `path` is the layer's name in `layout`."""

    def __init__(self, experts: StockExperts, layout: Layout, path: str) -> None:
        self.experts, self._layout, self._path = experts, layout, path
        self._find_destinations()

    def resize(self, sources: list[int]) -> None:
        """Replaces the stacks by new ones, whose slot i is a copy of the old slot `sources[i]`."""
        stacks = matrices_of(self.experts.gate_up) + matrices_of(self.experts.down)
        resized = [[array[mx.array(sources)] for array in stack.arrays] for stack in stacks]
        mx.eval(resized)  # before any stack is replaced, so that a failure leaves the layer as it was
        for stack, arrays in zip(stacks, resized, strict=True):
            stack.arrays = arrays
        self.experts.held = len(sources)
        self._find_destinations()

    def _find_destinations(self) -> None:
        gate_up = matrices_of(self.experts.gate_up)
        if len(gate_up) == 1:  # fused: an expert's gate rows are above its up rows
            gate = self._destinations("gate_proj", gate_up[0], piece=0, pieces=2)
            up = self._destinations("up_proj", gate_up[0], piece=1, pieces=2)
        else:
            gate, up = self._destinations("gate_proj", gate_up[0]), self._destinations("up_proj", gate_up[1])
        self._projections = [gate, up, self._destinations("down_proj", *matrices_of(self.experts.down))]

    def _destinations(self, projection: str, stack: Linear, piece: int = 0, pieces: int = 1) -> list[Destination]:
        destinations = []
        for name, array in stack.tensors(f"{self._path}.{projection}").items():
            memory = _bytes_of(array).reshape(len(array), pieces, -1)[:, piece]
            destinations.append(Destination(name, memory, TYPE_NAMES[str(array.dtype)]))
        return destinations

    def fill(self, reader: Reader, slot: int, expert: int) -> list[Read]:
        """No unfinished work may read the slot, and none may be queued until these reads are done."""
        reads = []
        for tensors in self._projections:  # side by side, since a layer often lacks only one expert
            copies = [Copy(self._layout.expert(name, expert), memory[slot], dtype) for name, memory, dtype in tensors]
            reads.append(reader.start(copies))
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
    """The array's own buffer, which Metal shares with the host. MLX donates no buffer that is still referred to."""
    memory = np.asarray(memoryview(array.view(mx.uint8)))
    assert memory.flags.c_contiguous and memory.flags.writeable
    return memory


class Planned(NamedTuple):
    """A wave that waits for a buffer."""

    layer: int
    experts: list[int]


@dataclass(eq=False)
class Wave:
    """Experts with no slot of their own, which are read into one buffer together and then computed together."""

    layer: int
    experts: list[int]  # in the order of their slots
    buffer: int
    reads: list[Read]
    output: mx.array | None = None  # of the work that reads its buffer


class Waves:
    def __init__(self, layers: Sequence[Slots], size: int, expert_bytes: int, reader: Reader) -> None:
        """A wave has up to `size` experts, of at most `expert_bytes` each."""
        self._size, self._reader = size, reader
        buffers = [mx.zeros(buffer_bytes(size, expert_bytes), mx.uint8) for _ in range(BUFFERS)]
        self._slots = [[layer.within(buffer, size) for buffer in buffers] for layer in layers]
        self._planned: deque[Planned] = deque()
        self._reading: deque[Wave] = deque()
        self._computing: deque[Wave] = deque()
        self._free = list(range(BUFFERS))

    def start(self, layer: int, experts: list[int], likely_next: list[int]) -> None:
        """Begin to read `experts`, and after them to prefetch the next layer's `likely_next`."""
        wanted = set(experts)
        self._planned.clear()
        for wave in list(self._reading):  # prefetched for this layer, or left by a pass that failed
            if wave.layer == layer and wanted.intersection(wave.experts):
                wanted.difference_update(wave.experts)
            else:
                self._drop(wave)
        self._plan(layer, sorted(wanted))
        self._plan(layer + 1, likely_next)
        while self._computing:
            self._free_oldest()
        self._start_reads()

    def compute(self, layer: int, submit: Callable[[Slots, list[int]], mx.array | None]) -> None:
        """Calls `submit` with each of the layer's waves, once it has arrived: the device never waits for the disk."""
        while self._reading and self._reading[0].layer == layer:
            wave = self._reading[0]
            self._reader.finish(wave.reads)
            wave.output = submit(self._slots[layer][wave.buffer], wave.experts)
            self._computing.append(self._reading.popleft())
            # The device keeps the newest wave to work on while the host waits for those before it.
            while self._planned and len(self._computing) > 1:
                self._free_oldest()
                self._start_reads()

    def abandon(self) -> None:
        """After an error, so that a later pass does not meet the failed read again."""
        self._planned.clear()
        for wave in list(self._reading):
            self._drop(wave)

    def _plan(self, layer: int, experts: list[int]) -> None:
        for first in range(0, len(experts), self._size):
            self._planned.append(Planned(layer, experts[first : first + self._size]))

    def _start_reads(self) -> None:
        while self._planned and self._free:
            layer, experts = self._planned.popleft()
            wave = Wave(layer, experts, self._free.pop(), reads=[])
            self._reading.append(wave)
            for slot, expert in enumerate(experts):
                wave.reads += self._slots[layer][wave.buffer].fill(self._reader, slot, expert)

    def _free_oldest(self) -> None:
        wave = self._computing.popleft()
        self._free.append(wave.buffer)
        mx.eval(wave.output)

    def _drop(self, wave: Wave) -> None:
        self._reader.wait(wave.reads)  # an unfinished read would write over the buffer's next wave
        self._reading.remove(wave)
        self._free.append(wave.buffer)
