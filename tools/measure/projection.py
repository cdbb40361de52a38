"""Projects the default conversion's decoding speed on an M3 Ultra: python -m tools.measure.projection

docs/performance.md has the source of each figure.
"""

from dataclasses import dataclass

from exaone_mlx.engine.speculate.draft_head import PASSES_BETWEEN_LISTS
from exaone_mlx.machine.plan import DRAFT_VOCABULARY
from exaone_mlx.model.synthetic import REAL_WIDTH
from exaone_mlx.support.units import table
from tools.measure import counts

MLX_LM_6_BIT_TOKENS_PER_SECOND = 28.2  # published, in mlx-lm's pull request 719
ACCEPTANCES = {"plain": 0, "acceptance 0.6": 0.6, "acceptance 0.8": 0.8, "acceptance 0.9": 0.9}

# In milliseconds. Bytes are read at 726 GB/s, which fits mlx-lm's published speeds at 4, 6 and 8 bits.
FIXED, FIXED_KERNELS = 7.5, 1403  # the fixed time of a step with that many kernels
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

# Assumed: the share of each draft's experts that an earlier row chose too, and how much of their time is saved.
OVERLAPS = (0.35, 0.47, 0.55)
OVERLAP_SAVING = 0.6


@dataclass(frozen=True)
class Setup:
    kernels: int  # in a plain step
    experts_read_once: bool

    def milliseconds(self, drafts: int) -> float:
        fixed = FIXED + DISPATCH * (self.kernels - FIXED_KERNELS) - COMMITS
        rows = 1 + drafts
        other = max(OTHER_WEIGHTS, OTHER_ARITHMETIC + OTHER_ARITHMETIC_A_ROW * rows)
        expert_sets = float(rows)
        if self.experts_read_once:
            expert_sets -= OVERLAP_SAVING * sum(OVERLAPS[:drafts])
        drafting = READ_BACK + NEW_SHORTLIST + drafts * (MTP_LAYER + SHORTLIST) if drafts else 0.0
        return fixed + other + EXPERTS * expert_sets + drafting

    def tokens_per_second(self, acceptance: float) -> float:
        """At the best fixed depth."""
        speeds = []
        for drafts in range(1 + len(OVERLAPS)):
            tokens = sum(acceptance**position for position in range(1 + drafts))
            speeds.append(1000 * tokens / self.milliseconds(drafts))
        return max(speeds)


def main() -> None:
    counted = counts.count()
    setups = {
        "every kernel wins": Setup(counted[counts.FUSED]["kernels"], experts_read_once=True),
        "no kernel wins": Setup(counted[counts.STOCK]["kernels"], experts_read_once=False),
    }
    rows = []
    for name, setup in setups.items():
        speeds = [setup.tokens_per_second(acceptance) for acceptance in ACCEPTANCES.values()]
        rows.append([name, *(f"{speed / MLX_LM_6_BIT_TOKENS_PER_SECOND:.2f}x ({speed:.0f})" for speed in speeds)])
    print("Projected, not measured: the speed-up over mlx-lm at 6 bits, and tokens a second.")
    print(table(["", *ACCEPTANCES], rows))


if __name__ == "__main__":
    main()
