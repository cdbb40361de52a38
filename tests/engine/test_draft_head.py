"""The drafter's shortlist changes no reply, and follows each conversation."""

import mlx.core as mx
import pytest

from exaone_mlx import load
from exaone_mlx.engine.speculate.draft_head import PASSES_BETWEEN_LISTS, STATES_KEPT, STATES_NEEDED, DraftHead
from exaone_mlx.machine import plan
from exaone_mlx.model.linear import Format, Linear
from tools.models.checkpoints import tokens


class Conversation:
    def __init__(self, tokens):
        self.tokens = tokens


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 1, "repetition_penalty": 1.1}])
def test_replies_are_the_same_and_drafts_still_land(tiny_folder, tiny, monkeypatch, sampling):
    prompts = [tokens(20, seed) for seed in range(3)]
    options = sampling | {"max_tokens": 120, "num_draft_tokens": 2, "ignore_eos": True}
    monkeypatch.setattr(plan, "DRAFT_VOCABULARY", 1024)
    with load(tiny_folder) as llm:
        shortened = llm.generate_batch(prompts, **options)
    whole = tiny.generate_batch(prompts, **options)
    assert [result.tokens for result in shortened] == [result.tokens for result in whole]
    accepted, accepted_with_whole = (sum(result.stats.accepted for result in each) for each in (shortened, whole))
    assert accepted_with_whole / 2 < accepted < accepted_with_whole


def test_the_list_follows_the_conversations():
    # Four languages of 64 tokens each: a state along axis i favours language i.
    weights = mx.repeat(mx.eye(4, 64), 64, axis=0) + 0.01 * mx.random.normal((256, 64), key=mx.random.key(0))
    head = Linear(mx.quantize(weights, 64, 8), Format(8, 64))
    draft_head, states = DraftHead(head, size=130), 5 * mx.eye(4, 64)
    first, second = Conversation([7]), Conversation([])

    def listed_after(passes, languages):
        for _ in range(passes):
            for conversation, language in languages.items():
                draft_head.observe(conversation, states, language)
            draft_head.follow(languages)
        logits = draft_head(states)
        listed = mx.isfinite(logits)
        assert mx.allclose(mx.where(listed, logits, 0), mx.where(listed, head(states), 0), atol=1e-5)
        return {token for token, is_listed in enumerate(listed[0].tolist()) if is_listed}

    def language(index):
        return set(range(64 * index, 64 * index + 64))

    assert len(listed_after(STATES_NEEDED - 1, {first: 3})) == 256
    listed = listed_after(1, {first: 3})
    assert len(listed) == 130 and language(3) | {7} < listed
    assert len(listed_after(1, {first: 3, second: 1})) == 256  # nothing is known of the newcomer
    assert language(1) | language(3) < listed_after(STATES_NEEDED, {first: 3, second: 1})
    first.tokens.append(9)
    assert language(1) | language(2) | {7, 9} == listed_after(STATES_KEPT + PASSES_BETWEEN_LISTS, {first: 2, second: 1})
