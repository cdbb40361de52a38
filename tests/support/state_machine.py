"""Seeded arrivals, cancellations, grammars, drafts and read-ahead under a tight limit, on any number of ranks.

Run as a program, so that MLX's peak is this model's alone. Prints what was asked and what came back.
"""

import atexit
import json
import random
import sys
from collections import Counter

import mlx.core as mx

from exaone_mlx import Done, load
from exaone_mlx.engine.cache import manager as cache_manager
from exaone_mlx.engine.engine import Engine
from exaone_mlx.runtime import startup
from tools.demo.conversations import COMMON_WORDS, user

CONTEXT = 1024
SETTINGS = {"prefill_step_size": 96, "decode_concurrency": 4}
SCHEMA = {"type": "array", "items": {"enum": ["up", "down"]}, "minItems": 8}
SMALL_ARRAYS = 2**18  # guesses, penalties and the like, which the plan counts with a pass's room
seen = Counter()


def leave_only(context):
    def tight(plan, *_):
        seen["weights"], seen["limit"] = plan.weights, plan.needed(context)
        return seen["limit"]

    startup.memory_limit = tight


def audit_steps():
    """The books must balance at every step; now and then, MLX's own count must agree with them."""
    step = Engine.step

    def audited(engine, now):
        if not seen["steps"]:
            mx.reset_peak_memory()  # loading is not the engine's
        step(engine, now)
        caches, running = engine.caches, engine.running
        seen["steps"] += 1
        seen["pauses"] = engine.scheduler.preemptions
        seen["most running"] = max(seen["most running"], len(running))
        seen["unbalanced"] += caches.reserved != sum(caches.layout.bytes_for(s.cache.capacity) for s in running)
        seen["unbalanced"] += caches.reserved + caches.tree.size > caches.budget
        if seen["steps"] % 5 == 0 and not engine._in_flight:
            mx.synchronize()
            slack = len(running) * 3 * caches.layout.window_bytes + SMALL_ARRAYS  # windows hold their last pass too
            counted = seen["weights"] + caches.reserved + caches.tree.size + slack
            seen["uncounted"] = max(seen["uncounted"], mx.get_active_memory() - counted)
        seen["peak"] = mx.get_peak_memory()

    Engine.step = audited
    atexit.register(lambda: print(json.dumps(seen)))


def new_request(rng, conversations):
    earlier = rng.choice(conversations[-6:])
    if len(json.dumps(earlier)) > 2000 or rng.random() < 0.2:
        earlier = earlier[: 2 * rng.randrange(2)]
    messages = [*earlier, user(" ".join(rng.choices(COMMON_WORDS, k=rng.choice([3, 10, 40, 200]))))]
    options = {
        "seed": rng.randrange(1000),
        "max_tokens": rng.choice([1, 5, 15, 25, 45]),
        "num_draft_tokens": rng.choice([0, 0, 3, "auto"]),
        "thinking": rng.random() < 0.5,
    }
    extras = [{}, {}, {"json_schema": SCHEMA, "thinking_budget": 4}, {"presence_penalty": 1}, {"logprobs": 2}]
    return messages, options | rng.choice(extras)


def main(folder, seed, actions):
    leave_only(CONTEXT)
    cache_manager.MIN_GROWTH = 32  # so that short replies outgrow their caches too
    audit_steps()
    rng, conversations, open_streams, replies = random.Random(seed), [[]], [], []
    with load(folder, **SETTINGS) as llm:

        def advance(opened, events):
            messages, options, stream = opened
            for _, event in zip(range(events), stream):
                if isinstance(event, Done):
                    result = event.result
                    open_streams.remove(opened)
                    replies.append([messages, options, result.tokens, result.finish_reason, result.stats.cached_tokens])
                    conversations.append([*messages, {"role": "assistant", "content": result.text[:100]}])

        for index in range(actions):
            action = rng.random()
            if index == actions // 2:  # these start together, and cannot all reach their ends; the last is cancelled
                llm.wait_until_idle()
                for digit in "1234":
                    messages = [user(digit * 270)]  # a token each
                    options = {"seed": seed, "max_tokens": 115, "ignore_eos": True}
                    open_streams.append((messages, options, llm.stream(messages, **options)))
                open_streams[-1][2].cancel()
                llm.wait_until_idle()
            elif action < 0.4 or not open_streams:
                with llm.worker.together():
                    for _ in range(rng.choice([1, 1, 1, 3])):
                        messages, options = new_request(rng, conversations)
                        open_streams.append((messages, options, llm.stream(messages, **options)))
            elif action < 0.5:
                rng.choice(open_streams)[2].cancel()
            elif action < 0.55:
                llm.wait_until_idle()
            else:
                advance(rng.choice(open_streams), rng.choice([2, 20, 1000]))
        while open_streams:
            advance(open_streams[0], 1000)
    print(json.dumps(replies))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
