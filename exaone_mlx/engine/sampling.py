"""Gumbel-max sampling with noise keyed by (seed, position).

The drafter and the model add the same noise, so a draft is verified by equality at any temperature,
and a seeded reply depends on neither draft depth nor batch.
"""

import math
import random
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TypeAlias

import mlx.core as mx

from .request import Logprob, Sampling

GREEDY_BELOW = 1e-4
# Top-p looks only at the best few noisy scores. All of them miss the nucleus with probability
# (1 - p) ** count; at this level that is finer than the 32-bit noise itself can express.
MISS_PROBABILITY = 2.0**-32
MAX_CANDIDATES = 16
WHOLE_VOCABULARY = MAX_CANDIDATES + 1  # stands for any larger count, at which a full sort is used
LAST_RESORT = -1e30  # a score that beats only a forbidden token's

Drawn: TypeAlias = tuple[mx.array, mx.array]  # tokens, and the confidence in each


def noise_origin(seed: int) -> int:
    """The key of position 0. Hashing keeps neighbouring seeds from sharing shifted noise."""
    return random.Random(str(seed)).getrandbits(63)


def noise_keys(keys: list[int]) -> mx.array:
    return mx.array([divmod(key, 2**32) for key in keys], mx.uint32)


def largest(values: mx.array, count: int) -> mx.array:
    """Indices of each row's `count` largest values, in no order.

    They lie in the `count` blocks with the largest maxima, so two small sorts replace a large one.
    """
    rows, size = values.shape
    # The two sorts are equally long at a width of sqrt(size / count). This is a power of two that divides `size`.
    width = math.gcd(size, 2 ** int(math.log2(max(1, size / count)) / 2))
    if width == 1:
        return mx.argpartition(values, -count, axis=-1)[:, -count:]
    blocks = mx.argpartition(values.reshape(rows, -1, width).max(axis=-1), -count, axis=-1)[:, -count:]
    shortlist = (blocks[..., None] * width + mx.arange(width, dtype=mx.uint32)).reshape(rows, -1)
    best = mx.argpartition(mx.take_along_axis(values, shortlist, -1), -count, axis=-1)[:, -count:]
    return mx.take_along_axis(shortlist, best, -1)


def sample(logits: mx.array, keys: mx.array, settings: Sampling) -> Drawn:
    """A token for each row, and its share of the softmax of the noisy scores: how clearly it won."""
    if settings.temperature < GREEDY_BELOW or settings.top_p == 0:
        return _greedy_sampler()(logits)
    top_k = settings.top_k if 0 < settings.top_k < logits.shape[-1] else 0
    sampler = _sampler(top_k, settings.min_p > 0, _candidates_for(settings.top_p))
    # As arrays, so that another value needs no other graph.
    numbers = (settings.temperature, settings.top_p, math.log(settings.min_p or 1))
    return sampler(logits, keys, *(mx.array(number, mx.float32) for number in numbers))


def _candidates_for(top_p: float) -> int:
    """How many of the best noisy scores top-p must look at. 0 if there is no top-p."""
    if top_p == 1:
        return 0
    needed = math.log(MISS_PROBABILITY) / math.log1p(-max(top_p, 1e-9))
    return min(math.ceil(needed), WHOLE_VOCABULARY)


@cache
def _greedy_sampler() -> Callable[..., Drawn]:
    return mx.compile(lambda logits: _winner(logits.astype(mx.float32)))


@lru_cache(maxsize=64)
def _sampler(top_k: int, has_min_p: bool, candidates: int) -> Callable[..., Drawn]:
    def draw(logits: mx.array, keys: mx.array, temperature: mx.array, top_p: mx.array, log_min_p: mx.array) -> Drawn:
        logits = logits.astype(mx.float32) / temperature
        if top_k:
            floor = mx.take_along_axis(logits, largest(logits, top_k), -1).min(axis=-1, keepdims=True)
            logits = mx.where(logits < floor, -mx.inf, logits)
        scores = logits + mx.vmap(lambda key: mx.random.gumbel(logits.shape[1:], key=key))(keys)
        if has_min_p:
            scores = mx.where(logits < logits.max(axis=-1, keepdims=True) + log_min_p, -mx.inf, scores)
        if not candidates:
            return _winner(scores)
        if candidates == WHOLE_VOCABULARY:
            return _top_p_by_sorting(logits, scores, top_p)
        return _top_p_among_best(logits, scores, top_p, candidates)

    return mx.compile(draw)


def _winner(scores: mx.array) -> Drawn:
    return mx.argmax(scores, axis=-1), mx.softmax(scores, axis=-1).max(axis=-1)


def _top_p_by_sorting(logits: mx.array, scores: mx.array, top_p: mx.array) -> Drawn:
    """A token is in the nucleus if the likelier tokens hold less than `top_p` between them."""
    probabilities = mx.softmax(logits, axis=-1)
    ordered = mx.sort(probabilities, axis=-1)
    likelier = mx.cumsum(ordered, axis=-1, reverse=True, inclusive=False)
    inside = likelier < mx.maximum(top_p, 1e-30)  # in float32 a tiny top_p is 0, which would leave no token
    floor = mx.where(inside, ordered, 1).min(axis=-1, keepdims=True)
    return _winner(mx.where(probabilities < floor, -mx.inf, scores))


def _top_p_among_best(logits: mx.array, scores: mx.array, top_p: mx.array, candidates: int) -> Drawn:
    """The same token with no full sort: only the best few scores are tested for being in the nucleus."""
    probabilities = mx.softmax(logits, axis=-1)
    tokens = mx.concatenate([largest(scores, candidates), mx.argmax(logits, axis=-1, keepdims=True)], axis=-1)
    own = mx.take_along_axis(probabilities, tokens, -1)
    is_likelier = probabilities[:, None] > own[..., None]
    likelier = (is_likelier * probabilities[:, None]).sum(axis=-1)
    # The last candidate is the likeliest token: always in the nucleus, and only a last resort.
    scores = mx.where(mx.arange(candidates + 1) < candidates, mx.take_along_axis(scores, tokens, -1), LAST_RESORT)
    best, confidence = _winner(mx.where(likelier >= top_p, -mx.inf, scores))
    return mx.take_along_axis(tokens, best[:, None], -1).squeeze(-1), confidence


def penalize(logits: mx.array, counts: mx.array, in_prompt: mx.array, settings: Sampling) -> mx.array:
    """`counts` is how often the reply has used each token. Only the repetition penalty also sees the prompt."""
    factor = settings.repetition_penalty
    in_reply = counts > 0
    lowered = mx.where(logits > 0, logits / factor, logits * factor)
    logits = mx.where(in_prompt | in_reply, lowered, logits)
    return logits - settings.frequency_penalty * counts - settings.presence_penalty * in_reply


def log_probabilities(logits: mx.array, tokens: mx.array, top: int) -> list[mx.array]:
    """Token ids and their log-probabilities, [rows, 1 + top]: the chosen token, then the likeliest."""
    logits = logits.astype(mx.float32)
    ids = mx.concatenate([tokens[:, None], largest(logits, top)], axis=-1) if top else tokens[:, None]
    return [ids, mx.take_along_axis(logits, ids, -1) - mx.logsumexp(logits, axis=-1, keepdims=True)]


def read_logprobs(arrays: list[mx.array]) -> list[Logprob]:
    """The result of `log_probabilities`, on the host. The likeliest alternative comes first."""
    mx.eval(arrays)
    logprobs = []
    for ids, values in zip(*(array.tolist() for array in arrays), strict=True):
        top = sorted(zip(ids[1:], values[1:], strict=True), key=lambda pair: -pair[1])
        logprobs.append(Logprob(ids[0], values[0], top))
    return logprobs
