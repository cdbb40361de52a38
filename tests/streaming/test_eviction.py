"""Which experts keep their slots."""

import numpy as np

from exaone_mlx.streaming.eviction import Forecast, Residents


def test_experts_in_steady_use_outlast_a_burst_of_others():
    residents = Residents(experts=16, first=range(4))

    def misses(*experts):
        used = np.array(experts)
        absent = used[~residents.holds[used]]
        residents.observe(used[None])
        residents.admit(residents.make_room(absent, used))
        return len(absent)

    assert [misses(8, 9) + misses(10, 11) for _ in range(20)] == [4] + [0] * 19
    assert misses(0, 1) + misses(2, 3) + misses(4, 5) == 6
    assert misses(8, 9) + misses(10, 11) == 0  # LRU would have lost all four
    assert [misses(12, 13) for _ in range(20)][-1] == 0
    assert sorted(residents.slot_of[residents.holds]) == [0, 1, 2, 3]


def test_what_followed_a_pass_before_is_expected_again():
    forecast, phrase = Forecast(experts=40), np.random.default_rng(0).permutation(40).reshape(20, 1, 2)
    for token in range(1100):  # beyond the passes that are kept
        forecast.observe(phrase[token % 20])
        if token > 40:
            assert set(np.argsort(forecast.merit())[-2:]) == set(phrase[(token + 1) % 20].ravel())
