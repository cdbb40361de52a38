"""Misses of the pool's policy, LRU's and the optimal one's: python -m tools.measure.eviction ROUTING.npz [TEXT]

The routing comes from tools.measure.routing, and is replayed one token at a time. TEXT is held_out, or tuning.
"""

import sys

import numpy as np

from exaone_mlx.streaming.eviction import Residents
from exaone_mlx.support.units import table

SHARES = (0.25, 0.5, 0.75)


def ours(routing: np.ndarray, experts: int, slots: int) -> int:
    """`routing` is one layer's, [tokens, experts per token]."""
    residents, misses = Residents(experts, range(slots)), 0
    for used in routing:
        absent = used[~residents.holds[used]]
        misses += len(absent)
        residents.observe(used[None])
        residents.admit(residents.make_room(absent, used))
    return misses


def least_recently_used(routing: np.ndarray, experts: int, slots: int) -> int:
    held, misses = list(range(slots)), 0
    for used in routing.tolist():
        misses += sum(expert not in held for expert in used)
        held = [*(expert for expert in held if expert not in used), *used][-slots:]
    return misses


def optimal(routing: np.ndarray, experts: int, slots: int) -> int:
    """Belady's: of what is held or has just been read, keep what will be wanted soonest."""
    next_use = np.full((len(routing) + 1, experts), len(routing))
    for token in reversed(range(len(routing))):
        next_use[token] = next_use[token + 1]
        next_use[token, routing[token]] = token
    held, misses = set(range(slots)), 0
    for token, used in enumerate(routing.tolist()):
        misses += len(set(used) - held)
        held = set(sorted(held.union(used), key=next_use[token + 1].__getitem__)[:slots])
    return misses


def main(path: str, text: str = "held_out") -> None:
    recorded = np.load(path)
    layers, experts = recorded[text].astype(int), int(recorded["experts"])
    rows = []
    for share in SHARES:
        lru, own, best = (
            sum(policy(routing, experts, int(share * experts)) for routing in layers) / layers.size
            for policy in (least_recently_used, ours, optimal)
        )
        rows.append([f"{share:.0%}", f"{lru:.1%}", f"{own:.1%}", f"{best:.1%}", f"{(lru - own) / (lru - best):.0%}"])
    print(f"Misses among the chosen experts, in {layers.shape[1]} tokens of {len(layers)} layers:")
    print(table(["In memory", "LRU", "Ours", "Optimal", "Gap closed"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
