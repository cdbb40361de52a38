"""The host runs ahead of the device, and that never makes MLX copy a KV buffer."""

import statistics
import time

import mlx.core as mx
import pytest

from exaone_mlx import load
from exaone_mlx.engine.request import Request, Sampling
from exaone_mlx.model import runner
from exaone_mlx.model.cache import GlobalCache, WindowCache
from exaone_mlx.model.runner import Runner
from tools.models import checkpoints
from tools.models.checkpoints import TINY, tokens


def seconds_to_evaluate(array):
    started = time.perf_counter()
    mx.eval(array)
    return time.perf_counter() - started


@pytest.fixture
def ballast_seconds(monkeypatch):
    """Ends every submission with one slow operation, and gives the time that it takes.

    Any wait for a pass uses that time up, be it eval, item, tolist, numpy, synchronize or a lazy slice behind it.
    """
    noise, submit = mx.random.normal((400_000,)), Runner.submit
    mx.eval(noise)

    def ballast(after):
        return mx.argsort(mx.depends(noise, after), stream=mx.cpu)

    monkeypatch.setattr(Runner, "submit", lambda self, arrays, spans: submit(self, [ballast(arrays)], spans))
    return min(seconds_to_evaluate(ballast([noise])) for _ in range(3))


@pytest.mark.parametrize("top_logprobs", [None, 2])
def test_a_token_is_delivered_while_the_next_pass_is_unfinished(tiny, ballast_seconds, top_logprobs):
    remaining = []

    def listener(update):  # on the engine's thread
        for sequence in tiny.worker.engine.running:
            if update.tokens and sequence.pending is not None:
                remaining.append(seconds_to_evaluate(sequence.pending))

    tiny.worker.submit(Request(tokens(20), 12, Sampling(), depth=0, top_logprobs=top_logprobs), listener)
    tiny.wait_until_idle()
    assert len(remaining) == 10  # all but the first token, which ends the prefill, and the last
    assert statistics.median(remaining) > ballast_seconds / 10


def test_a_pass_is_built_while_the_last_is_unfinished(tiny, ballast_seconds, monkeypatch):
    remaining, trunk = [], Runner.trunk

    def timed_trunk(self, inputs, *rest):
        remaining.append(seconds_to_evaluate(inputs))
        return trunk(self, inputs, *rest)

    monkeypatch.setattr(Runner, "trunk", timed_trunk)
    tiny.generate(tokens(20), max_tokens=12, num_draft_tokens=0, ignore_eos=True)
    assert statistics.median(remaining) > ballast_seconds / 10


class SlowDevice:
    """Keeps the books of a device that finishes nothing until the host waits for it.

    MLX's CPU backend cannot play this part: it stalls the host after a hundred operations, and Metal does not.
    """

    def __init__(self, monkeypatch):
        self.queue = []  # of (arrays, the KV buffers that they use)
        self.building = set()
        self.copies = 0
        self.queued_at_submission = []
        self._wrap(monkeypatch, GlobalCache, "extend", lambda cache, *_: self.building.add(id(cache.arrays)))
        self._wrap(monkeypatch, mx, "async_eval", self._submit)
        self._wrap(monkeypatch, mx, "eval", self._finish_through)
        self._wrap(monkeypatch, mx, "synchronize", self.queue.clear)
        # Results are computed by the submission that depends on them.
        self._depends = {}
        depends = mx.depends

        def noting(token, arrays):
            marker = depends(token, arrays)
            self._depends[id(marker)] = arrays
            return marker

        monkeypatch.setattr(mx, "depends", noting)

    @staticmethod
    def _wrap(monkeypatch, owner, name, note):
        original = getattr(owner, name)

        def noted(*arguments):
            note(*arguments)
            return original(*arguments)

        monkeypatch.setattr(owner, name, noted)

    def _submit(self, array):
        self.copies += sum(len(buffers & self.building) for _, buffers in self.queue)
        self.queued_at_submission.append(len(self.queue))
        self.queue.append(([array, *self._depends.pop(id(array), [])], self.building))
        self.building = set()

    def _finish_through(self, wanted):
        wanted = {id(array) for array in (wanted if isinstance(wanted, list) else [wanted])}
        holders = [i for i, (arrays, _) in enumerate(self.queue) if wanted & set(map(id, arrays))]
        del self.queue[: max(holders, default=-1) + 1]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    repeated = {name: TINY[name] * 4 for name in ("is_moe_layer", "mlp_layer_types", "layer_types")}
    folder = checkpoints.write(tmp_path_factory.mktemp("deep"), TINY | repeated | {"num_hidden_layers": 16})
    with load(folder, prompt_cache_bytes=0) as llm:
        yield llm


@pytest.mark.parametrize("depth", [0, 4])
def test_no_kv_buffer_is_written_while_unfinished_work_reads_it(deep, monkeypatch, depth):
    device = SlowDevice(monkeypatch)

    def generate():
        deep.generate(tokens(30), max_tokens=12, num_draft_tokens=depth, temperature=0, ignore_eos=True)

    monkeypatch.setattr(runner, "LONG_CONTEXT", 20)
    generate()
    assert device.copies == 0
    if not depth:
        assert min(device.queued_at_submission[15:]) == 3  # of the five in a pass, so the device is never idle

    monkeypatch.setattr(runner, "LONG_CONTEXT", 1000)
    generate()
    assert device.copies > 0


def test_a_prefill_is_queued_only_two_submissions_deep(deep, monkeypatch):
    device = SlowDevice(monkeypatch)
    deep.generate(tokens(runner.MAX_UNPACED_ROWS + 1), max_tokens=1)
    assert device.queued_at_submission == [0, 1, 1, 1, 1]


def test_a_window_holds_only_its_keys_and_values():
    projection = mx.zeros((1, 10, 1000, 128))
    cache = WindowCache(128)
    mx.eval(cache.extend(mx.split(projection + 1, [8, 9], axis=1)[1:], 0))
    del projection
    mx.synchronize()
    with_cache, own_bytes = mx.get_active_memory(), sum(array.nbytes for array in cache.arrays)
    del cache
    assert with_cache - mx.get_active_memory() == pytest.approx(own_bytes, rel=0.1)
