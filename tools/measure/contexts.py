"""Figures for docs/performance.md: python -m tools.measure.contexts {reuse,full,long,reply,kv} [model for kv]"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import mlx.core as mx

from exaone_mlx import LLM, load
from exaone_mlx.bench import scale
from exaone_mlx.bench.timing import open_url, server
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.converter import corpus
from exaone_mlx.engine.scheduler import Scheduler
from exaone_mlx.model.attention import causal_attention
from exaone_mlx.model.synthetic import REAL_WIDTH
from exaone_mlx.runtime.startup import Settings, outline_model
from tools.demo.conversations import COMMON_WORDS, user

NARROW = dict(zip(REAL_WIDTH, (32, 1, 1, 32, 32, 64, 2048), strict=True))
QUESTION = user("Which one is bigger, 3.9 vs 3.12?")
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object", "properties": {}}}}]
THINKING_SECONDS = 45  # how long the user takes over an agent's answer


def random_words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(COMMON_WORDS, k=count))


def count_prefills(url: str) -> None:
    words = partial(random_words, random.Random(0))

    def ask(messages: list, label: str = "", pause: float = 0, **options: object) -> tuple[dict, int]:
        body, started = {"messages": messages, "max_tokens": 40, "temperature": 0, **options}, time.perf_counter()
        with open_url(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
            reply = json.load(response)
        usage, message = reply["usage"], reply["choices"][0]["message"]
        read = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        if label:
            print(
                f"  {label}: read {read} of {usage['prompt_tokens']} in {time.perf_counter() - started:.3f} s",
                flush=True,
            )
        time.sleep(pause)
        return {"role": "assistant", "content": message.get("content") or ""}, read

    first = [user(words(400)), {"role": "assistant", "content": "Noted."}, QUESTION]
    ask([*first, ask(first, pause=1)[0], QUESTION], "follow-up turn", max_tokens=1)
    document = words(4000)
    ask([user(f"{document}\nWhat is this?")])
    ask([user(f"{document}\n{QUESTION['content']}")], "new question on a document", max_tokens=1)
    chats = [[user(words(300))] for _ in range(16)]
    chats = [[*messages, ask(messages, pause=0.3)[0], QUESTION] for messages in chats]
    print(f"  sixteen chats in turn: read {sum(ask(messages, max_tokens=1)[1] for messages in chats) / 16:.0f} each")
    transcript = [user("Read the five files.")]
    for step in range(5):
        call = {"id": str(step), "type": "function", "function": {"name": "read", "arguments": "{}"}}
        transcript.append({"role": "assistant", "content": "", "reasoning_content": "One more.", "tool_calls": [call]})
        transcript.append({"role": "tool", "tool_call_id": str(step), "content": words(2950)})
        answer, _ = ask(transcript, tools=TOOLS, logit_bias={"56": -100}, pause=THINKING_SECONDS * (step == 4))
    ask([*transcript, answer, QUESTION], "first token after five tool steps", tools=TOOLS, max_tokens=1)


def reuse() -> None:
    for module in (["exaone_mlx", "serve"], ["mlx_lm", "server"]):
        print(module[0], flush=True)
        with server(["-m", *module, "--model", str(DEMO)]) as url:
            count_prefills(url)


def full() -> None:
    """An agent's 30 turns, with default settings and room for 32K tokens. Every tenth turn is the user's."""
    words = partial(random_words, random.Random(0))

    limit = outline_model(Folder(DEMO), Settings()).plan.needed(32768)
    with load(memory_limit=limit) as llm:
        mx.reset_peak_memory()
        messages, earlier = [{"role": "system", "content": words(4000)}, user(words(50))], 0
        for turn in range(1, 31):
            # The toy must be made to call a tool, and would then reason for ever.
            choice = "required" if turn % 10 else "none"
            result = llm.chat(messages, tools=TOOLS, tool_choice=choice, thinking_budget=30, parallel_tool_calls=False)
            total, cached = result.stats.prompt_tokens, result.stats.cached_tokens
            print(f"turn {turn}: {total} tokens, {total - earlier} more than before, {total - cached} read", flush=True)
            earlier = total
            if turn % 10:
                messages += [result.message, {"role": "tool", "content": words(620)}]
            else:
                messages += [result.message, user(words(50))]
                llm.wait_until_idle()
        stats = [result.stats for result in llm.generate_batch([[QUESTION]] * 8)]
        at_once = max(each.time_to_first_token for each in stats) < min(each.total_time for each in stats)
        print(f"eight at once: {at_once}; peak {mx.get_peak_memory() / 2**20:.0f} of {limit / 2**20:.0f} MiB")


@contextmanager
def narrow_model() -> Iterator[LLM]:
    with tempfile.TemporaryDirectory() as root:
        scale.build(Path(root), 4, {"0.8"}, NARROW)
        with load(Path(root) / "0.8", prompt_cache_bytes=0) as llm:
            llm.generate([200] * 3000, max_tokens=40)
            yield llm


def bare_attention_seconds(length: int, scheduler: Scheduler) -> float:
    """The one global layer's attention for a prompt of this length, from a sample of the same chunks."""
    chunks, position = [], 0
    while position < length:
        chunks.append((position, min(length - position, scheduler.chunk_at(position, scheduler.attention_budget))))
        position += chunks[-1][1]
    sample, started = chunks[:: max(1, len(chunks) // 24)], time.perf_counter()
    for position, rows in sample:
        mx.eval(causal_attention(mx.ones((1, 1, rows, 32)), [mx.ones((1, 1, position + rows, 32))] * 2, None))
    return (time.perf_counter() - started) * sum(r * (p + r) for p, r in chunks) / sum(r * (p + r) for p, r in sample)


def long() -> None:
    with narrow_model() as llm:
        engine, weights = llm.worker.engine, mx.get_active_memory()
        for length in (26214, 262144):
            mx.reset_peak_memory()
            prompt = random.Random(0).choices(range(200, 2000), k=length - 32)
            held = windows = 0
            for event in llm.stream(prompt, max_tokens=32, ignore_eos=True, num_draft_tokens=0):
                for sequence in list(engine.running):
                    if sequence.generated > 2:
                        held = min(held or 2**62, mx.get_active_memory() - weights)
                        windows = sum(array.nbytes for layer in sequence.cache.layers[:3] for array in layer.arrays)
                if event.type == "done":
                    stats = event.result.stats
            sequence = None  # lets its cache go
            print(
                f"{stats.prompt_tokens + stats.generated_tokens} tokens: read in {stats.time_to_first_token:.1f} s, "
                f"attention alone {bare_attention_seconds(length, engine.scheduler):.1f} s; "
                f"held {held / 2**20:.1f} MiB, "
                f"formula {engine.caches.layout.bytes_for(length) / 2**20:.1f} MiB, windows {windows} bytes, "
                f"peak {(stats.peak_memory - weights) / 2**20:.0f} MiB",
                flush=True,
            )


def reply() -> None:
    with narrow_model() as llm:
        stream = llm.stream([200], max_tokens=30000, ignore_eos=True, seed=1)
        stats, layout, weights = (
            stream.jobs[0].reply.result.stats,
            llm.worker.engine.caches.layout,
            mx.get_active_memory(),
        )
        count, started = 0, time.perf_counter()
        for _ in stream:
            if stats.generated_tokens >= count + 4990:
                speed, count = (
                    (stats.generated_tokens - count) / (time.perf_counter() - started),
                    stats.generated_tokens,
                )
                other = mx.get_active_memory() - weights - layout.bytes_for(count)
                print(f"{count} tokens: {speed:.0f}/s, {other / 2**20:+.1f} MiB beside the formula", flush=True)
                started = time.perf_counter()


def kv(model: str | None = None) -> None:
    def log_probabilities(bits: int | None) -> mx.array:
        with load(model, kv_bits=bits) as llm:
            logits = mx.concatenate([llm.logits(text) for text in corpus.bundled(llm.prompter.template, True)])
        return logits - mx.logsumexp(logits, -1, keepdims=True)

    exact = log_probabilities(None)
    for bits in (8, 4):
        print(f"{bits}-bit: KL {(mx.exp(exact) * (exact - log_probabilities(bits))).sum(-1).mean().item():.5f}")


if __name__ == "__main__":
    {"reuse": reuse, "full": full, "long": long, "reply": reply, "kv": kv}[sys.argv[1]](*sys.argv[2:])
