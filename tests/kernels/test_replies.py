"""A conversion answers a question with every kernel on, and gives the stock operations' reply."""

import os
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx import Result, load
from exaone_mlx.kernels import selection, trial
from tests.kernels import device
from tests.support.questions import ANSWER, QUESTION
from tools.demo.conversations import user

pytestmark = pytest.mark.usefixtures("gpu")
GIVEN_MODEL = os.environ.get("EXAONE_MLX_TEST_MODEL")
# Granite's own system message holds today's date, so it is replaced. Granite's answer has no near tie,
# and it repeats words of the question, which are drafted by copying.
REAL_QUESTION = [
    {"role": "system", "content": "Answer in one sentence."},
    user("What is the capital city of South Korea?"),
]
ALTERNATIVES = 5  # the likeliest tokens at each place, whose log-probabilities are compared
# The kernels' error may be this many times the stock operations' own. In float32 both are only noise.
MAX_ERROR_RATIO, FLOAT32_NOISE = 2, 1e-3


class StockReply(NamedTuple):
    result: Result
    exact: np.ndarray  # the log-probabilities at each place of the reply in float32, [tokens, vocabulary]

    def error(self, result):
        """The mean error in the log-probabilities of a reply that has the same tokens."""
        places = zip(result.logprobs, self.exact, strict=True)
        return np.mean([abs(logprob - exact[token]) for place, exact in places for token, logprob in place.top])

    def lead(self, place):
        """How far the chosen token's log-probability is above the next one's. A near tie has a small lead."""
        (_, first), (_, second), *_ = self.result.logprobs[place].top
        return first - second


def ask(llm, messages, options):
    return llm.chat(messages, temperature=0, logprobs=ALTERNATIVES, **options)


def stock_reply(model, dtype, messages, options):
    with load(model, dtype=dtype, kernels="off") as llm:
        prompt = llm.prepare(messages, **options).request.prompt
        result = ask(llm, messages, options | {"num_draft_tokens": 0})
    with load(model, dtype="float32", kernels="off") as llm:
        logits = llm.logits([*prompt, *result.tokens[:-1]])[len(prompt) - 1 :]
    return StockReply(result, np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True)))


def reply_with_every_kernel(model, dtype, messages, options, monkeypatch):
    device.fix_races(monkeypatch)
    launches = device.count_launches(monkeypatch)
    with load(model, dtype=dtype) as llm:
        for kind in selection.KINDS:
            # A fused module owns the stock one that it replaces.
            declined = [site for site in selection.sites(llm.worker.engine.model, kind) if type(site.owner) is not kind]
            assert not declined, f'the "{kind.name}" kernel is not used in {len(declined)} places'
        launches.clear()
        result = ask(llm, messages, options)
    print(f"\n{result.text!r}: {len(result.tokens)} tokens, {result.stats.accepted} of {result.stats.drafted} drafts")
    print(f"Launches: {dict(launches)}")
    assert set(launches) == device.KERNELS
    return result


def require_same_reply(result, stock):
    for place, (token, expected) in enumerate(zip(result.tokens, stock.result.tokens)):
        assert token == expected, f"token {place} differs, where the stock one led by {stock.lead(place):.3f}"
    # A fault can be too small to change a token of one short reply.
    error, stock_error = stock.error(result), stock.error(stock.result)
    print(f"Mean error in log-probability: {error:.3f} with kernels, {stock_error:.3f} without")
    print(f"The closest tie: {min(map(stock.lead, range(len(result.tokens)))):.3f}")
    assert error <= MAX_ERROR_RATIO * stock_error + FLOAT32_NOISE, "the log-probabilities differ"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_demo_answers_with_every_kernel_on(converted_demo, monkeypatch, dtype):
    job = (converted_demo.path, dtype, [user(QUESTION)], {"num_draft_tokens": 3})
    stock = stock_reply(*job)
    result = reply_with_every_kernel(*job, monkeypatch)
    require_same_reply(result, stock)
    assert result.text == ANSWER and result.stats.accepted > 10


@pytest.mark.skipif(not GIVEN_MODEL, reason="make kernels MODEL=FOLDER names one")
def test_a_given_model_answers_with_every_kernel_on(monkeypatch, capsys):
    """In the type that it is stored in, and with the default drafts, as a user runs it."""
    job = (GIVEN_MODEL, None, REAL_QUESTION, {"max_tokens": 24, "thinking": False})
    stock = stock_reply(*job)
    with capsys.disabled():
        result = reply_with_every_kernel(*job, monkeypatch)
        require_same_reply(result, stock)
    assert result.stats.drafted


@pytest.mark.parametrize(
    ("file", "right", "wrong", "the_trial_checks", "complaint"),
    [
        ("gate_up.kernel", "gate * logistic(gate)", "gate * logistic(2.0f * gate)", True, "is not used"),
        ("gate_up.kernel", "gate * logistic(gate)", "gate * logistic(2.0f * gate)", False, "log-probabilities differ"),
        ("qk_norm.kernel", "ROPE ? sine(angle)", "ROPE ? -sine(angle)", False, r"token \d+ differs"),
    ],
)
def test_a_planted_fault_fails_the_check(
    converted_demo, monkeypatch, tmp_path, file, right, wrong, the_trial_checks, complaint
):
    job = (converted_demo.path, "bfloat16", [user(QUESTION)], {"num_draft_tokens": 0, "max_tokens": 24})
    stock = stock_reply(*job)
    device.plant(monkeypatch, tmp_path, file, right, wrong)
    if not the_trial_checks:
        monkeypatch.setattr(trial, "check", lambda *_: None)
    with pytest.raises(AssertionError, match=complaint):
        require_same_reply(reply_with_every_kernel(*job, monkeypatch), stock)
