"""The speed of decoding with streamed experts. A projection: docs/performance.md has its sources."""

from typing import NamedTuple

import numpy as np

from ..units import format_bytes
from .plan import PoolPlan

SSD_RATE = 5e9  # bytes a second: assumed of a Mac's own disk, where none is measured
# mlx-lm's published speeds on an M3 Ultra fit 9.3 ms + bytes / 726 GB/s. A Max chip has two thirds of its bandwidth.
FIXED_SECONDS = 9.3e-3
MEMORY_RATE = 726e9 * 2 / 3
SYNCHRONISATION_SECONDS = 0.25e-3  # assumed, for each layer

# The share of a token's experts that must be read, by the share that is in memory. Measured on a trained 1.3B MoE.
RESIDENT_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
MISS_RATES = (1.0, 0.435, 0.18, 0.054, 0.0)


class Projection(NamedTuple):
    slots: int
    experts: int
    disk_rate: float
    read_per_token: int
    tokens_per_second: float
    least_tokens_per_second: float  # if routing had no pattern at all

    def __str__(self) -> str:
        return (
            f"{self.slots} of each layer's {self.experts} experts in memory, and {format_bytes(self.read_per_token)} "
            f"a token from a {self.disk_rate / 1e9:.1f} GB/s disk: a projected {self.tokens_per_second:.1f} tokens "
            f"a second, or {self.least_tokens_per_second:.1f} if routing has no pattern"
        )


def project(pool: PoolPlan, disk_rate: float = SSD_RATE) -> Projection:
    """For one reply with no drafts, on a Max chip."""
    sizes = pool.sizes
    routed = pool.memory.layout.config.experts_per_token * sum(sizes.layers)
    others = pool.memory.weights - sizes.pool_bytes(pool.slots)
    computing = FIXED_SECONDS + (others + routed) / MEMORY_RATE + len(sizes.layers) * SYNCHRONISATION_SECONDS
    read = routed * float(np.interp(pool.share, RESIDENT_SHARES, MISS_RATES))
    read_at_most = routed * (1 - pool.share)
    return Projection(
        pool.slots,
        sizes.count,
        disk_rate,
        int(read),
        tokens_per_second=1 / (computing + read / disk_rate),
        least_tokens_per_second=1 / (computing + read_at_most / disk_rate),
    )
