"""A turn that would end inside its reasoning gets an answer."""

import pytest

from exaone_mlx.engine.request import OpenReasoning, Request, Sampling
from tests.support.replies import GO
from tools.models.checkpoints import tokens


@pytest.mark.parametrize("depth", [0, 1, 3, "auto"])
def test_the_reasoning_is_closed_in_place_of_the_end_of_turn(tiny, naive, depth):
    (stop,) = tiny.tokenizer.stop_tokens
    closing = tiny.tokenizer.encode("\n</think>\n\n")
    bias = {stop: 7.5, closing[1]: -100}
    prompt = tiny.prepare(GO).request.prompt

    def until_stop(prompt, seed):
        reply = naive.generate(prompt, 24, seed, bias, temperature=1.0)
        return reply[: reply.index(stop) + 1] if stop in reply else reply

    options = {"temperature": 1.0, "top_p": 1.0, "max_tokens": 24, "logit_bias": bias, "num_draft_tokens": depth}
    with tiny.worker.together():
        streams = [tiny.stream(GO, seed=seed, logprobs=True, **options) for seed in range(4)]
    answered = 0
    for seed, stream in enumerate(streams):
        expected = until_stop(prompt, seed)
        if expected[-1] == stop:
            expected = expected[:-1] + closing
            expected += until_stop(prompt + expected, seed)
        (result,) = stream.results()
        assert result.tokens == [entry.token for entry in result.logprobs] == expected[:24]
        answered += bool(result.reasoning and result.text)
    assert answered


@pytest.mark.parametrize("is_call_end", [True, False])
def test_a_turn_may_end_after_a_call_with_its_reasoning_open(tiny, naive, is_call_end):
    first, stop = naive.generate(tokens(9), 2, temperature=0)
    thinking = OpenReasoning(None, end=0, closing=[1, 0, 1], call_end=first if is_call_end else None)
    request = Request(tokens(9), 4, Sampling(0), stop_tokens=frozenset([stop]), thinking=thinking)
    reply = []
    tiny.worker.submit(request, lambda update: reply.extend(update.tokens))
    tiny.wait_until_idle()
    assert reply == ([first, stop] if is_call_end else [first, 1, 0, 1])
