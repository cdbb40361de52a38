"""Records which experts a model chooses: python -m tools.measure.routing MODEL OUT.npz

The texts are the bundled conversations: "tuning" is of those that calibrate, and "held_out" of the others.
Each is an array [layers, tokens, experts per token]. A token's routing is the same in prefill as in decoding.
"""

import sys
from functools import partial

import mlx.core as mx
import numpy as np

from exaone_mlx.chat.template import Template
from exaone_mlx.chat.tokenizer import Tokenizer
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.checkpoint.hub.download import download
from exaone_mlx.checkpoint.loader import StoredWeights, folder_layout
from exaone_mlx.converter import corpus
from exaone_mlx.model.cache import Cache, CacheLayout
from exaone_mlx.model.moe import Router
from exaone_mlx.model.network import Block, Residual
from exaone_mlx.model.runner import Span, attend, positions_of

TOKENS = 2500  # of each text, to the end of a conversation


class RecordingRouter:
    def __init__(self, router: Router) -> None:
        self.router, self.chosen = router, []

    def __call__(self, x: mx.array) -> list[mx.array]:
        chosen, scores = self.router(x)
        self.chosen.append(np.array(chosen))
        return [chosen, scores]


def sample(documents: corpus.Documents) -> corpus.Documents:
    taken: corpus.Documents = []
    for index in np.random.default_rng(0).permutation(len(documents)):
        if sum(map(len, taken)) < TOKENS:
            taken.append(documents[index])
    return taken


def record(folder: Folder, documents: corpus.Documents) -> np.ndarray:
    """One layer is in memory at a time, so the model need not fit."""
    config, weights = folder.config, StoredWeights(folder_layout(folder), mx.float32)
    embedding = weights.linear("model.embed_tokens", config.vocab_size, config.hidden_size)
    states = [Residual(embedding.rows(mx.array(tokens))) for tokens in documents]
    layers = []
    for layer, spec in enumerate(config.layers):
        block = Block(config, spec, weights, f"model.layers.{layer}")
        if spec.sparse:
            block.mlp.router = RecordingRouter(block.mlp.router)
        for index, tokens in enumerate(documents):
            cache = Cache(CacheLayout(config, (spec,), mx.float32.size), len(tokens))
            spans = [Span(cache.layers, 0, len(tokens))]
            states[index] = block(states[index], positions_of(spans), partial(attend, spans, 0))
            mx.eval(states[index])
        if spec.sparse:
            layers.append(np.concatenate(block.mlp.router.chosen))
    return np.stack(layers)


def main(name: str, output: str) -> None:
    folder = download(name)
    template = Template(folder, Tokenizer(folder))
    tuning = record(folder, sample(corpus.bundled(template, held_out=False)))
    held_out = record(folder, sample(corpus.bundled(template, held_out=True)))
    np.savez_compressed(output, tuning=tuning, held_out=held_out, experts=folder.config.experts)


if __name__ == "__main__":
    mx.set_cache_limit(2**28)
    main(*sys.argv[1:])
