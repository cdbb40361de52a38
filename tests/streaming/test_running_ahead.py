"""The host queues a layer's experts before it knows the routing, and runs the next layer again after a miss."""

import io
import re

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from exaone_mlx import load
from exaone_mlx.model.network import Block
from exaone_mlx.streaming import runner
from tests.support.pools import OPTIONS, pool, streamed
from tools.models import checkpoints
from tools.models.checkpoints import TINY, tokens

# In milliseconds. A step then takes 44, about as projected for the 236B model at 4.5 bits on a Max chip.
DEVICE_TIME = {"GatherMM": 0.175, "Matmul": 0.05}
OTHER_OPERATION = 0.002
HOST_OPERATION, HOST_SUBMISSION = 0.002, 0.05
WAKE_UP = 0.5
LAYERS = 48


class SimulatedDevice:
    """Keeps the clocks of a host and of a device that runs submitted graphs in order. MLX still computes the values."""

    def __init__(self, monkeypatch):
        self.now = self.busy_until = self.idle = 0.0
        self.queued_at_waits = []  # for each wait, the time of the work that was queued after the awaited work
        self._ends = {}  # by the id of an array, which is kept alive beside it
        self._carried = {}
        self._async_eval, self._eval, self._depends = mx.async_eval, mx.eval, mx.depends
        monkeypatch.setattr(mx, "async_eval", self._submit)
        monkeypatch.setattr(mx, "eval", self._wait)
        monkeypatch.setattr(mx, "depends", self._carry)
        monkeypatch.setattr(mx, "synchronize", lambda *_: self._wait())

    def _carry(self, token, arrays):
        marker = self._depends(token, arrays)
        self._carried[id(marker)] = arrays
        return marker

    def _submit(self, *trees):
        arrays, graph = list(arrays_in(trees)), io.StringIO()
        mx.export_to_dot(graph, *arrays)
        operations = re.findall(r'label ="(\w+)', graph.getvalue())
        if operations:
            self.now += HOST_SUBMISSION + HOST_OPERATION * len(operations)
            self.idle += max(0, self.now - self.busy_until)
            work = sum(DEVICE_TIME.get(name, OTHER_OPERATION) for name in operations)
            self.busy_until = max(self.now, self.busy_until) + work
        for array in arrays_in([arrays, [self._carried.pop(id(each), []) for each in arrays]]):
            self._ends.setdefault(id(array), (self.busy_until, array))
        self._async_eval(*trees)

    def _wait(self, *trees):
        self._submit(*trees)
        end = max((self._ends[id(array)][0] for array in arrays_in(trees)), default=self.busy_until)
        if end + WAKE_UP > self.now:
            self.queued_at_waits.append(self.busy_until - end)
            self.now = end + WAKE_UP
        self._eval(*trees)


def arrays_in(tree):
    if isinstance(tree, mx.array):
        yield tree
    elif tree is not None:
        for branch in tree:
            yield from arrays_in(branch)


def simulate(folder, **settings):
    """The mean of some decoding steps: their time, and the device's idle time; and the least queued during a wait."""
    with pytest.MonkeyPatch.context() as monkeypatch, load(folder, **settings) as llm:
        device, marks, engine = SimulatedDevice(monkeypatch), [], llm.worker.engine
        step = engine.step

        def marked_step(now):
            marks.append((device.now, device.idle, len(device.queued_at_waits)))
            step(now)

        monkeypatch.setattr(engine, "step", marked_step)
        llm.generate(tokens(5), num_draft_tokens=0, **OPTIONS)
    first, last = marks[3], marks[6]
    return (last[0] - first[0]) / 3, (last[1] - first[1]) / 3, min(device.queued_at_waits[first[2] : last[2]])


def test_a_step_with_no_miss_keeps_a_slow_waking_device_busy(tmp_path, monkeypatch):
    kinds = {"is_moe_layer": [False, True], "mlp_layer_types": ["dense", "sparse"]}
    deep = {name: [dense] + [sparse] * (LAYERS - 1) for name, (dense, sparse) in kinds.items()}
    deep |= {"layer_types": TINY["layer_types"] * (LAYERS // 4), "num_hidden_layers": LAYERS}
    folder = checkpoints.write(tmp_path, TINY | deep)

    resident, _, _ = simulate(folder)
    step, idle, least_queued = simulate(folder, stream_experts=True)
    assert step <= 1.1 * resident
    assert least_queued >= 2 * DEVICE_TIME["GatherMM"] and idle < WAKE_UP  # only the last layer has none after it

    monkeypatch.setattr(runner, "MOST_MISSING_LAYERS", -1)
    waiting, _, _ = simulate(folder, stream_experts=True)
    assert waiting > 1.3 * resident


@pytest.fixture
def blocks_run(monkeypatch):
    calls, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    return calls


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_layers_that_run_again_leave_the_right_keys_and_values(folder, monkeypatch, blocks_run, kv_bits):
    monkeypatch.setattr(runner, "MOST_MISSING_LAYERS", 1)
    prompts, options = [tokens(length, seed=length) for length in (3, 20, 25)], OPTIONS | {"max_tokens": 20}
    with load(folder, kv_bits=kv_bits) as whole, streamed(folder, 12, kv_bits=kv_bits) as llm:
        for depth in (0, 2):
            replies, counts = [], []
            for model in (whole, llm):
                blocks_run.clear()
                replies.append(
                    [each.tokens for each in model.generate_batch(prompts, num_draft_tokens=depth, **options)]
                )
                counts.append(len(blocks_run))
            assert replies[0] == replies[1] and counts[1] > counts[0] + 10


def test_tokens_are_the_resident_models_in_quantized_bfloat16(folder, tmp_path):
    mlx_lm.convert(str(folder), str(tmp_path / "model"), True, 32, 5, dtype="bfloat16")
    options = OPTIONS | {"max_tokens": 24, "temperature": 0, "num_draft_tokens": 0}
    with load(tmp_path / "model") as whole, streamed(tmp_path / "model", 24) as llm:
        for prompt in (tokens(5), tokens(70)):
            assert llm.generate(prompt, **options).tokens == whole.generate(prompt, **options).tokens
        assert 0.7 < llm.expert_traffic.hit_rate < 1


def test_no_layer_runs_twice_while_most_layers_miss(folder, blocks_run):
    with streamed(folder, 2) as llm:
        llm.logits(tokens(1))
        blocks_run.clear()
        llm.logits(tokens(1))
    assert len(blocks_run) == TINY["num_hidden_layers"]


def test_a_batch_of_over_64_replies_is_not_taken_for_prefill(folder):
    with streamed(folder, 4, decode_concurrency=70, prompt_cache_bytes=0) as llm:
        before = [residents.holds.copy() for residents in pool(llm).residents]
        llm.generate_batch([[200]] * 70, **OPTIONS | {"max_tokens": 2, "num_draft_tokens": 0})
        assert not np.array_equal(before, [residents.holds for residents in pool(llm).residents])
