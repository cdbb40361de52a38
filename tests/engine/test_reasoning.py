"""Reasoning is closed for the model: where its turn would end, and when the caller asks."""

import asyncio
import json

import pytest

from exaone_mlx.engine.request import OpenReasoning, Request, Sampling
from tests.support.replies import GO
from tests.support.toy_engine import Toy, reply_to
from tools.models.checkpoints import tokens

END_THINK, CLOSING = 3, [5, 3, 6]
THINKING = OpenReasoning(None, END_THINK, CLOSING, None)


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


@pytest.mark.parametrize("depth", [0, 3, None])
@pytest.mark.parametrize("steps", range(8))
def test_answer_now_while_waiting_prefilling_or_decoding(depth, steps):
    toy, prompt = Toy(chunk=32), tokens(70)
    job, other = (toy.submit(text, 40, depth=depth, thinking=THINKING) for text in (prompt, tokens(9)))
    toy.step(steps)
    reasoning = job.tokens
    toy.engine.answer_now(job.id)
    toy.finish()
    assert job.tokens == (reasoning + CLOSING + reply_to(prompt + reasoning + CLOSING, 40))[:40]
    assert other.tokens == reply_to(other.prompt, 40)


@pytest.mark.parametrize("reasoning", [None, THINKING._replace(budget=2)])
def test_answer_now_leaves_an_answer_alone(reasoning):
    toy = Toy()
    job = toy.submit(tokens(9), 20, thinking=reasoning)
    toy.step(5)
    toy.engine.answer_now(job.id)
    toy.finish()
    toy.engine.answer_now(job.id)
    assert job.tokens == Toy().run(tokens(9), 20, thinking=reasoning).tokens


def test_answer_now_in_the_middle_of_a_stream_keeps_to_the_schema(tiny):
    schema = {"enum": ["yes", "no"]}
    stream = tiny.stream(GO, seed=1, json_schema=schema, logit_bias={tiny.tokenizer.control["</think>"]: -100})
    next(event for event in stream if event.type == "reasoning")
    stream.answer_now()
    (result,) = stream.results()
    assert result.reasoning and result.finish_reason == "stop" and json.loads(result.text) in schema["enum"]


def test_answer_now_before_the_prompt_has_been_prepared(tiny):
    async def ask():
        with tiny.worker.together():  # holds the other thread back
            stream = tiny.stream(GO, seed=1, max_tokens=8)
            stream.answer_now()
        return await stream.aresults()

    (result,) = asyncio.run(ask())
    closing = tiny.tokenizer.encode("\n</think>\n\n")
    assert result.tokens[: len(closing)] == closing and result.text and not result.reasoning
