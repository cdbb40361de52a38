"""Counts the operations and kernels of one decoding step, beside mlx-lm's: python -m tools.measure.counts

The graphs have K-EXAONE-236B's shapes and are never evaluated, so the counts need no GPU. They leave out any copy
that Metal makes of an input whose layout does not suit a kernel.
"""

import io
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from exaone_mlx.config import Config, Json
from exaone_mlx.engine.request import Request, Sampling
from exaone_mlx.engine.sequence import Phase, Sequence
from exaone_mlx.engine.speculate.mtp import FirstDraft, MTPDrafter
from exaone_mlx.engine.work import NO_DRAFT, Draft, Work
from exaone_mlx.kernels import selection
from exaone_mlx.kernels.language import Kernel, Output
from exaone_mlx.model.cache import Cache
from exaone_mlx.model.linear import Format, Linear
from exaone_mlx.model.network import Model
from exaone_mlx.model.runner import Runner
from exaone_mlx.model.synthetic import REAL_WIDTH, raw_config
from exaone_mlx.runtime.startup import make_stepper
from exaone_mlx.support.units import table

STOCK, FUSED = "plain, stock operations", "plain, fused kernels"
CONTEXT = 1024
WARM_UP_STEPS, TIMED_STEPS = 3, 9
TWO_KERNEL_KEYS = 1024  # from this many, attention for a few rows is two kernels on Max and Ultra chips
FORMAT = Format(4, 64)
VIEWS = {
    "Reshape",
    "Flatten",
    "Unflatten",
    "Squeeze",
    "ExpandDims",
    "AsStrided",
    "Broadcast",
    "Transpose",
    "Slice",
    "Split",
    "StopGradient",
}
Step = Callable[[], list[mx.array]]


def _hollow(array: mx.array) -> mx.array:
    """The same shape and type over one element of memory."""
    hollow = mx.broadcast_to(mx.zeros((), array.dtype), array.shape)
    mx.eval(hollow)
    return hollow


class HollowWeights:
    def __contains__(self, name: str) -> bool:
        return True

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        return mx.zeros(shape, dtype or mx.bfloat16)

    def linear(self, path: str, *shape: int) -> Linear:
        return Linear(mx.quantize(self.array(path, *shape), **FORMAT._asdict()), FORMAT)

    def materialize(self, module: nn.Module) -> None:
        module.update(tree_map(_hollow, module.parameters()))


@contextmanager
def _as_on_metal() -> Iterator[None]:
    """The CPU backend spells some kernels out in plain operations; here each kernel is one node, as on a GPU."""

    def one_node(first: mx.array, *rest: Any, **options: Any) -> mx.array:
        return mx.depends(first, [value for value in (*rest, *options.values()) if isinstance(value, mx.array)])

    def attention(queries: mx.array, keys: mx.array, *rest: Any, **options: Any) -> mx.array:
        output = one_node(queries, keys, *rest, **options)
        return one_node(output, keys) if keys.shape[2] >= TWO_KERNEL_KEYS else output

    def dequantize(weight: mx.array, scales: mx.array, biases: mx.array, group_size: int, **_: Any) -> mx.array:
        *leading, groups = scales.shape
        return one_node(_hollow(mx.zeros((*leading, groups * group_size), scales.dtype)), weight, scales, biases)

    def our_kernel(kernel: Kernel, inputs: dict[str, mx.array], outputs: dict[str, Output], **_: Any) -> list[mx.array]:
        return mx.depends([_hollow(mx.zeros(*output)) for output in outputs.values()], list(inputs.values()))

    with (
        mock.patch.multiple(mx.fast, rms_norm=one_node, rope=one_node, scaled_dot_product_attention=attention),
        mock.patch.object(mx, "dequantize", dequantize),
        mock.patch.object(Kernel, "__call__", our_kernel),
        mock.patch.object(Runner, "submit", lambda *_: None),
        mock.patch.object(Runner, "submit_draft", lambda *_: None),
    ):
        yield


def _operations(arrays: list[mx.array]) -> Counter[str]:
    """By name. A concatenation counts once for each of its parts, since Metal copies each with a kernel."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    operations: Counter[str] = Counter()
    # An operation's line is followed by an edge from each of its inputs.
    for name, edges in re.findall(r'label ="(\w+)", shape=rectangle.*\n((?:".*\n)*)', dot.getvalue()):
        operations[name] += edges.count("\n") if name == "Concatenate" else 1
    return operations


def _measure(step: Step) -> Json:
    """`step` returns the outputs of every step so far, so their graph grows by one step's operations at each call."""
    for _ in range(WARM_UP_STEPS):
        before = step()
    before_count = _operations(before)
    added = _operations(step()) - before_count
    times = []
    for _ in range(TIMED_STEPS):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    kernels = sum(count for name, count in added.items() if name not in VIEWS)
    return {"operations": added.total(), "kernels": kernels, "python_ms": 1e3 * min(times)}


def _our_step(config: Config, depth: int, fused: bool) -> Step:
    model = Model(config, HollowWeights())
    for kind in selection.KINDS if fused else ():
        selection.install(model, kind)
    request = Request([1] * CONTEXT, 1000, Sampling(top_p=0.95), depth=depth)
    sequence = Sequence(0, request, print)
    sequence.cache = Cache(model.cache_layout(), sequence.max_length)
    stepper = make_stepper(model, encode=lambda _: [], observers=[])
    drafter = stepper.speculator.drafters[0]
    assert isinstance(drafter, MTPDrafter)
    stepper.launch([Work(sequence, CONTEXT)])
    sequence.phase = Phase.DECODE
    history: list[mx.array] = []

    def step() -> list[mx.array]:
        draft = NO_DRAFT
        if depth:  # as after a read-back, with every draft rejected
            sequence.pending = None
            drafter.first_drafts[sequence] = FirstDraft(1, 1, _hollow(mx.zeros((1, config.hidden_size), mx.bfloat16)))
            draft = Draft([1], on_device=depth - 1, drafter=drafter)
        sequence.tokens += [1] * (1 - sequence.uncomputed)
        launched = stepper.launch([Work(sequence, 1, draft)])
        history.extend([*launched.results, *sequence.cache.layers[-1].arrays])
        return history

    return step


def _their_step(raw: Json) -> Step:
    from mlx_lm.models import exaone_moe
    from mlx_lm.sample_utils import make_sampler

    model = exaone_moe.Model(exaone_moe.ModelArgs.from_dict(raw))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, FORMAT.group_size, FORMAT.bits)
    model.update(tree_map(_hollow, model.parameters()))
    cache, sampler = model.make_cache(), make_sampler(temp=1.0, top_p=0.95)
    history = [mx.ones(CONTEXT + 1, mx.uint32)]

    def step() -> list[mx.array]:
        logits = model(history[-1][None], cache=cache)[:, -1, :]
        history.append(sampler(logits - mx.logsumexp(logits, keepdims=True)))
        return history

    return step


def count() -> dict[str, Json]:
    raw = raw_config(REAL_WIDTH)
    config = Config.parse(raw)
    with _as_on_metal():
        return {
            "mlx-lm": _measure(_their_step(raw)),
            STOCK: _measure(_our_step(config, depth=0, fused=False)),
            FUSED: _measure(_our_step(config, depth=0, fused=True)),
            "3 drafts, stock operations": _measure(_our_step(config, depth=3, fused=False)),
            "3 drafts, fused kernels": _measure(_our_step(config, depth=3, fused=True)),
        }


if __name__ == "__main__":
    rows = [[name, step["operations"], step["kernels"], f"{step['python_ms']:.2f}"] for name, step in count().items()]
    print(table(["", "Graph operations", "Kernels", "Python ms"], rows))
