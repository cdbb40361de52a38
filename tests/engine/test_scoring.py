"""The log-probabilities of prompts: in Python, on the command line and as `echo`, against the numpy model."""

import math
import random
import unicodedata
from dataclasses import replace

import numpy as np
import openai
import pytest

from exaone_mlx import ExaoneError, InputError, Stream, load
from exaone_mlx.engine import scoring
from tests.support.naive import Naive
from tests.support.processes import run
from tools.models import checkpoints
from tools.models.checkpoints import tokens
from tools.rigs.servers import serving

TEXT = "/v1/completions"
SENTENCE = "The river keeps the light.\n강은 빛을 간직한다 🌊"
END_OF_TURN = 53


def distributions(naive, prompt):
    logits = naive.logits(prompt)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def expected(naive, prompt):
    return pytest.approx(distributions(naive, prompt)[np.arange(len(prompt) - 1), prompt[1:]].tolist(), abs=1e-4)


def scored(llm, prompts, top=0):
    return Stream(llm, [llm.prompter.prepare_scoring(prompt, top) for prompt in prompts]).results()


def values(result):
    return [entry.logprob for entry in result.prompt_logprobs]


def computed(results):
    return sum(result.stats.prompt_tokens - 1 - result.stats.cached_tokens for result in results)


def test_a_score_is_the_numpy_models_and_few_rows_have_logits_at_once(tiny, naive, monkeypatch):
    prompt, rows, progress = tokens(600), [], []
    original = scoring.log_probabilities
    monkeypatch.setattr(
        scoring, "log_probabilities", lambda logits, *rest: rows.append(len(logits)) or original(logits, *rest)
    )
    score = tiny.score(prompt, progress=lambda *both: progress.append(both))
    assert score.tokens == prompt and score.logprobs == expected(naive, prompt)
    assert score.perplexity == pytest.approx(math.exp(-np.mean(score.logprobs)))
    assert max(rows) <= 256 and progress[-1] == (599, 599)


def test_without_an_mtp_layer_and_beside_a_reply(tmp_path, naive):
    tensors = checkpoints.random_tensors(checkpoints.TINY, 0)
    folder = checkpoints.write(tmp_path, tensors={k: v for k, v in tensors.items() if not k.startswith("mtp.")})
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    with load(folder, prefill_step_size=16) as llm:
        requests = [llm.prepare(tokens(5, 1), **options), llm.prompter.prepare_scoring(tokens(90))]
        reply, score = Stream(llm, requests).results()
    assert values(score) == expected(naive, tokens(90))
    assert reply.tokens == naive.generate(tokens(5, 1), 12, temperature=0)


@pytest.mark.parametrize(("stride", "starts"), [(None, [0, 10, 20, 25]), (20, [0, 19, 25])])
def test_a_long_text_is_scored_in_windows(tiny, naive, stride, starts):
    text, wanted = tokens(45), []
    for start in starts:
        wanted += expected(naive, text[start : start + 20]).expected[len(wanted) - start :]
    assert tiny.score(text, window=20, stride=stride).logprobs == pytest.approx(wanted, abs=1e-4)


def test_the_default_window_is_the_whole_context(tmp_path):
    with load(checkpoints.write(tmp_path, checkpoints.TINY | {"max_position_embeddings": 64})) as llm:
        score = llm.score(tokens(100))
    assert (score.window, score.stride, len(score.logprobs)) == (64, 32, 99)
    assert score.logprobs[:63] == expected(Naive(tmp_path), tokens(64))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "two tokens"),
        ([5], {}, "two tokens"),
        ([5, 2048], {}, "token ids"),
        ([{"role": "user", "content": "a"}], {}, "not messages"),
        pytest.param("a" * (2**23 + 1), {}, "characters", id="huge"),
        ([5, 6], {"window": 4097}, "window must be an integer from 2 to 4096"),
        ([5, 6], {"window": 8, "stride": 9}, "stride"),
    ],
)
def test_what_cannot_be_scored(tiny, text, options, message):
    with pytest.raises(InputError, match=message):
        tiny.score(text, **options)


def test_nan_is_an_error_and_not_a_score(tmp_path):
    tensors = checkpoints.random_tensors(checkpoints.TINY, 0)
    tensors["model.embed_tokens.weight"][7] = np.nan
    with load(checkpoints.write(tmp_path, tensors=tensors)) as llm:
        with pytest.raises(ExaoneError, match="NaN"):
            llm.score([5, 6, 7, 8])
        assert math.isfinite(llm.score([5, 6, 9]).perplexity)


@pytest.mark.parametrize("together", [True, False])
def test_the_choices_of_a_question_compute_it_once(tiny_folder, naive, together):
    prompts = [tokens(70, question) + tokens(6, 10 + choice) for question in range(2) for choice in range(4)]
    with load(tiny_folder) as llm:
        results = scored(llm, prompts) if together else [scored(llm, [prompt])[0] for prompt in prompts]
    assert [values(result) for result in results] == [expected(naive, prompt) for prompt in prompts]
    assert computed(results) == 2 * (69 + 4 * 6)


def test_long_answers_that_come_together_share_their_question_too(tiny_folder):
    with load(tiny_folder) as llm:
        assert computed(scored(llm, [tokens(40) + tokens(150, seed) for seed in (1, 2, 3)])) == 39 + 3 * 150


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("tiny_folder", {"prefill_step_size": 24, "decode_concurrency": 3}),
        ("second_folder", {"prompt_cache_bytes": "1MB", "prompt_cache_dir": True}),
    ],
)
def test_random_trees_of_scores_and_replies(request, tmp_path, shape, settings):
    folder, rng = request.getfixturevalue(shape), random.Random(0)
    settings = settings | ({"prompt_cache_dir": tmp_path} if "prompt_cache_dir" in settings else {})
    naive, prompts, reused = Naive(folder), [tokens(40)], 0
    with load(folder, **settings) as llm:
        for _ in range(12):
            requests = []
            for _ in range(rng.choice([1, 2, 5])):
                earlier = rng.choice([prompts[0], *prompts[-6:]])[:70]
                prompt = earlier[: rng.randint(1 + len(earlier) // 2, len(earlier))]
                prompts.append(prompt + tokens(rng.choice([0, 1, 5, 30]), rng.randrange(99)))
                top = rng.choice([0, 0, 3])
                reply = llm.prepare(prompts[-1], max_tokens=2, temperature=0, logprobs=top, ignore_eos=True)
                echo = replace(reply, request=replace(reply.request, scores_prompt=True))
                requests.append(rng.choice([reply, echo, llm.prompter.prepare_scoring(prompts[-1], top)]))
            for prepared, result in zip(requests, Stream(llm, requests).results()):
                asked, whole = prepared.request, prepared.request.prompt + result.tokens
                entries, rows = result.prompt_logprobs + result.logprobs, distributions(naive, whole)[:-1]
                first = 0 if asked.scores_prompt else len(asked.prompt) - 1
                assert [entry.token for entry in entries] == whole[first + 1 :]
                for entry, row in zip(entries, rows[first:], strict=True):
                    wanted = [row[entry.token], *np.sort(row)[::-1][: asked.top_logprobs]]
                    assert np.allclose([entry.logprob, *(value for _, value in entry.top)], wanted, atol=1e-4)
                reused += result.stats.cached_tokens > 0
        caches = llm.worker.engine.caches
        llm.wait_until_idle()
        assert caches.tree.size <= caches.prefix_capacity and caches.reserved == 0
    assert reused > 10


def test_the_command_reads_a_file_as_people_save_it(tiny, tiny_folder, tmp_path):
    (tmp_path / "text").write_bytes(f"\ufeff\n{SENTENCE}\n\n".replace("\n", "\r\n").encode())
    done = run("-m", "exaone_mlx", "score", tmp_path / "text", "--model", tiny_folder, "--window", 12)
    score = tiny.score(SENTENCE, window=12)
    assert float(done.stdout.split()[1]) == pytest.approx(score.perplexity, rel=1e-4)
    assert f"{len(score.tokens)} tokens" in done.stdout and "windows of 12 tokens" in done.stderr


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving("--model", tiny_folder, "--temp", 0) as server:
        yield server


@pytest.fixture(scope="module")
def complete(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    return lambda **fields: client.completions.create(model="m", echo=True, **fields)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_of_a_batch_of_token_ids(complete, naive, max_tokens):
    prompts = [tokens(20, max_tokens) + [200 + i] for i in range(20)] + [[200]]
    response = complete(prompt=prompts, max_tokens=max_tokens, logprobs=1)
    assert response.usage.completion_tokens == max_tokens * len(prompts)
    assert response.usage.prompt_tokens_details.cached_tokens == 19 * 19
    for prompt, choice in zip(prompts, response.choices, strict=True):
        whole = prompt + naive.generate(prompt, max_tokens, temperature=0)
        first, *others = choice.logprobs.token_logprobs
        assert first is None and others == expected(naive, whole) and choice.finish_reason == "length"
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(distributions(naive, whole)[:-1].max(axis=-1).tolist(), abs=1e-4)


def test_echo_counts_the_token_that_ends_the_turn(complete):
    (choice,) = complete(prompt=tokens(5), max_tokens=1, logprobs=0, logit_bias={END_OF_TURN: 100}).choices
    assert choice.logprobs.tokens[5:] == ["<|endofturn|>"] and choice.finish_reason == "stop"


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_offsets_index_the_text_that_is_echoed(complete, tiny, form):
    """A client finds the tokens of an answer by the length of its question."""
    for question, answer in (("수도는 어디? 답:", " 서울"), ("<|user|>café\u0958<think>", "é 각")):
        question, answer = unicodedata.normalize(form, question), unicodedata.normalize(form, answer)
        (choice,) = complete(prompt=question + answer, max_tokens=1, logprobs=0).choices
        *offsets, of_reply = choice.logprobs.text_offset
        assert choice.text.startswith(question + answer) and of_reply == len(question + answer)
        assert sum(offset >= len(question) for offset in offsets) == len(tiny.tokenizer.encode(answer))


def test_echo_of_text_whole_and_streamed(complete, tiny):
    fields = {"prompt": SENTENCE, "max_tokens": 3, "logprobs": 2}
    (choice,) = complete(**fields).choices
    assert choice.text == SENTENCE + tiny.generate(SENTENCE, max_tokens=3, temperature=0).text
    assert choice.logprobs.text_offset[-3] == len(SENTENCE)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert "\ufffd" in token or choice.text[offset:].startswith(token)

    pieces = [chunk.choices[0] for chunk in complete(**fields, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    for name in ("tokens", "text_offset", "token_logprobs"):
        streamed = [item for piece in pieces for item in getattr(piece.logprobs, name)]
        assert streamed == pytest.approx(getattr(choice.logprobs, name), abs=1e-4)

    (plain,) = complete(prompt=SENTENCE, max_tokens=0).choices
    assert (plain.text, plain.logprobs) == (SENTENCE, None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"echo": False}, "max_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": ["a"] * 129}, "at most 128"),
        ({"prompt": [5] * 4097}, "4096"),
        ({"prompt": [[5] * 4000] * 2, "n": 16, "logprobs": 20}, "log-probabilities"),
    ],
)
def test_echoes_that_are_refused(server, fields, message):
    status, body = server.call(TEXT, {"prompt": "a b", "echo": True, "max_tokens": 0, "logprobs": 1} | fields)
    assert status == 400 and message in body["error"]["message"]
