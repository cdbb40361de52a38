"""Compares the GPU with the CPU on a small model that runs the same MLX kernels as K-EXAONE does."""

from dataclasses import dataclass
from itertools import product

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from ..config import Config
from ..model.cache import Cache
from ..model.linear import Format
from ..model.network import Model
from ..model.runner import Runner, Span
from ..model.synthetic import RandomWeights, raw_config

LAYER_TYPES = ["sliding_attention", "full_attention", "sliding_attention"]
# Heads of 128 with GQA 8, as in the real model. Every row takes all 8 experts, so that rounding cannot reroute one.
SMALL = {
    "hidden_size": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_experts": 8,
    "vocab_size": 256,
    "layer_types": LAYER_TYPES,
}
FORMATS = {"gate_proj": Format(5, 128), "up_proj": Format(5, 128), "down_proj": Format(4, 64), "o_proj": Format(8, 64)}
OTHER_FORMAT = Format(6, 64)
# Metal changes its attention kernel at 1024 keys, and at 5 and 9 rows.
PASSES = (1040, 1, 2, 4, 6, 8, 20)  # the rows of each
KV_BITS = (None, 8)
TOLERANCE = {"float32": 5e-3, "bfloat16": 8e-2}  # with 8-bit KV, a last bit can round a code the other way


@dataclass(frozen=True)
class Agreement:
    dtype: str
    kv_bits: int | None
    error: float  # the worst pass's RMS error in its logits, over their RMS
    rows: int  # of that pass
    passed: bool


def compare_with_cpu() -> list[Agreement]:
    mx.disable_compile()  # on a CPU it calls a C++ compiler, which a Mac may not have
    with mx.stream(mx.cpu):
        expected = {kv_bits: _logits(mx.float32, kv_bits) for kv_bits in KV_BITS}
    mx.enable_compile()

    results = []
    for (name, tolerance), kv_bits in product(TOLERANCE.items(), KV_BITS):
        with mx.config.scoped_update(MLX_ENABLE_TF32=0):
            actual = _logits(getattr(mx, name), kv_bits)
        errors = [_relative_error(*pair) for pair in zip(actual, expected[kv_bits], strict=True)]
        worst = int(np.argmax(errors))  # a NaN, if there is one
        results.append(Agreement(name, kv_bits, errors[worst], PASSES[worst], passed=errors[worst] <= tolerance))
    return results


def _logits(dtype: mx.Dtype, kv_bits: int | None) -> list[np.ndarray]:
    """The logits of each pass. The weights are the same numbers whatever `dtype` is."""
    config = Config.parse(raw_config(SMALL, layers=len(LAYER_TYPES)))
    weights = RandomWeights(mx.bfloat16, lambda path: FORMATS.get(path.rpartition(".")[2], OTHER_FORMAT))
    model = Model(config, weights)
    model.update(tree_map(lambda a: a.astype(dtype) if a.dtype == mx.bfloat16 else a, model.parameters()))
    weights.materialize(model)

    runner, cache = Runner(model), Cache(model.cache_layout(kv_bits), sum(PASSES))
    rng = np.random.default_rng(0)
    logits = []
    for rows in PASSES:
        tokens = mx.array(rng.integers(config.vocab_size, size=rows, dtype=np.uint32))
        hidden = runner.trunk(tokens, [Span(cache.layers, cache.length, rows)])
        logits.append(np.array(model.head(hidden).astype(mx.float32)))
        cache.length += rows
    return logits


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
