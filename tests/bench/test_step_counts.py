"""The size of one decoding step's graph at K-EXAONE-236B's shapes, and the speed that the docs project from it."""

import pytest

from tools.measure import counts, projection


def test_a_step_has_fewer_operations_than_mlx_lms():
    theirs, stock, fused, *_ = counts.count().values()
    assert 500 < stock["operations"] < 0.75 * theirs["operations"]
    assert 48 * 10 < fused["kernels"] <= 800 < stock["kernels"]
    # Without kernels, a step's 17.65 GB at 726 GB/s, and about 5.9 ms more.
    without_kernels = projection.Setup(stock["kernels"], experts_read_once=False)
    assert 1000 / without_kernels.tokens_per_second(acceptance=0) == pytest.approx(30.2, abs=0.2)
