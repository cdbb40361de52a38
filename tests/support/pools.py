"""Models whose experts are streamed through a pool of a chosen size."""

import bisect

from exaone_mlx import load
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.machine import memory
from exaone_mlx.runtime.startup import Settings, outline_model
from exaone_mlx.streaming.experts import pool_of
from exaone_mlx.streaming.plan import PoolPlan
from tools.models.checkpoints import TINY

MANY = TINY | {"num_experts": 32, "num_experts_per_tok": 4}
OPTIONS = {"max_tokens": 8, "seed": 1, "top_p": 1, "ignore_eos": True}


def limit_for(folder, slots, **settings):
    """The least memory limit at which each layer starts with that many slots."""
    outline = outline_model(Folder(folder), Settings(**settings))
    may_lengthen = "prefill_step_size" not in settings

    def slots_within(limit):
        pool = PoolPlan.within(outline.plan, outline.experts, limit, may_lengthen)
        return pool.slots if memory.fits(pool.memory, limit) else 0

    return bisect.bisect_left(range(2**36), slots, key=slots_within)


def streamed(folder, slots, **settings):
    llm = load(folder, stream_experts=True, memory_limit=limit_for(folder, slots, **settings), **settings)
    assert pool(llm).layers[0].experts.held == slots
    return llm


def pool(llm):
    return pool_of(llm.worker.engine.model)
