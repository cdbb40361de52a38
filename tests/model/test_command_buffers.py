"""The limits that Metal's command buffers have when each part of a pass is encoded."""

from collections import defaultdict

import mlx.core as mx
import pytest

from exaone_mlx import load
from exaone_mlx.model.runner import Runner
from tests.support.mac import pretend_mac
from tests.support.processes import run
from tools.models import checkpoints

OPERATIONS, ELEMENTS = "MLX_MAX_OPS_PER_BUFFER", "MLX_MAX_MB_PER_BUFFER"
MLX_DEFAULT = 50


def limits_now():
    return mx.config.get(OPERATIONS, MLX_DEFAULT), mx.config.get(ELEMENTS, MLX_DEFAULT)


def limits_by_rows(monkeypatch, folder, **settings):
    """What MLX would read in each submission, by its rows: prompts of 20 and 33 tokens, and batches of 2 and 12."""
    seen, read = defaultdict(set), []
    async_eval, submit = mx.async_eval, Runner.submit

    def noting_limits(*arrays):
        read.append(limits_now())
        async_eval(*arrays)

    def noting_rows(runner, arrays, spans):
        finished = submit(runner, arrays, spans)
        seen[sum(span.rows for span in spans)].add(read[-1])
        return finished

    monkeypatch.setattr(Runner, "submit", noting_rows)
    monkeypatch.setattr(mx, "async_eval", noting_limits)
    with load(folder, **settings) as llm:
        for batch in (2, 12):
            prompts = [checkpoints.tokens(9, seed) for seed in range(batch)]
            llm.generate_batch(prompts, max_tokens=4, num_draft_tokens=0, ignore_eos=True)
        for length in (20, 33):
            llm.generate(checkpoints.tokens(length, seed=length), max_tokens=1)
    assert {2, 12, 20, 33} < set(seen) and max(seen) > 64
    return seen


@pytest.mark.parametrize(
    ("settings", "wide"), [({}, {1, 2, 20}), ({"memory_limit": "1GB"}, {1, 2, 20}), ({"kv_bits": 8}, {1, 2})]
)
def test_only_passes_with_few_temporaries_get_wide_command_buffers(tiny_folder, monkeypatch, settings, wide):
    pretend_mac(monkeypatch, 64)
    # Four layers of K-EXAONE 2.0 at 8 bits: four codes a word, and a scale and a bias for every 64.
    submission = 4 * 256 * 3 * 2048 * 6144 * (1 / 4 + 2 / 64) / 2**20
    for rows, [(operations, elements)] in limits_by_rows(monkeypatch, tiny_folder, **settings).items():
        if rows in wide:
            assert operations > MLX_DEFAULT and elements > submission
        else:
            assert operations == elements == MLX_DEFAULT


def test_a_users_limits_hold_but_never_widen_a_long_pass(tiny_folder, monkeypatch):
    pretend_mac(monkeypatch, 256)
    monkeypatch.setenv(OPERATIONS, "20")
    monkeypatch.setenv(ELEMENTS, "4000")
    seen = limits_by_rows(monkeypatch, tiny_folder)
    assert seen[2] == {(20, 4000)} and seen[12] == {(20, MLX_DEFAULT)}


def test_the_rest_of_the_process_keeps_the_limits_that_mlx_chooses():
    program = f"""
import pytest, mlx.core as mx, exaone_mlx
from tests.support.mac import pretend_mac
pretend_mac(pytest.MonkeyPatch(), 192)
exaone_mlx.load().generate("Hello", max_tokens=2)
print(mx.config.get({OPERATIONS!r}, 40), mx.config.get({ELEMENTS!r}, 40))
"""
    assert run("-c", program).stdout.split() == ["40", "40"]
