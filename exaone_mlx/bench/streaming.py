"""Times streamed experts against the same model in memory, in a process of its own.

Reads miss the system's page cache, except on macOS.
"""

import json
import logging
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..checkpoint.files import Folder
from ..config import Json
from ..llm import LLM, load
from ..machine import memory
from ..runtime.startup import outline_model
from ..settings import Settings
from ..streaming import probe
from ..streaming.plan import PoolPlan
from ..streaming.reader import Traffic
from ..support.process import plain_errors
from .scale import CONTROL_TOKENS
from .timing import SAMPLING, WARM_UP_TOKENS

PREFILL_ROWS = 512
LIMIT_SHARE = 1 / 3  # the memory limit, over the model's size
# The most time that each row may take, as a multiple of its reference.
STEP_TARGET, PREFILL_TARGET, WHOLE_POOL_TARGET = 1.15, 1.2, 1.1


class PassCost(NamedTuple):
    """The mean over the passes of one reply, and that reply's tokens."""

    seconds: float
    bytes_read: float
    tokens: list[int]


def _time_passes(llm: LLM, prompt: list[int], passes: int, seed: int) -> PassCost:
    traffic = llm.expert_traffic or Traffic()
    before, started = replace(traffic), time.perf_counter()
    result = llm.generate(prompt, max_tokens=passes, num_draft_tokens=0, seed=seed, ignore_eos=True, **SAMPLING)
    seconds = time.perf_counter() - started
    return PassCost(seconds / passes, traffic.since(before).bytes_read / passes, result.tokens)


def _prompts(llm: LLM, length: int, count: int) -> Iterator[tuple[int, list[int]]]:
    for seed in range(count):
        yield seed, np.random.default_rng(seed).integers(CONTROL_TOKENS, llm.config.vocab_size, length).tolist()


def _compare(streamed: LLM, resident: LLM, folder: Folder, rows: int, passes: int, repeats: int) -> list[Json]:
    """The two models take turns, and the disk is timed in every round, so that drift favours neither."""
    rounds = []
    for seed, prompt in _prompts(resident, rows, repeats):
        probe.forget(folder)
        ours, reference = _time_passes(streamed, prompt, passes, seed), _time_passes(resident, prompt, passes, seed)
        rate = probe.rate_of_model(folder) if ours.bytes_read else float("inf")
        rounds.append(
            {
                "seconds": ours.seconds,
                "computing": reference.seconds,
                "reading": ours.bytes_read / rate,
                "bytes_read": ours.bytes_read,
                "same_tokens": ours.tokens == reference.tokens,
            }
        )
    return rounds


def _row(name: str, rounds: list[Json], target: float, overlaps: bool = False) -> Json:
    """With `overlaps`, the reference is the longer of computing and reading, and otherwise their sum."""
    combine = max if overlaps else sum
    ratios = [each["seconds"] / combine((each["computing"], each["reading"])) for each in rounds]
    figures = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    figures["same_tokens"] = all(each["same_tokens"] for each in rounds)
    return figures | {"name": name, "ratio": statistics.median(ratios), "ratios": ratios, "target": target}


def _warm_up(llm: LLM, rows: int) -> None:
    for seed, prompt in _prompts(llm, rows, 1):
        _time_passes(llm, prompt, WARM_UP_TOKENS, seed)


def measure(folder: Folder, tokens: int, repeats: int, prefill_rows: int = PREFILL_ROWS) -> Json:
    settings: Json = {"prefill_step_size": prefill_rows, "prompt_cache_bytes": 0}
    outline = outline_model(folder, Settings(**settings))
    smallest = PoolPlan.within(outline.plan, outline.experts, limit=0).memory
    limit = max(int(LIMIT_SHARE * outline.plan.weights), memory.least_needed(smallest))

    streamed = load(folder.path, memory_limit=limit, stream_experts=True, **settings)
    _warm_up(streamed, prefill_rows)
    peak = memory.peak_resident_memory()  # before another model is in this process
    with streamed, load(folder.path, stream_experts=False, **settings) as resident:
        _warm_up(resident, prefill_rows)
        steps = _compare(streamed, resident, folder, 1, tokens, repeats)
        chunks = _compare(streamed, resident, folder, prefill_rows, 1, repeats)
        streamed.close()
        with load(folder.path, stream_experts=True, **settings) as whole:
            _warm_up(whole, prefill_rows)
            whole_steps = _compare(whole, resident, folder, 1, tokens, repeats)
    rows = [
        _row("a step", steps, STEP_TARGET),
        _row(f"prefill, {prefill_rows} tokens", chunks, PREFILL_TARGET, overlaps=True),
        _row("a step, with every expert in the pool", whole_steps, WHOLE_POOL_TARGET),
    ]
    return {
        "expert_bytes": max(outline.experts.layers),
        "model_bytes": outline.plan.weights,
        "limit": limit,
        "peak_resident_memory": peak,
        "rows": rows,
    }


if __name__ == "__main__":
    job = json.load(sys.stdin)
    logging.disable(logging.WARNING)
    with plain_errors():
        print(json.dumps(measure(Folder(Path(job["model"])), job["tokens"], job["repeats"])))
