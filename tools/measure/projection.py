"""Projects the default conversion's decoding speed on an M3 Ultra: python -m tools.measure.projection

docs/performance.md has the source of each figure.
"""

from exaone_mlx.bench.projection import EVERY_KERNEL, MLX_LM_DECODE, NO_KERNEL, OVERLAPS, Computed, Setup
from exaone_mlx.support.units import table

ACCEPTANCES = {"plain": 0, "acceptance 0.6": 0.6, "acceptance 0.8": 0.8, "acceptance 0.9": 0.9}
SETUPS = {"every kernel wins": EVERY_KERNEL, "no kernel wins": NO_KERNEL}


def tokens_per_second(setup: Setup, acceptance: float) -> float:
    """At the best fixed depth, in a short context."""
    speeds = []
    for drafts in range(1 + len(OVERLAPS)):
        tokens = sum(acceptance**position for position in range(1 + drafts))
        speeds.append(tokens / setup.seconds(Computed("decode", 0, 1 + drafts, drafter_passes=drafts)))
    return max(speeds)


def main() -> None:
    rows = []
    for name, setup in SETUPS.items():
        speeds = [tokens_per_second(setup, acceptance) for acceptance in ACCEPTANCES.values()]
        rows.append([name, *(f"{speed / MLX_LM_DECODE:.2f}x ({speed:.0f})" for speed in speeds)])
    print("Projected, not measured: the speed-up over mlx-lm at 6 bits, and tokens a second.")
    print(table(["", *ACCEPTANCES], rows))


if __name__ == "__main__":
    main()
