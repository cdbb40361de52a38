"""With little room beside the weights, and default options, every promise still holds."""

import json
import threading

import pytest

from exaone_mlx import ContextError, load
from exaone_mlx.engine.cache import manager
from exaone_mlx.engine.engine import Engine
from tests.support import state_machine
from tests.support.contexts import new_message_and_template, read_again, with_room_for, words
from tests.support.processes import PATIENT, ranks, run
from tests.support.questions import ANSWER, QUESTION
from tools.demo.conversations import user
from tools.models import checkpoints
from tools.models.checkpoints import TINY, tokens

SEEDED = {"seed": 1, "ignore_eos": True}


@pytest.fixture
def most_running(monkeypatch):
    counts, step = [0], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine, now: step(engine, now) or counts.append(len(engine.running)))
    return lambda: max(counts)


def test_default_options_reuse_and_batch(most_running):
    with with_room_for(32768) as llm:
        messages = [user(words(300))]
        for turn in range(3):
            result = llm.chat(messages, seed=1)
            assert not turn or read_again(result) == new_message_and_template(llm, QUESTION)
            messages += [result.message, user(QUESTION)]
            llm.wait_until_idle()
        assert [result.text for result in llm.generate_batch([[user(QUESTION)]] * 8, temperature=0)] == [ANSWER] * 8
        assert most_running() == 8


def test_a_conversation_that_fills_all_the_room_is_reused_whole(tiny_folder, tiny):
    with with_room_for(3000, tiny_folder) as llm:
        prompt = []
        for turn in range(10):
            prompt += [51, *tokens(290 - 3 * (turn == 9), turn), 54]
            result = llm.generate(prompt, max_tokens=8, **SEEDED)
            assert not turn or read_again(result) <= 293
            prompt += result.tokens
        assert len(prompt) == 2997 and result.tokens == tiny.generate(prompt[:-8], max_tokens=8, **SEEDED).tokens
        assert read_again(llm.generate(prompt[:-8], max_tokens=32000)) == 1

        # A request on the side costs it only its end.
        llm.generate(tokens(200, 99), max_tokens=5)
        assert llm.generate(prompt, max_tokens=1).stats.cached_tokens > 2000


def test_reading_ahead_of_earlier_turns_does_not_evict_the_latest(tiny_folder, monkeypatch):
    call = {"role": "assistant", "reasoning_content": "Again.", "tool_calls": [{"name": "f", "arguments": {}}]}
    with with_room_for(1500, tiny_folder) as llm:
        messages, turns = [user("Go.")], []
        with monkeypatch.context() as busy:  # an agent leaves no idle time between its steps
            busy.setattr(llm.worker, "prefetch", turns.append)
            for step in range(6):
                messages += [call, {"role": "tool", "content": words(110, step)}]
                reply = llm.chat(messages, max_tokens=3, seed=1).message
        with llm.worker.together():
            for turn in turns[:-1]:  # each of these replies was a call, so its reasoning would have been kept
                llm.worker.prefetch(turn._replace(prompt=lambda turn=turn: turn.after))
            llm.worker.prefetch(turns[-1])
        llm.wait_until_idle()
        result = llm.chat([*messages, reply, user(QUESTION)], max_tokens=1)
        assert result.stats.prompt_tokens > 1000 and read_again(result) == new_message_and_template(llm, QUESTION)


def test_max_tokens_is_a_ceiling_and_the_context_a_limit(tiny_folder):
    with with_room_for(1100, tiny_folder) as llm:
        result = llm.generate(tokens(1090), max_tokens=32000, **SEEDED)
        assert (len(result.tokens), result.finish_reason) == (10, "length")
        with pytest.raises(ContextError, match="1100"):
            llm.generate(tokens(1100))


def test_the_oldest_prefix_goes_first(tiny_folder):
    with with_room_for(1024, tiny_folder) as llm:
        results = [llm.generate(tokens(200, seed), max_tokens=1) for seed in (0, 1, 2, 0, 3, 4, 0, 1)]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 0, 199, 0, 0, 199, 0]


@pytest.mark.parametrize("settings", [{}, {"prompt_cache_bytes": 0}, {"kv_bits": 8}])
@pytest.mark.parametrize("depth", [0, 3])
def test_the_newest_is_paused_and_carries_on_with_the_same_tokens(tiny_folder, monkeypatch, settings, depth):
    monkeypatch.setattr(manager, "MIN_GROWTH", 32)  # all four have room to start, and soon need more
    prompts = [tokens(200, seed) for seed in range(4)]
    options = SEEDED | {"max_tokens": 125, "num_draft_tokens": depth}
    with with_room_for(1024, tiny_folder, **settings) as llm:
        together = llm.generate_batch(prompts, **options)
        assert llm.worker.engine.scheduler.preemptions
        assert together[-1].stats.total_time > together[0].stats.total_time
        assert together[-1].tokens == llm.generate(prompts[-1], **options).tokens


def test_choices_of_one_prompt_compute_it_once(tiny_folder, most_running):
    with load(tiny_folder) as llm:
        results = llm.generate_batch([tokens(700)] * 4, max_tokens=10, ignore_eos=True)
    assert [read_again(result) for result in results] == [700, 1, 1, 1] and most_running() == 4


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_the_peak_of_a_prompt_that_fills_the_context(kv_bits):
    program = f"""
from tools.models.checkpoints import tokens
from tests.support.contexts import with_room_for
with with_room_for(2200, kv_bits={kv_bits}, prefill_step_size=384) as llm:
    print(llm.generate(tokens(2190)).stats.peak_memory / llm.settings.memory_limit)"""
    assert 0.1 < float(run("-c", program).stdout) < 1


def test_one_client_does_not_keep_every_slot(tiny_folder):
    with load(tiny_folder, decode_concurrency=4) as llm:
        with llm.worker.together():
            greedy = [llm.stream([200 + i], max_tokens=3000, ignore_eos=True) for i in range(8)]
        next(greedy[3])
        assert len(llm.generate([300], max_tokens=5, ignore_eos=True).tokens) == 5
        for stream in greedy:
            stream.cancel()
        assert {stream.results()[0].finish_reason for stream in greedy} == {"cancelled"}


@pytest.mark.parametrize("length", [100, 600])
def test_a_long_prompt_is_served_among_endless_shorter_ones(tiny_folder, length):
    served, answered = threading.Event(), []

    def ask_again_and_again():
        while not served.is_set() and len(answered) < 200:
            answered.append(llm.generate(tokens(length), max_tokens=2))

    with load(tiny_folder, prompt_cache_bytes=0, prefill_step_size=128) as llm:
        clients = [threading.Thread(target=ask_again_and_again) for _ in range(4)]
        for client in clients:
            client.start()
        llm.generate(tokens(1200), max_tokens=1)
        served.set()
        for client in clients:
            client.join()
    assert len(answered) < 100


# Its keys and values are much of its memory, so that holding them twice would show.
WIDE_KV = TINY | {"num_attention_heads": 2, "head_dim": 256}
# Ranks wait for each other twice a layer, which is slow where they have no core each.
ONE_LAYER_OF_EACH_KIND = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "is_moe_layer": None,
}


@pytest.mark.parametrize(
    ("rank_count", "seed", "config"), [(1, 0, WIDE_KV), (2, 1, WIDE_KV | ONE_LAYER_OF_EACH_KIND)], ids=["one", "two"]
)
def test_state_machine(tmp_path, rank_count, seed, config):
    wide_kv = checkpoints.write(tmp_path / "model", config)
    command = ["-m", "tests.support.state_machine", wide_kv, seed, 30]
    if rank_count == 1:
        outputs = [run(*command).stdout]
    else:
        with ranks(tmp_path, [[*PATIENT, *command]] * rank_count) as processes:
            assert [process.wait(600) for process in processes] == [0] * rank_count
        outputs = [(tmp_path / f"{rank}.log").read_text() for rank in range(rank_count)]

    for output in outputs:
        seen = json.loads(output.splitlines()[-1])
        assert seen["peak"] <= seen["limit"] and seen["unbalanced"] == seen["uncounted"] == 0
        assert seen["pauses"] and seen["most running"] > 2
    replies = json.loads(outputs[0].splitlines()[-2])
    assert {"cancelled", "length"} <= {reason for *_, reason, _ in replies} and any(cached for *_, cached in replies)
    with with_room_for(state_machine.CONTEXT, wide_kv, prompt_cache_bytes=0) as solo:
        for messages, options, received, reason, _ in replies:
            length = len(received) + 1 if reason == "cancelled" else options["max_tokens"]
            expected = solo.chat(messages, **options | {"num_draft_tokens": 0, "max_tokens": length}).tokens
            assert received == (expected[: len(received)] if reason == "cancelled" else expected)
