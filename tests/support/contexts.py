"""Long prompts, how much of them is computed again, and models with little room for them."""

import random
from contextlib import contextmanager

from exaone_mlx import load
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.engine.cache.manager import CacheManager
from exaone_mlx.engine.request import Request
from exaone_mlx.engine.scheduler import Scheduler
from exaone_mlx.engine.sequence import Sequence
from exaone_mlx.runtime.startup import Settings, outline_model
from tools.demo.conversations import COMMON_WORDS, user


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(COMMON_WORDS, k=count))


def read_again(result):
    return result.stats.prompt_tokens - result.stats.cached_tokens


def new_message_and_template(llm, text):
    return len(llm.prepare([user(text)]).request.prompt)


def prefill_chunks(plan, limit, tokens):
    """The rows of each pass that the scheduler plans for a lone prompt."""
    scheduler = Scheduler(plan, plan.attention_budget(limit), CacheManager(plan, limit, 0, frozenset()))
    sequence = Sequence(0, Request([200] * tokens, max_tokens=1), lambda _: None)
    scheduler.add(sequence)
    scheduler.admit(sequence, reusable=0)
    chunks = []
    while sequence.uncomputed:
        (work,) = scheduler.plan({})
        chunks.append(work.span.rows)
        sequence.cache.length = work.end
    return chunks


@contextmanager
def with_room_for(context, folder=DEMO, **settings):
    limit = outline_model(Folder(folder), Settings(**settings)).plan.needed(context)
    with load(folder, memory_limit=limit, **settings) as llm:
        assert llm.context_length == context
        yield llm
