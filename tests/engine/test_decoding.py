"""Whatever is drafted and whatever shares the batch, a reply is that of a naive uncached loop."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from exaone_mlx import ContextError, Done, ExaoneError, InputError, Text, load
from exaone_mlx.engine.engine import Engine
from exaone_mlx.engine.speculate.copying import CopyDrafter
from exaone_mlx.engine.speculate.costs import CostModel
from exaone_mlx.engine.speculate.mtp import DepthPolicy
from exaone_mlx.engine.speculate.speculator import Drafter
from exaone_mlx.engine.step import Stepper
from exaone_mlx.engine.work import Draft
from exaone_mlx.model.cache import WindowCache, extend_full_windows
from tests.support.naive import Naive
from tests.support.questions import ANSWER, QUESTION
from tools.demo.conversations import user
from tools.models.checkpoints import SHORT_CONTEXT, WINDOW, tokens

LENGTH = 24
GREEDY, SEEDED = {"temperature": 0}, {"temperature": 1.0, "top_p": 0.95, "seed": 3}
PROMPTS = [tokens(length, length) for length in (1, *range(WINDOW - 4, WINDOW + 2), 45, 70)]


@pytest.fixture(scope="module")
def expected(naive):
    @functools.cache
    def replies(temperature):
        return [naive.generate(prompt, LENGTH, **(SEEDED if temperature else GREEDY)) for prompt in PROMPTS]

    return lambda sampling: replies(sampling["temperature"])


def one_by_one(llm, replies, **options):
    """Each reply goes half a window past the first full window, or past its prompt, and must begin as `replies` do."""
    results = []
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        length = max(0, WINDOW - len(prompt)) + WINDOW // 2
        results.append(llm.generate(prompt, **options | {"max_tokens": length}))
        assert results[-1].tokens == reply[:length]
    return results


def forget_what_was_learned(llm, monkeypatch):
    speculator = llm.worker.engine.speculator
    monkeypatch.setattr(speculator, "costs", CostModel())
    monkeypatch.setattr(speculator.drafters[0], "policy", DepthPolicy())


@pytest.fixture
def fresh_policy(tiny, monkeypatch):
    forget_what_was_learned(tiny, monkeypatch)


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED])
@pytest.mark.parametrize("depth", [0, 1, 2, 3, 4, 5, "auto"])
def test_alone_and_in_a_ragged_batch(tiny, expected, fresh_policy, depth, sampling):
    options = sampling | {"max_tokens": LENGTH, "num_draft_tokens": depth, "ignore_eos": True}
    alone = one_by_one(tiny, expected(sampling), **options)
    assert [result.tokens for result in tiny.generate_batch(PROMPTS, **options)] == expected(sampling)
    drafted, accepted = (sum(getattr(result.stats, name) for result in alone) for name in ("drafted", "accepted"))
    assert bool(drafted) == bool(depth)
    if depth not in (0, "auto"):  # how many "auto" drafts depends on this machine's timing
        assert 0 < accepted < drafted


def test_auto_is_the_default_and_drafts_where_that_pays(demo, monkeypatch):
    forget_what_was_learned(demo, monkeypatch)
    monkeypatch.setattr(CostModel, "observe", lambda *_: None)  # so that this machine's timing plays no part
    result = demo.chat([user(QUESTION)], temperature=0)
    assert result.text == ANSWER and result.stats.accepted > len(result.tokens) / 2
    assert result.stats.accepted_by_position[1]


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED])
@pytest.mark.parametrize("depth", [1, 2, 3, 4, 5, 11])
def test_a_rejection_at_every_draft_position(tiny, expected, monkeypatch, depth, sampling):
    turns, outcomes = {}, set()

    class Oracle(Drafter):
        def plan(self, sequence, limit, prices):
            """The true continuation with one wrong token, whose place differs by row and by step."""
            row = PROMPTS.index(sequence.request.prompt)
            drafts = expected(sampling)[row][sequence.generated :][:limit]
            wrong = turns[row] = (turns.get(row, row) + 7) % (depth + 1)
            outcomes.add(min(wrong, len(drafts)))
            return Draft([token ^ (i == wrong) for i, token in enumerate(drafts)], speed=2)

    speculator = tiny.worker.engine.speculator
    monkeypatch.setattr(speculator, "drafters", [*speculator.drafters, Oracle()])
    options = sampling | {"max_tokens": LENGTH, "num_draft_tokens": depth, "ignore_eos": True}
    one_by_one(tiny, expected(sampling), **options)
    assert [result.tokens for result in tiny.generate_batch(PROMPTS, **options)] == expected(sampling)
    assert outcomes == set(range(depth + 1))


class BlockDrafter(Drafter):
    """Makes a block of four tokens at once, on the device. It knows the replies, but its last token is wrong."""

    reads_hidden = True

    def __init__(self, replies):
        self.replies, self.rows_seen, self.outcomes = replies, 0, []

    def plan(self, sequence, limit, prices):
        return Draft([], on_device=min(4, limit), speed=100, drafter=self)

    def propose(self, current):
        for work in current.works:
            if work.draft.drafter is self:
                reply = self.replies[PROMPTS.index(work.sequence.request.prompt)]
                block = mx.array(reply[work.sequence.generated :][: work.draft.length], mx.uint32)
                work.drafts = block ^ (mx.arange(len(block)) == 3).astype(mx.uint32)

    def commit(self, current, hidden, prices):
        self.rows_seen += len(hidden)

    def learn(self, work, sampled):
        self.outcomes.append((work.draft.length, len(sampled) - 1))


def test_a_third_drafter_needs_no_change_to_the_engine(tiny, expected, monkeypatch):
    block, speculator = BlockDrafter(expected(SEEDED)), tiny.worker.engine.speculator
    monkeypatch.setattr(speculator, "drafters", [*speculator.drafters, block])
    results = tiny.generate_batch(PROMPTS, max_tokens=LENGTH, ignore_eos=True, **SEEDED)
    assert [result.tokens for result in results] == expected(SEEDED)
    assert all(result.stats.accepted_by_position == [6, 6, 5, 0] for result in results)
    assert set(block.outcomes) == {(0, 0), (4, 3)}
    assert block.rows_seen == sum(map(len, PROMPTS)) + len(PROMPTS) * (5 * 5 + 3)


@pytest.fixture
def drafts_seen(monkeypatch):
    seen, accept = [], Engine._accept

    def spy(self, work, *rest):
        if work.draft.length:
            seen.append((tuple(work.sequence.tokens), work.drafts.tolist()))
        return accept(self, work, *rest)

    monkeypatch.setattr(Engine, "_accept", spy)
    return seen


@pytest.mark.parametrize("shape", ["tiny_folder", "second_folder"])
def test_chained_drafts_are_those_of_the_mtp_layer(request, shape, drafts_seen):
    folder = request.getfixturevalue(shape)
    with load(folder, prefill_step_size=32) as llm:
        for _ in range(2):  # the second time from cached prefixes
            llm.generate_batch(PROMPTS[-3:], max_tokens=14, num_draft_tokens=4, **GREEDY)
    reference = functools.cache(Naive(folder).drafts)
    assert len(drafts_seen) > 20
    assert [drafts for _, drafts in drafts_seen] == [reference(text, len(drafts)) for text, drafts in drafts_seen]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.3, "min_p": 0.1},
        {"top_p": 0.4},
        {"top_p": 0.9, "top_k": 40, "min_p": 0.02},
        {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {500: 14.0}},
        {"temperature": 0.3, "presence_penalty": 1.0, "frequency_penalty": 0.8, "logit_bias": {500: 14.0, 600: 13.0}},
    ],
)
@pytest.mark.parametrize("depth", [0, 3])
def test_filters_and_penalties_see_the_drafts(tiny, naive, options, depth):
    options = {"seed": 5, "top_p": 1.0} | options
    result = tiny.generate(PROMPTS[3], max_tokens=LENGTH, num_draft_tokens=depth, ignore_eos=True, **options)
    assert result.tokens == naive.generate(PROMPTS[3], LENGTH, **options)


def test_overlapping_calls_with_different_options(tiny, expected):
    def call(i):
        sampling = (GREEDY, SEEDED)[i % 2]
        result = tiny.generate(
            PROMPTS[i], max_tokens=LENGTH - i, num_draft_tokens=(0, 2, "auto")[i % 3], ignore_eos=True, **sampling
        )
        return result.tokens == expected(sampling)[i][: LENGTH - i]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert all(pool.map(call, range(len(PROMPTS))))


def test_without_an_mtp_layer(tiny_folder, expected, tmp_path):
    mlx_lm.convert(str(tiny_folder), str(tmp_path / "plain"), dtype="float32")
    with load(tmp_path / "plain", prefill_step_size=32) as llm:
        assert llm.worker.engine.model.mtp is None
        results = llm.generate_batch(PROMPTS, max_tokens=LENGTH, ignore_eos=True, **SEEDED)
    assert [result.tokens for result in results] == expected(SEEDED)


def test_windows_extended_together_survive_any_change_of_company():
    rng, window = random.Random(0), 4
    caches, histories = [WindowCache(window) for _ in range(4)], [rng.sample(range(999), window) for _ in range(4)]

    def entries(values):
        return [sign * mx.array(values)[:, None, :, None] for sign in (1, -1)]

    for cache, history in zip(caches, histories, strict=True):
        cache.extend(entries([history]), 0)
    batch = [0, 1, 2]
    for _ in range(400):
        change, one = rng.random(), rng.choice(batch)
        if change < 0.3:
            batch = rng.choice([rng.sample(range(4), 3), rng.sample(batch, len(batch)), batch[:2]])
        elif change < 0.4:  # a span of drafts, all but the first rejected
            caches[one].extend(entries([[7, 8, 9]]), len(histories[one]))
            histories[one].append(7)
        rows = rng.choice([1, 1, 2, 3])
        new = [rng.sample(range(999), rows) for _ in batch]
        seen = extend_full_windows([caches[i] for i in batch], entries(new), [len(histories[i]) for i in batch])
        visible = [histories[i][1 - window :] + values for i, values in zip(batch, new, strict=True)]
        assert seen[0][:, 0, :, 0].tolist() == (-seen[1])[:, 0, :, 0].tolist() == visible
        for i, values in zip(batch, new, strict=True):
            histories[i] += values[: rng.randint(1, rows)]


def test_log_probabilities(tiny, naive):
    result = tiny.generate(PROMPTS[3], max_tokens=8, logprobs=3, num_draft_tokens=2, **SEEDED)
    logits = naive.logits(PROMPTS[3] + result.tokens)[-9:-1]
    for entry, token, row in zip(
        result.logprobs, result.tokens, logits - np.log(np.exp(logits).sum(-1, keepdims=True)), strict=True
    ):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert [id for id, _ in entry.top] == np.argsort(-row)[:3].tolist()


def test_copying_drafts_long_spans_and_changes_nothing(tiny, fresh_policy, monkeypatch):
    monkeypatch.setattr(CostModel, "observe", lambda *_: None)  # so that this machine's timing plays no part
    monkeypatch.setattr(tiny.worker.engine.speculator, "drafters", [CopyDrafter(tiny.tokenizer.encode_text)])
    options = {"max_tokens": 200, "temperature": 0, "logit_bias": dict.fromkeys(range(500, 504), 30.0)}
    result = tiny.generate(PROMPTS[3], **options)
    assert result.tokens == tiny.generate(PROMPTS[3], num_draft_tokens=0, **options).tokens
    assert len(result.stats.drafted_by_position) > 6


@pytest.mark.parametrize("depth", [0, 3])
def test_one_read_back_a_step(tiny, monkeypatch, depth):
    calls = {"eval": 0, "launch": 0}

    def counted(name, function):
        return lambda *arguments: calls.update({name: calls[name] + 1}) or function(*arguments)

    monkeypatch.setattr(mx, "eval", counted("eval", mx.eval))
    monkeypatch.setattr(Stepper, "launch", counted("launch", Stepper.launch))
    tiny.generate(PROMPTS[3], max_tokens=LENGTH, num_draft_tokens=depth, **SEEDED)
    assert 0 < calls["eval"] == calls["launch"] <= LENGTH


def test_cancelling(tiny):
    stream = tiny.stream(PROMPTS[0], max_tokens=4000, ignore_eos=True)
    next(event for event in stream if isinstance(event, Text))
    stream.cancel()
    *_, last = stream
    assert isinstance(last, Done) and last.result.finish_reason == "cancelled" and len(last.result.tokens) < 2000

    dropped = tiny.stream(PROMPTS[0], max_tokens=4000, ignore_eos=True)
    next(dropped)
    (sequence,) = tiny.worker.engine.running
    del dropped
    tiny.wait_until_idle()
    assert sequence.generated < 2000


def test_the_context_is_a_limit(short):
    with pytest.raises(ContextError, match=f"600 tokens.*{SHORT_CONTEXT}"):
        short.generate(tokens(600))
    with pytest.raises(ContextError, match=f"over .* tokens.*{SHORT_CONTEXT}"):
        short.generate("word " * 5_000_000)
    result = short.generate(tokens(SHORT_CONTEXT - 6), max_tokens=100, num_draft_tokens=5, ignore_eos=True)
    assert (len(result.tokens), result.finish_reason) == (6, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ("", {}, "empty"),
        ([5000], {}, "token ids"),
        ([1.5], {}, "token ids"),
        (None, {}, "must be text"),
        ("\ud800", {}, "Unicode"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"num_draft_tokens": "many"}, "num_draft_tokens"),
        ("a", {"stop": [1]}, "stop"),
        ("a", {"temp": 1}, "unknown option: temp"),
    ],
)
def test_bad_input_is_named(tiny, prompt, options, named):
    with pytest.raises(InputError, match=named):
        tiny.generate(prompt, **options)


def test_a_closed_model_says_so(tiny_folder):
    llm = load(tiny_folder)
    llm.close()
    with pytest.raises(ExaoneError, match="closed"):
        llm.generate("a")
