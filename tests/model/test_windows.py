"""A window may be extended by QK-norm, by a long pass or with a batch, and be rolled back or restored in between."""

import random
from dataclasses import replace

import mlx.core as mx
import numpy as np

from exaone_mlx import load
from exaone_mlx.model.cache import Cache
from exaone_mlx.model.runner import Span
from tests.support.naive import Naive
from tools.models import checkpoints
from tools.models.checkpoints import SECOND, tokens

LENGTH = 300


def test_any_mix_of_passes_gives_the_numpy_models_states(tmp_path):
    folder = checkpoints.write(tmp_path, SECOND)  # windows of 8 and 24, with four KV heads
    texts = [tokens(LENGTH, seed) for seed in range(2)]
    expected = [Naive(folder).hidden(text) for text in texts]
    rng = random.Random(0)
    with load(folder, kernels="off") as llm:
        engine = llm.worker.engine
        trunk_layout = replace(engine.model.cache_layout(), specs=llm.config.layers)
        caches = [Cache(trunk_layout, LENGTH) for _ in texts]

        while (longest := max(cache.length for cache in caches)) < LENGTH - 33:
            is_filling = longest < 30
            rows = rng.choice([1, 1, 1, 1, 2] if is_filling else [1, 1, 2, 5, 9, 32, 33])
            batch = rng.choice([[0], [1], [0, 1], [0, 1]])
            kept = rng.randint(1, min(rows, 12))
            spans = [Span(caches[i].layers, caches[i].length, rows) for i in batch]
            rejected = tokens(rows, seed=99)[kept:]
            inputs = [texts[i][caches[i].length :][:kept] + rejected for i in batch]
            hidden = engine.stepper.runner.trunk(mx.array(inputs, mx.uint32).flatten(), spans)

            for i, states in zip(batch, np.split(np.array(hidden), len(batch)), strict=True):
                cache = caches[i]
                np.testing.assert_allclose(states[:kept], expected[i][cache.length :][:kept], atol=1e-3)
                cache.length += kept
                if rng.random() < 0.2:
                    cache.hold_windows(cache.windows_at(cache.length), cache.length)
