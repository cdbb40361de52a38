"""How long a pass of the 236B model is projected to take on an M3 Ultra. docs/performance.md has the sources."""

import math
from dataclasses import dataclass

from ..engine.speculate.draft_head import PASSES_BETWEEN_LISTS
from ..machine.plan import DRAFT_VOCABULARY, PREFILL_ROWS
from ..model.synthetic import REAL_WIDTH

ACCEPTANCE = 0.6  # of the MTP layer's drafts: the best that has been published for this model
MLX_LM_DECODE, MLX_LM_PREFILL = 28.2, 318  # tokens a second at 6 bits, published in mlx-lm's pull request 719
OUR_PREFILL = 1.04 * MLX_LM_PREFILL  # by counted arithmetic

# In milliseconds. Bytes are read at 726 GB/s, which fits mlx-lm's published speeds at 4, 6 and 8 bits.
FIXED, FIXED_DISPATCHES = 7.5, 1403  # the fixed time of a step with that many dispatches
DISPATCH = 0.0016
COMMITS = 1.6  # what wide command buffers save: 5% of a step, the least that others have measured up to the M3
OTHER_WEIGHTS = 11.0  # all but the routed experts, read once a pass
OTHER_ARITHMETIC, OTHER_ARITHMETIC_A_ROW = 1.5, 2.8
EXPERTS = 13.3  # reading the routed experts of one row
READ_BACK = 0.5  # the host waits for a pass with drafts before it launches the next
MTP_LAYER = 0.82
WHOLE_HEAD = 1.05
SHORTLIST = WHOLE_HEAD * DRAFT_VOCABULARY / REAL_WIDTH["vocab_size"]
NEW_SHORTLIST = (WHOLE_HEAD + 2 * SHORTLIST) / PASSES_BETWEEN_LISTS  # for each pass
# For each token of context: reading its 48 KiB of keys and values, and one row's 0.39 MFLOP on them at prefill's rate.
KV_READ, KV_ARITHMETIC = 6.8e-5, 2.7e-5
ROWS_PER_KV_READ = 8
GLOBAL_LAYERS = 12  # the last layer is one of them

# Assumed: the share of each draft's experts that an earlier row chose too, and how much of their time is saved.
OVERLAPS = (0.35, 0.47, 0.55)
OVERLAP_SAVING = 0.6
CHOSEN_SHARE = 8 / 128  # of a layer's experts, by one row


@dataclass(frozen=True)
class Computed:
    """One pass over one sequence."""

    kind: str  # "decode", "prefill" or "prefetch"
    position: int
    rows: int
    drafter_passes: int = 0


@dataclass(frozen=True)
class Setup:
    dispatches: int  # in a plain step
    experts_read_once: bool

    def seconds(self, computed: Computed) -> float:
        if computed.kind != "decode":
            return _prefill_seconds(computed, OUR_PREFILL, GLOBAL_LAYERS)
        rows, drafter_passes = computed.rows, computed.drafter_passes
        fixed = FIXED + DISPATCH * (self.dispatches - FIXED_DISPATCHES) - COMMITS
        other = max(OTHER_WEIGHTS, OTHER_ARITHMETIC + OTHER_ARITHMETIC_A_ROW * rows)
        expert_sets = float(rows)
        if self.experts_read_once:
            expert_sets -= OVERLAP_SAVING * sum(map(_overlap, range(1, rows)))
        drafting = READ_BACK if rows > 1 or drafter_passes else 0.0
        if drafter_passes:
            mtp_attention = computed.position * KV_READ / GLOBAL_LAYERS  # the MTP layer is one more
            drafting += NEW_SHORTLIST + drafter_passes * (MTP_LAYER + SHORTLIST + mtp_attention)
        return (fixed + other + EXPERTS * expert_sets + drafting + _attention(computed)) / 1000


EVERY_KERNEL = Setup(dispatches=701, experts_read_once=True)
NO_KERNEL = Setup(FIXED_DISPATCHES, experts_read_once=False)


def mlx_lm_seconds(computed: Computed) -> float:
    if computed.kind != "decode":
        # mlx-lm has no MTP layer to read the last layer's output, so that layer's attention is never computed.
        return _prefill_seconds(computed, MLX_LM_PREFILL, GLOBAL_LAYERS - 1)
    return 1 / MLX_LM_DECODE + _attention(computed) / 1000


def mlx_lm_passes(cached: int, prompt: int, reply: int) -> list[Computed]:
    """For one request, from its counts of tokens. The prompt's last token gets a decoding pass."""
    last = prompt - 1
    starts = range(cached, last, PREFILL_ROWS)
    chunks = [Computed("prefill", start, min(PREFILL_ROWS, last - start)) for start in starts]
    return chunks + [Computed("decode", position, 1) for position in range(last, last + reply)]


def _overlap(earlier_rows: int) -> float:
    by_chance = 1 - (1 - CHOSEN_SHARE) ** earlier_rows
    return max(OVERLAPS[min(earlier_rows, len(OVERLAPS)) - 1], by_chance)


def _attention(computed: Computed) -> float:
    reads = math.ceil(computed.rows / ROWS_PER_KV_READ)
    return computed.position * max(reads * KV_READ, computed.rows * KV_ARITHMETIC)


def _prefill_seconds(computed: Computed, tokens_a_second: float, global_layers: int) -> float:
    """A long chunk is bound by arithmetic, and a short one by reading the experts that its rows choose."""
    expert_sets = (1 - (1 - CHOSEN_SHARE) ** computed.rows) / CHOSEN_SHARE
    reading = FIXED + OTHER_WEIGHTS + EXPERTS * expert_sets
    arithmetic = 1000 * computed.rows / tokens_a_second
    mean_context = computed.position + computed.rows / 2
    attention = computed.rows * mean_context * KV_ARITHMETIC * global_layers / GLOBAL_LAYERS
    return (max(reading, arithmetic) + attention) / 1000
