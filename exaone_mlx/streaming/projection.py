"""Projects how fast a model of some size decodes on a Mac. docs/performance.md has the source of each figure."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config import Config
from ..machine import memory
from ..machine.plan import MemoryPlan, draft_head_bytes
from ..model.cache import CacheLayout
from .plan import ExpertSizes, PoolPlan

TYPICAL_CONTEXT = 32768  # tokens: a coding agent, some turns into its task
SSD_RATE = 5e9  # bytes a second: assumed of a Mac's own disk, where none is measured
ULTRA_RATE = 726e9  # bytes a second from memory, which fits mlx-lm's published speeds on an M3 Ultra
MAX_RATE = ULTRA_RATE * 2 / 3
FIXED_SECONDS = 7.5e-3  # of a step with our count of kernels, if no fused kernel wins its trial
WAKE_SECONDS = 0.5e-3  # assumed: until the host learns that a layer has missed
TABLE_BITS = 6.5  # for each weight of the embedding and of the head

# Published hit rates of an LRU pool while decoding, by the share of the experts that it holds.
# From curves.json in github.com/beatakouchnir/boyle (Apache-2.0).
SHARES = (0.05, 0.12, 0.2, 0.25, 0.3, 0.36, 0.45, 0.55, 0.64, 0.75, 0.9, 1.0)
GLM_5_2 = (0.3029, 0.5007, 0.6097, 0.6669, 0.7133, 0.7605, 0.8217, 0.8744, 0.9021, 0.9182, 0.9238, 0.924)
QWEN3_235B = (0.339, 0.5803, 0.7426, 0.8004, 0.8433, 0.886, 0.9329, 0.9607, 0.9731, 0.9777, 0.9787, 0.9787)


class Speed(NamedTuple):
    """Tokens a second, for one reply with no drafts. The two ends are equal if no expert is read from the disk."""

    low: float  # if the model routes like GLM-5.2, whose router is like K-EXAONE's
    high: float  # if it routes like Qwen3-235B
    slots: int  # how many of a layer's experts are in memory at that context, on average
    is_streamed: bool
    longest_context: int

    def __str__(self) -> str:
        low, high = (f"{speed:.0f}" if speed >= 10 else f"{speed:.1f}" for speed in (self.low, self.high))
        return low if low == high else f"{low}-{high}"


def project_speed(
    config: Config,
    size: int,
    expert_size: int,
    limit: int,
    context: int = TYPICAL_CONTEXT,
    disk_rate: float = SSD_RATE,
    memory_rate: float = MAX_RATE,
) -> Speed | None:
    """For a model of `size` bytes, `expert_size` of them routed experts, with `limit` bytes of memory to use.

    It is run as `load` would run it by default. None if it cannot run, even with its experts on the disk.
    """
    caches = CacheLayout(config, (*config.layers, config.mtp), mx.bfloat16.size)
    resident = MemoryPlan(caches, size + draft_head_bytes(config, _table_bytes(config)))
    sparse_layers = sum(layer.sparse for layer in config.layers)
    expert_bytes = expert_size // max(1, sparse_layers * config.experts)
    sizes = ExpertSizes(config.experts, (expert_bytes,) * sparse_layers, config.experts)

    is_streamed = bool(sparse_layers) and not memory.fits(resident, limit)
    pool = PoolPlan.within(resident, sizes, limit) if is_streamed else None
    plan = pool.memory if pool else resident
    if not memory.fits(plan, limit):
        return None
    longest_context = plan.context(limit)
    cache_bytes = caches.bytes_for(min(context, longest_context))
    slots = [config.experts] * sparse_layers  # by layer
    if pool:
        borrowing = pool.borrowing_layers(cache_bytes)
        slots = [pool.slots] * borrowing + [pool.own_slots] * (sparse_layers - borrowing)

    # A token reads its experts, its context, and all other weights but the embedding.
    routed = config.experts_per_token * expert_bytes  # in a layer
    others = size - expert_size - (0 if config.tied_head else _table_bytes(config))
    computing = FIXED_SECONDS + (others + sparse_layers * routed + cache_bytes) / memory_rate

    def tokens_per_second(hit_rates: tuple[float, ...]) -> float:
        seconds = computing
        for held in slots:
            misses = miss_rate(hit_rates, held / config.experts)
            chance_of_a_miss = 1 - (1 - misses) ** config.experts_per_token
            seconds += chance_of_a_miss * WAKE_SECONDS + misses * routed / disk_rate
        return 1 / seconds

    mean_slots = sum(slots) // max(1, sparse_layers)
    return Speed(tokens_per_second(GLM_5_2), tokens_per_second(QWEN3_235B), mean_slots, is_streamed, longest_context)


def miss_rate(hit_rates: tuple[float, ...], share: float) -> float:
    """The published pools began empty, so even a whole one missed. Ours begins with `share` of those experts."""
    first_uses = 1 - hit_rates[-1]
    return 1 - float(np.interp(share, (0, *SHARES), (0, *hit_rates))) - share * first_uses


def _table_bytes(config: Config) -> int:
    return int(config.vocab_size * config.hidden_size * TABLE_BITS / 8)
