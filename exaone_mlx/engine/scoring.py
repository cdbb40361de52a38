"""The log-probabilities of a prompt's own tokens, from the hidden states that its prefill computes anyway."""

import math
from collections.abc import Iterator
from dataclasses import replace
from os.path import commonprefix

import mlx.core as mx

from ..machine.plan import MAX_SAMPLED_ROWS
from ..model.linear import Matrix
from .cache.prefixes import PrefixTree
from .request import Fork, Logprob, Request
from .sampling import log_probabilities, read_logprobs
from .sequence import Sequence
from .work import Work

# Rows whose logits exist at once. They take the room that the plan keeps for the sampler, which makes far more copies.
BLOCK_ROWS = 4 * MAX_SAMPLED_ROWS
MAX_ANSWER = 128  # a later choice of the same question may part from a prompt at any of its last so many tokens
MIN_SHARED = 8  # a prompt waits for another only if that saves it this many tokens


def share_prefixes(requests: list[Request]) -> list[Request]:
    """Have each scored prompt resume from the earlier one that shares most with it, as a question's choices do.

    A `Fork` names its leader by its index in `requests`.
    """
    arranged = list(requests)
    scored = [index for index, request in enumerate(requests) if request.scores_prompt]
    for index, leader, shared in _longest_shared(requests, scored):
        if shared > MIN_SHARED:
            position = shared - 1
            arranged[index] = replace(arranged[index], fork=Fork(leader, position))
            arranged[leader] = replace(arranged[leader], snapshots=(*arranged[leader].snapshots, position))
    for index in scored:
        # Nobody continues a benchmark's prompts, and on disk they would push the conversations out.
        arranged[index] = replace(arranged[index], rewind=MAX_ANSWER, is_continued=False)
    return arranged


def _longest_shared(requests: list[Request], indices: list[int]) -> Iterator[tuple[int, int, int]]:
    """For each request but the first: its index, the first request that shares most with it, and the shared length."""
    # A trie that branches only where prompts part: a request's followers, by the place and the token of their parting.
    followers: dict[tuple[int, int, tuple[int, ...]], int] = {}
    for index in indices[1:]:
        prompt, follower = requests[index].prompt, indices[0]
        while follower != index:
            leader = follower
            shared = len(commonprefix([prompt, requests[leader].prompt]))
            follower = followers.setdefault((leader, shared, tuple(prompt[shared : shared + 1])), index)
            if shared == len(prompt):
                break
        yield index, leader, shared


class Scorer:
    """Observes the passes of scored prompts. The prefix tree keeps their log-probabilities with the keys and values."""

    def __init__(self, head: Matrix, tree: PrefixTree) -> None:
        self._head, self._tree = head, tree

    def reusable_tokens(self, sequence: Sequence) -> int:
        """A scored prompt takes the log-probabilities that the tree has, and can skip only those tokens."""
        if _unscored(sequence):
            known = self._tree.known_logprobs(sequence.request.prompt, sequence.request.top_logprobs or 0)
            _add_logprobs(sequence, known[len(sequence.prompt_logprobs) :])
        return len(sequence.prompt_logprobs) if _unscored(sequence) else len(sequence.tokens)

    def wants(self, work: Work) -> bool:
        return bool(_positions_to_score(work))

    def observe(self, works: list[Work], hidden: mx.array) -> None:
        rows: list[int] = []
        targets: list[int] = []
        counts: dict[Sequence, int] = {}
        first_row = 0
        for work in works:
            if positions := _positions_to_score(work):
                rows += [first_row + position - work.span.position for position in positions]
                targets += [work.sequence.tokens[position + 1] for position in positions]
                counts[work.sequence] = len(positions)
            first_row += work.span.rows

        # One block may serve several requests, so it gets as many alternatives as any of them asks for.
        top = max((sequence.request.top_logprobs or 0 for sequence in counts), default=0)
        found: list[Logprob] = []
        for start in range(0, len(rows), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            arrays = log_probabilities(
                self._head(hidden[mx.array(rows[block])]), mx.array(targets[block], mx.uint32), top
            )
            # Reading waits for the block, so its logits are freed before the next block's are made.
            found += read_logprobs(arrays)

        for sequence, count in counts.items():
            own, found = found[:count], found[count:]
            _add_logprobs(sequence, own)
            if not any(math.isnan(entry.logprob) for entry in sequence.prompt_logprobs):
                self._tree.keep_logprobs(sequence.request.prompt, sequence.prompt_logprobs)


def _unscored(sequence: Sequence) -> range:
    """The positions whose rows have yet to give the next prompt token its log-probability."""
    if not sequence.request.scores_prompt:
        return range(0)
    return range(len(sequence.prompt_logprobs), len(sequence.request.prompt) - 1)


def _positions_to_score(work: Work) -> range:
    unscored = _unscored(work.sequence)
    return range(unscored.start, min(unscored.stop, work.end))


def _add_logprobs(sequence: Sequence, logprobs: list[Logprob]) -> None:
    """`logprobs` may have more alternatives than the sequence's request asks for."""
    top = sequence.request.top_logprobs or 0
    for entry in logprobs:
        sequence.prompt_logprobs.append(entry if len(entry.top) == top else entry._replace(top=entry.top[:top]))
