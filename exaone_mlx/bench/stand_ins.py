"""Measures what `approximate_experts` costs and saves on a streamed model, in a process of its own."""

import json
import logging
import sys
import time
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config import Json
from ..llm import LLM, load
from ..support.process import plain_errors
from ..support.units import table
from .timing import SAMPLING

QUESTIONS = (
    "What should I know before I adopt a cat? Give practical advice.",
    "Write a Python function that merges two sorted lists.",
    "제주도로 사흘 동안 가족 여행을 가려고 합니다. 일정을 짜 주세요.",
)


class Text(NamedTuple):
    prompt: list[int]
    reply: list[int]


class Replay(NamedTuple):
    log_probabilities: np.ndarray  # before each token of the replies, [tokens, vocabulary]
    figures: Json


def _answer(llm: LLM, question: str, tokens: int) -> Text:
    prompt = list(llm.prepare([{"role": "user", "content": question}]).request.prompt)
    return Text(prompt, llm.generate(prompt, max_tokens=tokens, seed=0, **SAMPLING).tokens)


def _replay(llm: LLM, texts: list[Text]) -> Replay:
    assert llm.expert_traffic
    before, started = replace(llm.expert_traffic), time.perf_counter()
    logits, passes = [], 0
    for prompt, reply in texts:
        inputs = prompt + reply[:-1]
        logits.append(llm.logits(inputs)[len(prompt) - 1 :])
        passes += len(inputs)
    seconds = time.perf_counter() - started
    figures = {"miss_rate": 1 - llm.expert_traffic.since(before).hit_rate, "tokens_per_second": passes / seconds}
    return Replay(np.array(nn.log_softmax(mx.concatenate(logits))), figures)


def measure(model: str, tokens: int, **settings: Any) -> Json:
    """Both kinds of load replay the exact model's replies, one token a pass as in decoding, and one after the other."""
    settings |= {"stream_experts": True, "prefill_step_size": 1}
    # A load of its own, or the exact replay's pool would have learned these very replies, and miss less.
    with load(model, **settings) as llm:
        texts = [_answer(llm, question, tokens) for question in QUESTIONS]
    with load(model, **settings) as llm:
        exact = _replay(llm, texts)
    with load(model, approximate_experts=True, **settings) as llm:
        approximate = _replay(llm, texts)

    p, q = exact.log_probabilities, approximate.log_probabilities
    divergences = (np.exp(p) * (p - q)).sum(axis=1)
    return {
        "tokens": len(p),
        "kl": float(divergences.mean()),
        "kl_99": float(np.percentile(divergences, 99)),
        "same_top_token": float(np.mean(p.argmax(axis=1) == q.argmax(axis=1))),
        "exact": exact.figures,
        "approximate": approximate.figures,
    }


def markdown(result: Json) -> str:
    rows = [
        [name, f"{result[name]['miss_rate']:.1%}", f"{result[name]['tokens_per_second']:.1f}"]
        for name in ("exact", "approximate")
    ]
    return (
        f"Measured with --approximate-experts, token by token over {result['tokens']} tokens of the exact model's "
        f"replies: a mean KL of {result['kl']:.4f} ({result['kl_99']:.3f} at the 99th percentile), and the same "
        f"likeliest token for {result['same_top_token']:.1%}.\n\n"
    ) + table(["Experts", "Misses", "Tokens a second"], rows)


if __name__ == "__main__":
    job = json.load(sys.stdin)
    logging.disable(logging.WARNING)
    with plain_errors():
        print(json.dumps(measure(**job)))
