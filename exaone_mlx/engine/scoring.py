"""The log-probabilities of a prompt's own tokens, from the hidden states that its prefill computes anyway."""

import mlx.core as mx

from ..memory_plan import MAX_SAMPLED_ROWS
from ..model.linear import Matrix
from .request import Logprob
from .sampling import log_probabilities, read_logprobs
from .work import Work

# Rows whose logits exist at once. They take the room that the plan keeps for the sampler, which makes far more copies.
BLOCK_ROWS = 4 * MAX_SAMPLED_ROWS


def score_prompts(head: Matrix, hidden: mx.array, works: list[Work]) -> None:
    """Add to each sequence's `prompt_logprobs`. `hidden` is the trunk's output for every row of the works."""
    rows: list[int] = []
    targets: list[int] = []
    first_row = 0
    for work in works:
        rows += [first_row + position - work.span.position for position in work.scored]
        targets += [work.sequence.tokens[position + 1] for position in work.scored]
        first_row += work.span.rows

    # One block may serve several requests, so it gets as many alternatives as any of them asks for.
    top = max(work.sequence.request.top_logprobs or 0 for work in works if work.scored)
    found: list[Logprob] = []
    for start in range(0, len(rows), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        arrays = log_probabilities(head(hidden[mx.array(rows[block])]), mx.array(targets[block], mx.uint32), top)
        found += read_logprobs(arrays)  # this waits for the block, so its logits are freed before the next

    start = 0
    for work in works:
        work.sequence.add_prompt_logprobs(found[start : start + len(work.scored)])
        start += len(work.scored)
