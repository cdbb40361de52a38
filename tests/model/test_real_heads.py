"""A model as users have it: heads of 128, GQA 8, bfloat16, mixed bits, and more than 1024 tokens.

Only such a model takes the attention kernels that the real one does on Metal.
"""

import functools

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx import convert, load
from tests.support.naive import Naive
from tools.models import checkpoints
from tools.models.checkpoints import TINY, tokens

CONFIG = TINY | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128, "sliding_window": 128}
PROMPT = tokens(1030)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    source = checkpoints.write(tmp_path_factory.mktemp("source"), CONFIG)
    return source, convert(source, tmp_path_factory.mktemp("out") / "model", dtype="bfloat16", calibration=False).path


@pytest.fixture(scope="module")
def reference(folders):
    """The log-probabilities at each token of a reply, by numpy, with the weights that the quantized ones stand for."""
    source, converted = folders
    naive, bit_widths = Naive(source), set()
    stored = {name: array for file in converted.glob("*.safetensors") for name, array in mx.load(str(file)).items()}
    for path in (name.removesuffix(".scales") for name in stored if name.endswith(".scales")):
        scales, biases = (stored[f"{path}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
        words = stored[f"{path}.weight"]
        bits = words.shape[-1] // (2 * scales.shape[-1])
        bit_widths.add(bits)
        values = np.array(mx.dequantize(words, scales, biases, 64, bits), np.float64)
        if "switch_mlp" in path:
            naive.w |= {f"{path.replace('switch_mlp', f'experts.{e}')}.weight": each for e, each in enumerate(values)}
        else:
            naive.w[f"{path}.weight"] = values
    assert bit_widths == {5, 6}

    @functools.cache  # replies are mostly the same at every depth
    def log_probabilities(*reply):
        logits = naive.linear(naive.hidden([*PROMPT, *reply])[len(PROMPT) - 1 : -1], "lm_head")
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    return log_probabilities


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_every_length_of_pass_follows_the_numpy_model(folders, reference, kv_bits):
    with load(folders[1], kv_bits=kv_bits) as llm:
        for depth in (0, 3, 6):
            result = llm.generate(PROMPT, max_tokens=16, num_draft_tokens=depth, seed=1, logprobs=5, ignore_eos=True)
            expected = reference(*result.tokens)
            errors = [abs(value - row[id]) for entry, row in zip(result.logprobs, expected) for id, value in entry.top]
            assert np.median(errors) < 0.05 and np.mean(errors) < 0.1
