"""Reusing what has been read, in memory and on disk; long contexts; the memory budget."""

import fcntl
import os
import random
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx import Progress, load
from exaone_mlx.engine.cache import manager as cache_manager
from exaone_mlx.engine.cache.disk import DiskTree
from exaone_mlx.engine.cache.disk_files import OnDisk
from exaone_mlx.engine.request import MAX_DRAFTS
from exaone_mlx.support.folders import LOCK_FILE
from tests.support.contexts import new_message_and_template, read_again, words
from tests.support.questions import QUESTION, ROLL, roll_dice
from tools.demo.conversations import user
from tools.models import checkpoints
from tools.models.checkpoints import tokens


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("tiny_folder", {}),
        ("tiny_folder", {"prompt_cache_bytes": "400KB", "prefill_step_size": 40}),
        ("second_folder", {"prompt_cache_bytes": "2MB"}),
        ("second_folder", {"prompt_cache_bytes": 0, "prompt_cache_dir": True, "prompt_cache_dir_bytes": "2MB"}),
    ],
)
def test_warm_replies_equal_cold_ones_over_random_conversation_trees(request, tmp_path, shape, settings):
    folder, rng = request.getfixturevalue(shape), random.Random(len(str(settings)))
    settings = settings | ({"prompt_cache_dir": tmp_path} if "prompt_cache_dir" in settings else {})
    conversations, reused = [[]], 0
    with load(folder, **settings) as warm, load(folder, prompt_cache_bytes=0) as cold:
        for step in range(40):
            earlier = rng.choice(conversations[-8:])
            earlier = earlier[: 2 * rng.randint(len(earlier) // 4, 4)]  # going back is an edit
            batch = [[*earlier, user(words(rng.randint(1, 12), rng.random()))] for _ in range(rng.choice([1, 1, 3]))]
            options = {"max_tokens": rng.randint(1, 10), "seed": step, "thinking": rng.random() < 0.5}
            if rng.random() < 0.3:
                stream = warm.stream(batch[0], **options)
                [next(stream) for _ in range(2)]
                stream.close()
            if rng.random() < 0.5:
                warm.wait_until_idle()
            results = warm.generate_batch(batch, num_draft_tokens=rng.choice([0, 2, "auto"]), **options)
            expected = cold.generate_batch(batch, num_draft_tokens=0, **options)
            assert [r.tokens for r in results] == [r.tokens for r in expected]
            conversations += [[*messages, result.message] for messages, result in zip(batch, results)]
            reused += results[0].stats.cached_tokens > 0
        warm.wait_until_idle()
        caches = warm.worker.engine.caches
        assert caches.tree.size <= caches.prefix_capacity and caches.reserved == 0
    assert reused > 15
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2 * 2**20


@pytest.mark.parametrize("depth", [0, 3])
def test_continuing_and_diverging_beyond_the_window(tiny_folder, naive, depth):
    shared, options = [*tokens(30), 51], {"max_tokens": 6, "seed": 1, "top_p": 1.0}
    with load(tiny_folder) as llm:
        first = shared + tokens(60, 1)
        first += llm.generate(first, num_draft_tokens=depth, **options).tokens
        for prompt, cached in ((shared + tokens(20, 2), 30), (first + tokens(3, 3), len(first) - 1)):
            result = llm.generate(prompt, num_draft_tokens=depth, **options)
            assert (result.tokens, result.stats.cached_tokens) == (naive.generate(prompt, **options), cached)


def test_the_turn_after_five_tool_steps_reads_only_the_new_message(demo):
    messages = [user(f"{words(5, 77)}. {ROLL}")]
    for step in range(5):
        calls = [{"name": "roll_dice", "arguments": {"max_num": 20}}]
        messages += [{"role": "assistant", "reasoning_content": "Again.", "tool_calls": calls}]
        messages += [{"role": "tool", "content": words(150, step)}]
    messages.append(demo.chat(messages, tools=[roll_dice], tool_choice="none", max_tokens=40).message)
    demo.wait_until_idle()
    assert read_again(
        demo.chat([*messages, user(QUESTION)], tools=[roll_dice], max_tokens=1)
    ) == new_message_and_template(demo, QUESTION)


def test_sixteen_chats_in_turn_stay_warm(demo):
    chats = [[user(words(130, 100 + i))] for i in range(16)]
    for turn in range(2):
        for messages in chats:
            result = demo.chat(messages, seed=1, max_tokens=12)
            assert not turn or read_again(result) == new_message_and_template(demo, QUESTION)
            messages += [result.message, user(QUESTION)]
        demo.wait_until_idle()


def test_a_second_question_on_one_document(demo):
    document = words(1700, 5)
    demo.chat([user(f"{document}\nFirst question?")], max_tokens=1)
    result = demo.chat([user(f"{document}\n{QUESTION}")], max_tokens=1)
    assert result.stats.prompt_tokens > 1700 and read_again(result) <= 1024 + new_message_and_template(demo, QUESTION)


def test_a_cancelled_prefill_keeps_its_progress(tiny_folder):
    with load(tiny_folder, prefill_step_size=16) as llm:
        stream = llm.stream(tokens(3000), max_tokens=1)
        next(event for event in stream if isinstance(event, Progress) and event.read)
        stream.close()
        llm.wait_until_idle()
        with closing(llm.stream(tokens(3000), max_tokens=1)) as again:
            assert 0 < next(again).cached < 2999


def test_a_long_prefill_does_not_stall_a_stream(tiny):
    streaming = tiny.stream([200], max_tokens=4000, ignore_eos=True, num_draft_tokens=0)
    next(event for event in streaming if event.type == "text")
    (sequence,) = tiny.worker.engine.running
    seen = [sequence.generated for event in tiny.stream(tokens(2100), max_tokens=1) if isinstance(event, Progress)]
    streaming.close()
    assert len(seen) >= 5 and seen[-1] - seen[0] >= 16


RECALL = [user(f"The code word is walrus. {words(220, 9)} What is the code word?")]


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_the_code_word_from_a_cold_a_warm_and_a_disk_cache(tmp_path, kv_bits):
    results = []
    for repeats in (2, 1):
        with load(prompt_cache_dir=tmp_path / "cache", kv_bits=kv_bits) as llm:
            results += [llm.chat(RECALL, temperature=0) for _ in range(repeats)]
    assert [result.text for result in results] == ["The code word is walrus."] * 3
    assert results[0].stats.prompt_tokens > 220 and [read_again(result) for result in results[1:]] == [2, 2]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


@pytest.mark.parametrize("part", ["global", "window"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9] + b"damaged!!", lambda data: data[: len(data) // 2], lambda _: b"junk"]
)
def test_a_damaged_cache_file_is_skipped_with_a_notice(tiny_folder, tmp_path, caplog, part, damage):
    def ask():
        with load(tiny_folder, prompt_cache_dir=tmp_path) as llm:
            return llm.generate(tokens(60), max_tokens=5, seed=1)

    cold = ask()
    for file in tmp_path.glob(f"*.{part}.safetensors"):
        file.write_bytes(damage(file.read_bytes()))
    again = ask()
    assert (again.tokens, again.stats.cached_tokens) == (cold.tokens, 0) and "damaged" in caplog.text
    assert ask().stats.cached_tokens == 59


@pytest.mark.parametrize(("is_streamed", "in_memory"), [(True, [0, 0, 39, 39]), (False, [39] * 4)])
def test_older_prefixes_give_way_to_streamed_experts_if_the_disk_has_them(
    tiny_folder, tmp_path, monkeypatch, is_streamed, in_memory
):
    monkeypatch.setattr("exaone_mlx.runtime.startup.OLDER_PREFIX_BYTES", 0)
    prompts, options = [tokens(40, seed) for seed in range(4)], {"max_tokens": 1, "seed": 1}
    with load(tiny_folder, prompt_cache_dir=tmp_path, stream_experts=is_streamed) as llm:
        first = [llm.generate(prompt, **options) for prompt in prompts]
        llm.wait_until_idle()
        assert [llm.worker.engine.caches.tree.match(prompt).resumes_at for prompt in prompts] == in_memory
        again = llm.generate(prompts[0], **options)
    assert (again.tokens, again.stats.cached_tokens) == (first[0].tokens, 39)


def on_disk_only(model, folder, **settings):
    return load(model, prompt_cache_dir=folder, prompt_cache_bytes=0, **settings)


def test_two_loads_write_to_one_folder_at_once(tiny_folder, tiny, tmp_path, caplog):
    prompts, options = [tokens(40, seed) for seed in range(60)], {"max_tokens": 1, "seed": 1}
    with (
        on_disk_only(tiny_folder, tmp_path) as first,
        on_disk_only(tiny_folder, tmp_path) as second,
        ThreadPoolExecutor() as pool,
    ):
        list(
            pool.map(
                lambda llm, own: llm.generate_batch(own, **options), [first, second], [prompts[::2], prompts[1::2]]
            )
        )
        assert first.generate(prompts[1], **options).stats.cached_tokens == 39
    with on_disk_only(tiny_folder, tmp_path) as restarted:
        results = restarted.generate_batch(prompts, **options)
    assert [r.tokens for r in results] == [r.tokens for r in tiny.generate_batch(prompts, **options)]
    assert {r.stats.cached_tokens for r in results} == {39} and not caplog.text


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_two_loads_keep_the_folders_bound(tiny_folder, tmp_path, caplog, kv_bits):
    bound = 400_000
    with (
        on_disk_only(tiny_folder, tmp_path, prompt_cache_dir_bytes=bound) as first,
        on_disk_only(tiny_folder, tmp_path, prompt_cache_dir_bytes=bound, kv_bits=kv_bits) as second,
    ):
        for seed, llm in enumerate([first, second] * 8):
            llm.generate(tokens(60, seed), max_tokens=1)
            llm.wait_until_idle()
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= bound
        assert second.generate(tokens(60, 15), max_tokens=1).stats.cached_tokens == 59
        assert first.generate(tokens(60, 0), max_tokens=1).stats.cached_tokens == 0
    assert not caplog.text


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("mix_up", ["another prefix", "another part"])
def test_a_whole_file_under_the_wrong_name_is_skipped(tiny_folder, tmp_path, caplog, mix_up, restart):
    options = {"max_tokens": 1, "seed": 1, "logprobs": True}

    def new_first_node(earlier):
        """Its global and window files. It holds the prompt, so it is the largest."""
        llm.wait_until_idle()
        path = max(set(tmp_path.glob("*.global.*")) - earlier, key=lambda path: path.stat().st_size)
        return path, path.with_name(path.name.replace("global", "window"))

    with on_disk_only(tiny_folder, tmp_path) as llm:
        cold = llm.generate(tokens(60), **options)
        own_global, own_window = new_first_node(set())
        llm.generate(tokens(60, 1), **options)
        _, other_window = new_first_node({own_global})
        shutil.copyfile(other_window if mix_up == "another prefix" else own_global, own_window)
        with on_disk_only(tiny_folder, tmp_path) if restart else llm as reader:
            again = reader.generate(tokens(60), **options)
    assert (again.logprobs, again.stats.cached_tokens) == (cold.logprobs, 0) and "damaged" in caplog.text


def test_a_folder_that_is_locked_or_gone_does_not_stop_replies(tiny_folder, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("exaone_mlx.engine.cache.disk_files.LOCK_WAIT_SECONDS", 0.05)
    suspended_writer = os.open(tmp_path / LOCK_FILE, os.O_WRONLY | os.O_CREAT)
    fcntl.flock(suspended_writer, fcntl.LOCK_EX)
    with on_disk_only(tiny_folder, tmp_path) as llm:

        def cached():
            result = llm.generate(tokens(60), max_tokens=1)
            llm.wait_until_idle()
            return result.stats.cached_tokens

        assert [cached(), cached()] == [0, 0] and "locked" in caplog.text
        os.close(suspended_writer)
        assert [cached(), cached()] == [0, 59]
        shutil.rmtree(tmp_path)
        assert [cached(), cached()] == [0, 59] and stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_a_turn_lists_the_folder_once_and_does_not_scan_its_own_changes(tiny_folder, tmp_path):
    with on_disk_only(tiny_folder, tmp_path, prompt_cache_dir_bytes=400_000) as llm:  # so that files are evicted too
        with (
            mock.patch("os.listdir", wraps=os.listdir) as listdir,
            mock.patch("fcntl.flock", wraps=fcntl.flock) as flock,
            mock.patch.object(DiskTree, "_scan", side_effect=AssertionError) as scan,
        ):
            for seed in range(12):
                llm.generate(tokens(60, seed), max_tokens=1)
                llm.wait_until_idle()
        turns = flock.call_count // 2
        assert listdir.call_args_list.count(mock.call(tmp_path)) == turns >= 24 and not scan.called
        assert [llm.generate(tokens(60, seed), max_tokens=1).stats.cached_tokens for seed in (11, 0)] == [59, 0]


def test_a_cache_is_tied_to_the_weights_and_kv_settings(tiny_folder, tmp_path, caplog):
    model = shutil.copytree(tiny_folder, tmp_path / "model")

    def cached(**settings):
        with load(model, prompt_cache_dir=tmp_path / "cache", **settings) as llm:
            return llm.generate(tokens(60), max_tokens=1).stats.cached_tokens

    assert [cached(), cached(), cached(kv_bits=8), cached(mtp_window=8), cached()] == [0, 59, 0, 0, 59]
    tensors = checkpoints.tensors_of(model)
    tensors["model.layers.1.self_attn.k_proj.weight"][-1, -1] += 1
    checkpoints.write(model, tensors=tensors)
    assert cached() == 0 and "another model" in caplog.text

    mine = shutil.copy(model / "model.safetensors", tmp_path / "cache/mine.safetensors")
    assert cached(prompt_cache_dir_bytes="200KB") == 59 and mine.exists()
    assert sum(file.stat().st_size for file in mine.parent.iterdir() if file != mine) <= 200 * 1024


@pytest.mark.parametrize(("kv_bits", "tolerance"), [(8, 0.01), (4, 0.15)])
def test_quantized_kv(tiny_folder, tiny, kv_bits, tolerance):
    prompt, logits = tokens(120), []
    for chunk in (2048, 5, 1):
        with load(tiny_folder, kv_bits=kv_bits, prefill_step_size=chunk) as llm:
            logits.append(np.array(llm.logits(prompt)))
            replies = [llm.generate(prompt, max_tokens=12, seed=1, num_draft_tokens=depth).tokens for depth in (0, 3)]
            assert replies[0] == replies[1]
    assert 0 < np.abs(logits[0] - np.array(tiny.logits(prompt))).mean() < tolerance
    assert all(np.abs(other - logits[0]).mean() < tolerance / 10 for other in logits[1:])


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_a_long_prompt_takes_the_memory_of_the_formula(kv_bits, monkeypatch):
    monkeypatch.setattr(cache_manager, "MIN_GROWTH", 32)  # so that a sixteenth of this prompt is more
    with load(kv_bits=kv_bits, prompt_cache_bytes=0, prefill_step_size=512) as llm:
        stream = llm.stream(tokens(1300), max_tokens=10000, ignore_eos=True, num_draft_tokens=0)
        next(stream)
        (sequence,) = llm.worker.engine.running
        while sequence.generated < 3:
            next(stream)
        layers, layout = sequence.cache.layers, llm.worker.engine.caches.layout
        held = [array for layer in layers for array in layer.arrays]
        stream.close()
        capacity = (1300 + 1 + MAX_DRAFTS) * 17 // 16
        assert sum(array.nbytes for array in held) == pytest.approx(layout.bytes_for(capacity), rel=0.02)
        assert [(array.shape[2], array.dtype) for array in held[:2]] == [(128, mx.float32)] * 2


def test_questions_on_one_document_resume_where_they_diverge():
    document = words(500, 6)
    with load() as llm:
        results = [llm.chat([user(f"{document} {words(8, seed)}?")], max_tokens=1) for seed in range(3)]
    assert 500 < results[2].stats.prompt_tokens < 768  # short of the first regular snapshot
    assert read_again(results[2]) < 25


def snapshots(llm):
    nodes = [llm.worker.engine.caches.tree.root]
    for node in nodes:
        nodes += node.children.values()
    return sum(node.windows is not None for node in nodes)


@pytest.mark.parametrize("turn_by_turn", [False, True])
def test_short_messages_get_few_snapshots(turn_by_turn):
    with load(read_ahead=False) as llm:
        prompt = []
        for turn in range(101):
            prompt += [51, *tokens(9, turn)]
            if turn_by_turn or turn == 100:
                result = llm.generate(prompt, max_tokens=1)
                prompt += result.tokens
        llm.wait_until_idle()
        assert snapshots(llm) <= 5
    assert not turn_by_turn or read_again(result) == 11


def test_a_stuck_disk_does_not_hold_up_a_reply(tiny_folder, tmp_path, monkeypatch):
    unstuck, put = threading.Event(), OnDisk.put
    monkeypatch.setattr(OnDisk, "put", lambda *arguments: unstuck.wait() and put(*arguments))
    with on_disk_only(tiny_folder, tmp_path) as llm, ThreadPoolExecutor() as pool:
        try:
            pool.submit(llm.generate, tokens(60), max_tokens=300, ignore_eos=True).result(timeout=120)
            assert not list(tmp_path.glob("*.safetensors"))
        finally:
            unstuck.set()
        assert llm.generate(tokens(60), max_tokens=1).stats.cached_tokens == 59


def test_the_disk_catches_up_with_a_long_prefix_that_only_memory_had(tiny_folder, tiny, tmp_path):
    options = {"max_tokens": 4, "seed": 1}
    with load(tiny_folder, prompt_cache_dir=tmp_path) as llm:
        llm.generate(tokens(1500), **options)
        llm.wait_until_idle()
        for file in tmp_path.iterdir():
            file.unlink()
        llm.generate(tokens(1510), **options)
    with on_disk_only(tiny_folder, tmp_path) as llm:
        result = llm.generate(tokens(1510), **options)
    assert (result.stats.cached_tokens, result.tokens) == (1509, tiny.generate(tokens(1510), **options).tokens)
