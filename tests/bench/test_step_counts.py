"""The size of one decoding step's graph at K-EXAONE-236B's shapes, and the speed that the docs project from it."""

import mlx.core as mx
import pytest

from exaone_mlx.bench.projection import EVERY_KERNEL, NO_KERNEL
from tools.measure import counts, projection


def test_a_concatenation_counts_by_its_parts_even_when_compiled():
    ones = mx.ones(2)
    mx.eval(ones)
    join = mx.compile(lambda x: mx.concatenate([x, x, x]))
    assert counts._operations([join(join(ones))]) == {"Concatenate": 6}


def test_a_step_has_fewer_operations_than_mlx_lms():
    theirs, stock, fused, *_ = counts.count().values()
    assert 500 < stock["operations"] < 0.85 * theirs["operations"]
    assert 48 * 10 < fused["kernels"] <= 710 < stock["kernels"]
    assert (stock["kernels"], fused["kernels"]) == (NO_KERNEL.dispatches, EVERY_KERNEL.dispatches)
    # Without kernels, a step's 17.65 GB at 726 GB/s, and about 5.9 ms more.
    assert 1000 / projection.tokens_per_second(NO_KERNEL, acceptance=0) == pytest.approx(30.2, abs=0.2)
