"""Where a later prompt can resume, what is evicted first, and what the caches say that they cost."""

import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import pytest

from exaone_mlx.engine.cache import manager
from exaone_mlx.engine.cache.disk import DiskTree
from exaone_mlx.engine.request import Logprob, Priority
from exaone_mlx.model.cache import Cache, WindowCache, extend_full_windows
from tests.support.toy_engine import LAYOUT, MESSAGE, Toy, reply_to
from tools.models.checkpoints import WINDOW, tokens

OTHER = [1, 1, 1]  # an ending that no earlier text has


def resumes_at(toy, prompt):
    return toy.caches.tree.match(prompt).resumes_at


@pytest.mark.parametrize("seed", range(4))
def test_random_conversations_in_a_small_memory_get_their_own_replies(seed, tmp_path):
    """The toy's replies depend on every entry, and it checks each window and the budget at each pass."""
    rng, texts = random.Random(seed), [[]]
    toy = Toy(slots=3, room=900, prefixes=rng.choice([300, 900]), chunk=64, folder=tmp_path if seed == 3 else None)
    for _ in range(25):
        earlier = rng.choice(texts)
        kept = rng.choice([len(earlier), rng.randint(0, len(earlier))])
        prompt = [*earlier[:kept][:400], MESSAGE, *tokens(rng.randint(1, 90), rng.randrange(3))]
        job = toy.submit(prompt, rng.randint(1, 12), depth=rng.choice([0, 2]), rewind=rng.choice([0, 40]))
        texts.append(prompt + reply_to(prompt, 12))
        toy.step(rng.randrange(6))
        if rng.random() < 0.15:
            toy.engine.cancel(job.id)
    toy.finish()
    assert all(job.tokens == reply_to(job.prompt, len(job.tokens)) for job in toy.jobs)
    assert any(job.cached for job in toy.jobs)
    while toy.caches.tree.evict():
        pass
    assert (toy.caches.tree.size, toy.caches.reserved) == (0, 0)
    toy.engine.close()


def test_a_prompt_resumes_at_its_last_two_messages_its_end_and_the_end_of_its_reply():
    toy = Toy()
    prompt = [token for seed in range(3) for token in [MESSAGE, *tokens(39, seed)]]
    text = prompt + toy.run(prompt, 10).tokens
    shared = {40: 0, 41: 40, 80: 40, 81: 80, 119: 80, 120: 119, 129: 119, 130: 129}
    assert {length: resumes_at(toy, text[:length] + OTHER) for length in shared} == shared


def test_a_message_that_begins_just_before_the_end_spares_the_snapshot_there():
    toy, prompt = Toy(), [*tokens(50), MESSAGE, 3, 4]
    toy.run(prompt, 5)
    assert toy.run(prompt).cached == 50


def test_long_prompts_and_long_replies_resume_every_256_tokens():
    toy, prompt = Toy(), tokens(600)
    text = prompt + toy.run(prompt, 200).tokens
    assert [resumes_at(toy, text[:length] + OTHER) for length in (256, 257, 590, 790)] == [0, 256, 512, 768]


@pytest.mark.parametrize(("shared", "cached"), [(32, 0), (33, 32), (100, 99)])
def test_a_third_prompt_resumes_where_two_parted_if_that_saves_enough(shared, cached):
    toy = Toy()
    jobs = [toy.run(tokens(shared) + tokens(20, seed)) for seed in (1, 2, 3)]
    assert [job.cached for job in jobs] == [0, 0, cached]
    assert [toy.run(job.prompt).cached for job in jobs] == [shared + 19] * 3


@pytest.mark.parametrize(("shared", "cached"), [(79, 0), (80, 79), (81, 80), (99, 98)])
def test_a_prompt_that_can_be_rewound_is_resumed_anywhere_in_that_part(shared, cached):
    toy, prompt = Toy(), tokens(100)
    toy.run(prompt, 0, rewind=20)
    assert toy.run(prompt[:shared] + OTHER).cached == cached
    assert resumes_at(toy, prompt[:80] + [2]) == 79 and resumes_at(toy, prompt) == 99


@pytest.mark.parametrize(("reusable", "cached"), [(99, 0), (100, 100)])
def test_an_observer_limits_the_tokens_that_are_reused(reusable, cached):
    toy = Toy()
    toy.run(tokens(101), 0)
    toy.engine.stepper.observers.append(SimpleNamespace(reusable_tokens=lambda _: reusable, wants=lambda _: False))
    assert toy.run(tokens(150)).cached == cached


def test_old_turns_keep_a_snapshot_only_at_a_fork_or_after_256_tokens():
    toy, text = Toy(), tokens(451)
    for end in range(50, 451, 50):
        toy.run(text[: end + 1], 0)
        if end == 100:
            toy.run(text[:101] + OTHER, 0)
    kept = {resumes_at(toy, text[: end + 1] + [2]) for end in range(451)}
    assert kept == {0, 100, 256, 300, 350, 400, 450}


def test_the_prefix_that_was_used_longest_ago_goes_first():
    toy, prompts = Toy(prefixes=330), [tokens(101, seed) for seed in range(4)]
    for index in (0, 1, 2, 0, 3):
        toy.run(prompts[index], 0)
    assert [resumes_at(toy, prompt) for prompt in prompts] == [100, 0, 100, 100]
    assert toy.caches.tree.size == LAYOUT.bytes_for(100) + 2 * LAYOUT.bytes_for(101)  # two caches are still whole


@pytest.fixture
def copied(monkeypatch):
    """The tokens whose entries have been copied into or out of a cache's buffers."""
    count, contiguous, concatenate = [0], mx.contiguous, mx.concatenate

    def noted(arrays):
        count[0] += sum(array.shape[2] for array in arrays if array.ndim == 4 and array.shape[2] > 2 * WINDOW)

    def tokens_copied():
        total, count[0] = count[0], 0
        return total / (LAYOUT.windows.count(None) * LAYOUT.arrays_per_layer)

    monkeypatch.setattr(mx, "contiguous", lambda array: noted([array]) or contiguous(array))
    monkeypatch.setattr(mx, "concatenate", lambda arrays, **axis: noted(arrays) or concatenate(arrays, **axis))
    return tokens_copied


def test_turns_that_continue_a_conversation_copy_nothing_even_with_a_request_on_the_side(copied):
    toy, text = Toy(chunk=WINDOW // 2), tokens(600)
    for turn in range(4):
        job = toy.submit(text, 1000)
        while len(job.tokens) < 5:
            toy.step()
        toy.engine.cancel(job.id)
        assert job.tokens == reply_to(text, len(job.tokens)) and len(text) - job.cached == (21 if turn else 600)
        text = [*text, *job.tokens, MESSAGE, *tokens(19, turn)]
        if turn == 1:
            toy.run(tokens(10, 9), 3)
    assert copied() == 0


@pytest.mark.parametrize(("shared", "tokens_copied"), [(512, 99), (256, 256)])
def test_an_edit_copies_the_branch_that_it_leaves_or_the_part_that_it_shares(copied, shared, tokens_copied):
    toy, text = Toy(chunk=WINDOW // 2), tokens(612)
    toy.run(text, 0)
    edited = toy.run(text[: shared + 1] + OTHER, 3)
    assert copied() == tokens_copied
    again = toy.run(text + OTHER, 3)
    assert (edited.cached, again.cached) == (shared, 611)
    assert all(job.tokens == reply_to(job.prompt, 3) for job in (edited, again))


def test_many_short_chats_are_bounded_by_their_number_of_buffers(monkeypatch):
    monkeypatch.setattr(manager, "MAX_PREFIX_BUFFERS", 60)  # a node has 4 arrays of entries and 2 of windows
    toy, prompts = Toy(), [tokens(20, seed) for seed in range(14)]
    for prompt in prompts:
        toy.run(prompt, 0)
    assert [resumes_at(toy, prompt) for prompt in prompts] == [0] * 3 + [19] * 11


def test_prefixes_make_way_for_a_cache_that_no_sequence_owns():
    toy = Toy(room=300)
    toy.run(tokens(101), 0)
    for needed, left in [(100, 100), (250, 0)]:
        toy.caches.evict(extra=LAYOUT.bytes_for(needed))
        assert resumes_at(toy, tokens(101)) == left


def test_background_work_that_a_longer_prompt_has_done_is_dropped():
    toy = Toy()
    toy.run(tokens(100))
    toy.run(tokens(60), 0, priority=Priority.BACKGROUND)
    assert toy.passes == [{0: 100}]


def test_a_long_prefix_is_evicted_from_its_end():
    toy, long = Toy(prefixes=700), tokens(601)
    toy.run(long, 0)
    toy.run(tokens(151, 1), 0)
    assert resumes_at(toy, long) == 512


@pytest.mark.parametrize(("prefixes", "cached"), [(99, 0), (100, 100)])
def test_a_prefix_that_just_fits_is_kept(prefixes, cached):
    toy = Toy(prefixes=prefixes)
    assert [toy.run(tokens(101), 0).cached for _ in range(2)] == [0, cached]


def test_with_room_for_few_snapshots_an_edit_costs_no_more_than_the_text_after_it():
    toy, prompt = Toy(room=4098 + 7 * WINDOW // 2), tokens(4096)  # a window takes as much as WINDOW / 2 tokens
    toy.run(prompt, 2)
    resumed = {length: resumes_at(toy, prompt[:length]) for length in range(64, 4097, 64)}
    assert len(set(resumed.values())) == 7 and resumed[4096] == 4095
    assert all(length - position <= max(256, 4096 - length) for length, position in resumed.items())


def test_a_reply_that_nobody_continues_is_not_kept_and_nothing_of_it_is_written(tmp_path):
    toy, prompt = Toy(folder=tmp_path), tokens(50)
    job = toy.run(prompt, 10, is_continued=False)
    toy.engine.close()
    assert not list(tmp_path.glob("*.safetensors"))
    toy = Toy()
    toy.run(prompt, 10, is_continued=False)
    assert resumes_at(toy, prompt + job.tokens) == 49


def test_log_probabilities_follow_their_tokens_when_nodes_are_split_and_joined():
    toy, text = Toy(), tokens(301)
    tree, logprobs = toy.caches.tree, [Logprob(token, -1.0, [(1, -1.0)]) for token in text[1:]]
    toy.run(text[:101], 0, rewind=50)
    tree.keep_logprobs(text, logprobs[:90])
    toy.run(text[:71] + OTHER, 0)
    assert tree.known_logprobs(text[:71] + OTHER, 1) == logprobs[:70]
    for end in range(120, 301, 20):
        toy.run(text[: end + 1], 0)
        assert tree.known_logprobs(text, 1) == logprobs[: 90 if end == 120 else end - 30]
        tree.keep_logprobs(text, logprobs[: end - 10])
    tree.keep_logprobs(text, logprobs[:250])
    assert tree.known_logprobs(text, 1) == logprobs[:290]
    assert tree.known_logprobs(text, 2) == []


@pytest.mark.parametrize("kv_bits", [None, 4, 8])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_the_layout_counts_the_bytes_that_a_cache_holds(kv_bits, dtype):
    config = replace(LAYOUT.config, kv_heads=3, head_dim=128)
    layout = replace(LAYOUT, config=config, itemsize=dtype.size, kv_bits=kv_bits)
    cache = Cache(layout, 50)
    for layer in cache.layers:
        layer.extend([mx.ones((1, 3, WINDOW, 128), dtype)] * 2, 0)
    cache.resize(70)
    assert sum(array.nbytes for layer in cache.layers for array in layer.arrays) == layout.bytes_for(70)
    assert len(cache.global_layers[0].arrays) == layout.arrays_per_layer
    cache.free()
    assert not any(layer.arrays for layer in cache.layers)


def test_windows_that_are_extended_together_hold_their_own_last_tokens():
    def entries(owner, start, end):
        return (1000 * owner + mx.arange(start, end)).reshape(1, 1, -1, 1)

    rng, caches, lengths, owners = random.Random(0), [WindowCache(4) for _ in range(3)], [5, 6, 7], [0, 1, 2]
    for owner, cache in enumerate(caches):
        cache.extend([entries(owner, 0, lengths[owner])] * 2, 0)
    for _ in range(150):
        owners = rng.choice([owners, owners, rng.sample(range(3), rng.randint(2, 3))])
        new = mx.concatenate([entries(owner, lengths[owner], lengths[owner] + 2) for owner in owners])
        keys, _ = extend_full_windows([caches[i] for i in owners], [new, new], [lengths[i] for i in owners])
        for row, owner in enumerate(owners):
            assert keys[row].tolist() == entries(owner, lengths[owner] - 3, lengths[owner] + 2)[0].tolist()
            lengths[owner] += rng.choice([1, 2, 2])  # a draft may be rejected


def test_after_a_restart_the_disk_has_what_the_memory_had_and_no_entry_twice(tmp_path):
    toy, prompt = Toy(folder=tmp_path), tokens(300)
    text = prompt + toy.run(prompt, 10).tokens
    toy.engine.close()
    toy = Toy(folder=tmp_path)
    jobs = [toy.run(text[:length] + OTHER, 2) for length in (280, 300, 310)]
    toy.engine.close()
    assert [job.cached for job in jobs] == [256, 299, 309]
    assert all(job.tokens == reply_to(job.prompt, 2) for job in jobs)
    written = sum(mx.load(str(file))["0"].shape[2] for file in tmp_path.glob("*.global.safetensors"))
    assert written == 309 + (284 - 256) + (304 - 299) + (314 - 309)


@pytest.mark.parametrize(("prefixes", "reads"), [(999, 0), (0, 1)])
def test_the_disk_is_read_only_for_what_the_memory_lacks(tmp_path, prefixes, reads):
    toy = Toy(prefixes=prefixes, folder=tmp_path)
    with mock.patch.object(toy.caches.disk, "restore", wraps=toy.caches.disk.restore) as restore:
        assert [toy.run(tokens(101)).cached for _ in range(2)] == [0, 100]
    toy.engine.close()
    assert restore.call_count == reads


def save(tree, text, start=0):
    entries, window = (mx.zeros((1, 1, length, 1)) for length in (len(text) - 1 - start, WINDOW - 1))
    tree.save(text, start, [entries] * 4, [window] * 2)


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def test_a_full_folder_drops_other_models_first_and_then_what_was_used_longest_ago(tmp_path):
    texts = [[token] * 101 for token in range(100, 104)]
    save(DiskTree(tmp_path, LAYOUT, 2**30, "old"), texts[0])
    one = bytes_in(tmp_path)
    tree = DiskTree(tmp_path, LAYOUT, 3 * one, "new")
    for text in texts[:2] * 2:
        save(tree, text)
    assert bytes_in(tmp_path) == 3 * one
    save(tree, texts[2])
    tree.restore(texts[0], Cache(LAYOUT, 100))
    save(tree, texts[3])
    assert [tree.longest(text).end for text in texts] == [100, 0, 100, 100]
    assert tree.size == bytes_in(tmp_path) == 3 * one


def test_a_full_folder_keeps_the_end_of_a_conversation_before_its_earlier_turns(tmp_path):
    text, tree = tokens(201), DiskTree(tmp_path, LAYOUT, 2**30, "toy")
    save(tree, text[:101])
    tree.capacity = 2 * bytes_in(tmp_path) - 200
    save(tree, text, start=100)
    assert (tree.longest(text[:150]).end, tree.longest(text).end) == (0, 200)


@pytest.mark.parametrize("is_deleted", [True, False])
@pytest.mark.parametrize(("turn", "part", "left"), [(0, "global", 0), (1, "global", 100), (2, "window", 200)])
def test_a_lost_file_costs_only_what_depends_on_it(tmp_path, turn, part, left, is_deleted):
    text, tree, files = tokens(301), DiskTree(tmp_path, LAYOUT, 2**30, "toy"), []
    for start in (0, 100, 200):
        save(tree, text[: start + 101], start)
        files += set(tmp_path.glob(f"*.{part}.*")) - set(files)
    if is_deleted:
        files[turn].unlink()
    else:
        files[turn].write_bytes(files[turn].read_bytes()[:-1] + b"x")
    cache = Cache(LAYOUT, 300)
    tree.restore(text, cache)
    assert cache.length == left and len(list(tmp_path.glob("*.safetensors"))) == 2 * left // 100
    save(tree, text, start=left + 1)  # it would leave a gap
    assert tree.longest(text).end == left and tree.size == bytes_in(tmp_path)
