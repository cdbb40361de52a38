"""What carries over to Metal, counted on graphs of the real 236B shapes that are never evaluated."""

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

from ..config import Config, Json
from ..engine.policy import Draft
from ..engine.request import Request, Sampling
from ..engine.sequence import Guess, Sequence
from ..engine.step import Stepper
from ..engine.work import Work
from ..model.cache import Cache
from ..model.linear import Format, Linear
from ..model.network import Model
from ..model.synthetic import REAL_WIDTH, raw_config
from ..quantize.recipe import Options, Recipe

# mlx-lm's published speeds on an M3 Ultra at 4, 6 and 8 bits (its pull request 719) fit these within 2%.
FIXED_SECONDS, BYTES_PER_SECOND = 9.3e-3, 726e9
CONTEXT = 1024
VIEWS = {
    "Reshape",
    "Flatten",
    "Unflatten",
    "Squeeze",
    "ExpandDims",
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
        return Linear(mx.quantize(self.array(path, *shape), 64, 4), Format(4, 64))

    def settle(self, module: nn.Module) -> None:
        module.update(tree_map(_hollow, module.parameters()))


@contextmanager
def _as_on_metal() -> Iterator[None]:
    """The CPU backend spells each `mx.fast` kernel out in plain operations; here each is one node, as on a GPU."""

    def one_node(first: mx.array, *rest: Any, **options: Any) -> mx.array:
        return mx.depends(first, [value for value in (*rest, *options.values()) if isinstance(value, mx.array)])

    fast: Json = dict.fromkeys(("rms_norm", "rope", "scaled_dot_product_attention"), one_node)
    with mock.patch.multiple(mx.fast, **fast), mock.patch.object(mx, "async_eval", lambda *_: None):
        yield


def _operations(arrays: list[mx.array]) -> Counter[str]:
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    return Counter(re.findall(r'label ="(\w+)", shape=rectangle', dot.getvalue()))


def _measure(step: Step) -> Json:
    """`step` returns all that a step leaves behind; the graph grows by one step's operations each time."""
    for _ in range(3):
        before = step()
    before_count = _operations(before)
    added = _operations(step()) - before_count
    times = []
    for _ in range(9):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    kernels = sum(count for name, count in added.items() if name not in VIEWS)
    return {"operations": added.total(), "kernels": kernels, "python_ms": 1e3 * min(times)}


def _our_step(config: Config, depth: int) -> Step:
    model = Model(config, HollowWeights())
    request = Request([1] * CONTEXT, 1000, Sampling(top_p=0.95), depth=depth)
    stepper, sequence = (
        Stepper(model),
        Sequence(request, print, Cache(model.cache_layout(), CONTEXT), config.vocab_size),
    )
    stepper.launch([Work(sequence, CONTEXT)], guess=False)
    history: list[mx.array] = []

    def step() -> list[mx.array]:
        if depth:
            sequence.pending, sequence.guess = (
                None,
                Guess(1, 1, _hollow(mx.zeros((1, config.hidden_size), mx.bfloat16))),
            )
        sequence.tokens += [1] * (sequence.cache.length + (sequence.pending is None) - len(sequence.tokens))
        launched = stepper.launch([Work(sequence, 1, Draft([1] * bool(depth), max(0, depth - 1)))], bool(depth))
        history.extend([*launched.results, *sequence.cache.layers[-1].arrays])
        return history

    return step


def _their_step(raw: Json) -> Step:
    from mlx_lm.models import exaone_moe
    from mlx_lm.sample_utils import make_sampler

    model = exaone_moe.Model(exaone_moe.ModelArgs.from_dict(raw))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, 64, 4)
    model.update(tree_map(_hollow, model.parameters()))
    cache, sampler, history = model.make_cache(), make_sampler(1.0, 0.95), [mx.ones(CONTEXT + 1, mx.uint32)]

    def step() -> list[mx.array]:
        logits = model(history[-1][None], cache=cache)[:, -1, :]
        history.append(sampler(logits - mx.logsumexp(logits, keepdims=True)))
        return history

    return step


def _bytes_per_step(config: Config, options: Options, depth: int, mtp: bool) -> float:
    recipe = Recipe(config, mtp, 2, options)
    formats, total = recipe.plan.forecast(), float(recipe.fixed_bytes + recipe.caches.bytes_for(CONTEXT))
    for unit in recipe.units:
        size = unit.nbytes(formats[unit.name], 2)
        if unit.role == "mtp":  # a plain step only fills the MTP layer's cache
            total += size * (depth or unit.name.endswith(("fc", "q_proj")))
        else:  # each row reads its own experts
            total += size * unit.read_share * (1 + depth if unit.stack else 1)
    return total + depth * 0


def count() -> list[Json]:
    raw = raw_config(REAL_WIDTH)
    config = Config.parse(raw)
    with _as_on_metal():
        theirs = _measure(_their_step(raw))
        ours = [_measure(_our_step(config, depth)) for depth in range(3)]

    def row(name: str, step: Json, options: Options, depth: int = 0, acceptance: float = 0) -> Json:
        tokens = sum(acceptance**i for i in range(depth + 1))
        read = _bytes_per_step(config, options, depth, mtp=step is not theirs)
        # Nobody has measured how much of the fixed cost follows the kernel count: the range is from none to all.
        shares = sorted((1, step["kernels"] / theirs["kernels"]), reverse=True)
        speeds = [tokens / (FIXED_SECONDS * share + read / BYTES_PER_SECOND) for share in shares]
        per_token = {key: value / tokens for key, value in (step | {"read_backs": 1, "bytes_read": read}).items()}
        return {"name": name, **per_token, "projected_tokens_per_second": speeds}

    rows = [row(f"mlx-lm, {bits}-bit", theirs, Options(q_bits=bits)) for bits in (6, 4)]
    for name, options in (("default size", Options(bpw=5.54)), ("4.5 bpw", Options(bpw=4.5))):
        rows.append(row(f"{name}, plain", ours[0], options))
        rows += [row(f"{name}, depth {d} at {a}", ours[d], options, d, a) for d, a in ((1, 0.6), (2, 0.8))]
    return rows
