"""Models whose experts are streamed through a pool of a chosen size."""

import math

from exaone_mlx import load
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.machine import memory
from exaone_mlx.runtime.startup import Settings, outline_model
from exaone_mlx.streaming.experts import pool_of
from exaone_mlx.streaming.plan import CACHE_SHARE
from tools.models.checkpoints import TINY

MANY = TINY | {"num_experts": 32, "num_experts_per_tok": 4}
OPTIONS = {"max_tokens": 8, "seed": 1, "top_p": 1, "ignore_eos": True}


def limit_for(folder, slots, **settings):
    outline = outline_model(Folder(folder), Settings(**settings))
    others = memory.least_needed(outline.plan) - outline.experts.total
    return others + math.ceil(outline.experts.pool_bytes(slots) / (1 - CACHE_SHARE)) + 1


def streamed(folder, slots, **settings):
    llm = load(folder, stream_experts=True, memory_limit=limit_for(folder, slots, **settings), **settings)
    assert pool(llm).layers[0].experts.held == slots
    return llm


def pool(llm):
    return pool_of(llm.worker.engine.model)
