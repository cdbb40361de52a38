"""Which of a layer's experts have slots. Nothing here can change a reply, only how much is read for it."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

NO_SLOT = 2**16  # more than any model has experts

# Tuned on a trained MoE's routing, with tools.measure.eviction.
PASSES_KEPT = 1024
RECENCY_WEIGHT, RECENCY_DECAY = 0.07, 0.93  # the latest pass's weight, and what is left of it after each pass
SHARPNESS = 20  # how strongly the passes that are most like the latest are preferred, as its precedents
SEQUEL_WEIGHT, SEQUEL_DECAY, SEQUEL_PASSES = 0.9, 0.7, 12  # for the passes that came after a precedent

RECENCY = RECENCY_WEIGHT * RECENCY_DECAY ** np.arange(PASSES_KEPT)[::-1]  # by pass; the latest is last
SEQUEL = np.append(0, SEQUEL_WEIGHT * SEQUEL_DECAY ** np.arange(SEQUEL_PASSES))  # by distance from the precedent


class Forecast:
    """How much each expert is about to be used: as it was lately, and as it was after passes like the latest.

    Routing follows the token, and text repeats itself, so what came after a similar pass tends to come again.
    """

    def __init__(self, experts: int) -> None:
        self._shares = np.zeros((PASSES_KEPT, experts), np.float32)  # a ring: each expert's share of a pass's rows
        self._passes = 0

    def observe(self, routing: np.ndarray) -> None:
        """A pass counts as one token, however many rows it has. So a short prompt pushes out no expert in use."""
        counts = np.bincount(routing.ravel(), minlength=self._shares.shape[1])
        self._shares[self._passes % PASSES_KEPT] = counts / len(routing)
        self._passes += 1

    def merit(self) -> np.ndarray:
        oldest = self._passes % PASSES_KEPT
        latest = self._shares[oldest - 1]
        if not self._passes:
            return latest

        # 1. How alike each earlier pass is to the latest, in time order.
        likeness = np.roll(self._shares @ latest, -oldest)[:-1] / (latest @ latest)
        precedents = np.exp(SHARPNESS * (likeness - likeness.max()))
        precedents /= precedents.sum()

        # 2. A pass counts for being recent, and for coming soon after a precedent.
        weights = RECENCY + np.convolve(precedents, SEQUEL)[:PASSES_KEPT]
        return np.roll(weights, oldest).astype(np.float32) @ self._shares


class Residents:
    """The experts of one layer that have slots."""

    def __init__(self, experts: int, first: Sequence[int]) -> None:
        """There is a slot for each of the `first` experts, which come best first."""
        self._experts = experts
        self._forecast = Forecast(experts)
        self.place(first, len(first))

    def place(self, held: Sequence[int], slots: int) -> None:
        """There are now `slots` slots, and the first of them have the `held` experts."""
        self.slot_of = np.full(self._experts, NO_SLOT, np.uint32)
        self.slot_of[list(held)] = np.arange(len(held))
        self.table = mx.array(self.slot_of)  # the device's copy
        self._vacant = list(range(len(held), slots))

    @property
    def holds(self) -> np.ndarray:
        return self.slot_of != NO_SLOT

    def ranked(self) -> list[int]:
        """Every expert: those that have slots and then the others, each best first."""
        return np.lexsort((self.slot_of, -self._forecast.merit(), ~self.holds)).tolist()

    def observe(self, routing: np.ndarray) -> None:
        self._forecast.observe(routing)

    def make_room(self, absent: np.ndarray, used: np.ndarray) -> dict[int, int]:
        """Slots for those of `absent` that are worth more than what they replace. The `used` experts stay.

        The slots are vacant until `admit`, so a read that fails leaves no wrong expert behind.
        """
        if not len(absent):
            return {}
        merit = self._forecast.merit()
        is_evictable = self.holds
        is_evictable[used] = False
        (evictable,) = np.nonzero(is_evictable)
        # The worst is last. Of experts that have not been used, the better were placed in the earlier slots.
        victims = evictable[np.lexsort((self.slot_of[evictable], -merit[evictable]))].tolist()
        slots: dict[int, int] = {}
        for expert in absent[np.argsort(-merit[absent])].tolist():
            if len(slots) == len(self._vacant):
                if not victims or merit[victims[-1]] >= merit[expert]:
                    break
                victim = victims.pop()
                self._vacant.append(int(self.slot_of[victim]))
                self.slot_of[victim] = NO_SLOT
            slots[expert] = self._vacant[len(slots)]
        self.table = mx.array(self.slot_of)
        return slots

    def admit(self, slots: dict[int, int]) -> None:
        """The experts have been read into the slots that `make_room` gave them."""
        for expert, slot in slots.items():
            self._vacant.remove(slot)
            self.slot_of[expert] = slot
        self.table = mx.array(self.slot_of)

    def best_absent(self, count: int) -> list[int]:
        return self.ranked()[self.holds.sum() :][:count]
