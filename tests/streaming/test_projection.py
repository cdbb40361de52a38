"""The projected speed of a model on a Mac."""

import pytest

from exaone_mlx.config import Config
from exaone_mlx.converter.options import Options
from exaone_mlx.converter.recipe import Recipe
from exaone_mlx.machine.memory import usable_on_mac
from exaone_mlx.model.synthetic import REAL_WIDTH, raw_config
from exaone_mlx.streaming.projection import GLM_5_2, QWEN3_235B, ULTRA_RATE, miss_rate, project_speed
from exaone_mlx.support.units import GIB

CONFIG = Config.parse(raw_config(REAL_WIDTH))


def projected(installed_gb, options, **keywords):
    summary = Recipe(CONFIG, mtp=True, itemsize=2, options=options).summary()
    return project_speed(CONFIG, summary.size, summary.expert_size, usable_on_mac(installed_gb * GIB), **keywords)


@pytest.mark.parametrize("curve", [GLM_5_2, QWEN3_235B])
def test_misses_fall_from_all_to_none(curve):
    rates = [miss_rate(curve, slots / 128) for slots in range(129)]
    assert rates[0] == 1 and rates[-1] == pytest.approx(0) and rates == sorted(rates, reverse=True)


@pytest.mark.parametrize(("bits", "published"), [(4, 37.4), (6, 28.2), (8, 23.6)])
def test_a_model_in_memory_is_near_mlx_lms_published_speed(bits, published):
    speed = projected(512, Options(q_bits=bits), context=1024, memory_rate=ULTRA_RATE)
    assert not speed.is_streamed and published < speed.low == speed.high < 1.1 * published


def test_more_memory_and_a_faster_disk_are_faster():
    small, medium, large = (projected(gb, Options(bpw=4.5)) for gb in (64, 96, 128))
    assert small.low < small.high < medium.low < medium.high < large.low < large.high
    assert projected(64, Options(bpw=4.5), disk_rate=10e9).low > 1.7 * small.low
    assert str(small) == f"{small.low:.1f}-{small.high:.1f}" and projected(16, Options()) is None


def test_four_and_a_half_bits_reach_15_tokens_a_second_on_128_gb_unless_the_context_is_long():
    speed = projected(128, Options(bpw=4.5))
    assert speed.is_streamed and speed.low >= 15
    long = projected(128, Options(bpw=4.5), context=speed.longest_context)
    assert long.slots < speed.slots and long.low < 15
