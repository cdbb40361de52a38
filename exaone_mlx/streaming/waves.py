"""Experts that get no slot in their layer, as in prefill, pass through a ring of buffers that all layers share."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from .reader import Read, Reader
from .slots import Slots, buffer_bytes

# While one is computed and the one before it ends, two are being read.
BUFFERS = 4


class Planned(NamedTuple):
    """A wave that waits for a buffer."""

    layer: int
    experts: list[int]


@dataclass(eq=False)
class Wave:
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
        """Begin to read `experts`, and after them some that the next layer will probably want."""
        wanted = set(experts)
        self._planned.clear()
        for wave in list(self._reading):  # read ahead for this layer, or left by a pass that failed
            if wave.layer == layer and wanted.intersection(wave.experts):
                wanted.difference_update(wave.experts)
            else:
                self._drop(wave)
        self._plan(layer, sorted(wanted))
        self._plan(layer + 1, likely_next)
        while self._computing:
            self._free_oldest()
        self._read_on()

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
                self._read_on()

    def abandon(self) -> None:
        """After an error, so that a later pass does not meet it again."""
        self._planned.clear()
        for wave in list(self._reading):
            self._drop(wave)

    def _plan(self, layer: int, experts: list[int]) -> None:
        for first in range(0, len(experts), self._size):
            self._planned.append(Planned(layer, experts[first : first + self._size]))

    def _read_on(self) -> None:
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
        self._reader.wait(wave.reads)  # until then they would write over the buffer's next wave
        self._reading.remove(wave)
        self._free.append(wave.buffer)
