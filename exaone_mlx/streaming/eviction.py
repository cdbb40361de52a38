"""Which of a layer's experts have slots. Nothing here can change a reply, only how much is read for it."""

import numpy as np

# An expert's merit is its recent share of the rows, over a phrase and over a topic.
MEMORIES = np.array([[0.8], [0.98]], np.float32)
WEIGHTS = np.array([0.3, 0.7], np.float32)


class Residents:
    def __init__(self, experts: int, slots: int) -> None:
        """At first, expert i is in slot i."""
        self.holds = np.arange(experts) < slots
        self.slot_of = np.arange(experts, dtype=np.uint32)  # only of those that it holds
        self._vacant: list[int] = []
        self._shares = np.zeros((len(MEMORIES), experts), np.float32)

    def observe(self, routing: np.ndarray) -> None:
        """A pass counts as one token, however many rows it has. So a short prompt pushes out no expert in use."""
        share = np.bincount(routing.ravel(), minlength=self.holds.size) / len(routing)
        self._shares += (1 - MEMORIES) * (share - self._shares)

    def make_room(self, absent: np.ndarray, used: np.ndarray) -> dict[int, int]:
        """Slots for those of `absent` that are worth more than what they replace. The `used` experts stay.

        The slots are vacant until `admit`, so a read that fails leaves no wrong expert behind.
        """
        merit = self._merit()
        is_evictable = self.holds.copy()
        is_evictable[used] = False
        (evictable,) = np.nonzero(is_evictable)
        victims = evictable[np.argsort(-merit[evictable])].tolist()  # the worst is last
        slots: dict[int, int] = {}
        for expert in absent[np.argsort(-merit[absent])].tolist():
            if len(slots) == len(self._vacant):
                if not victims or merit[victims[-1]] >= merit[expert]:
                    break
                victim = victims.pop()
                self.holds[victim] = False
                self._vacant.append(int(self.slot_of[victim]))
            slots[expert] = self._vacant[len(slots)]
        return slots

    def admit(self, slots: dict[int, int]) -> None:
        """They have been read into the slots that `make_room` gave."""
        for expert, slot in slots.items():
            self._vacant.remove(slot)
            self.holds[expert], self.slot_of[expert] = True, slot

    def best_absent(self, count: int) -> list[int]:
        (absent,) = np.nonzero(~self.holds)
        return absent[np.argsort(-self._merit()[absent], kind="stable")[:count]].tolist()

    def _merit(self) -> np.ndarray:
        return WEIGHTS @ self._shares
