"""Long prompts, how much of them is computed again, and models with little room for them."""

import random
from contextlib import contextmanager

from exaone_mlx import load
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.runtime.startup import Settings, outline_model
from tools.demo.conversations import COMMON_WORDS, user


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(COMMON_WORDS, k=count))


def read_again(result):
    return result.stats.prompt_tokens - result.stats.cached_tokens


def new_message_and_template(llm, text):
    return len(llm.prepare([user(text)]).request.prompt)


@contextmanager
def with_room_for(context, folder=DEMO, **settings):
    limit = outline_model(Folder(folder), Settings(**settings)).plan.needed(context)
    with load(folder, memory_limit=limit, **settings) as llm:
        assert llm.context_length == context
        yield llm
