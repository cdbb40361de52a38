"""Experts that are streamed from the disk, against the same model in memory and the numpy one."""

import gc
import shutil
import threading
from collections import Counter
from concurrent.futures import Future

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from exaone_mlx import CapacityError, CheckpointError, InputError, load
from exaone_mlx.bench import streaming as benchmark
from exaone_mlx.bench.suite import markdown
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.config import Config
from exaone_mlx.converter.options import Options
from exaone_mlx.converter.recipe import Recipe
from exaone_mlx.engine.speculate.costs import CostModel
from exaone_mlx.machine import memory
from exaone_mlx.machine.plan import MemoryPlan
from exaone_mlx.model.cache import CacheLayout
from exaone_mlx.model.synthetic import REAL_WIDTH, raw_config
from exaone_mlx.runtime.startup import Settings, outline_model
from exaone_mlx.streaming.experts import obstacle
from exaone_mlx.streaming.plan import ExpertSizes, PoolPlan, notice
from exaone_mlx.streaming.reader import Reader
from exaone_mlx.streaming.slots import Slots
from exaone_mlx.support.units import GIB
from tests.support.mac import pretend_mac
from tests.support.naive import Naive
from tests.support.pools import MANY, OPTIONS, limit_for, pool, streamed
from tests.support.processes import run
from tools.models import checkpoints
from tools.models.checkpoints import tensors_of, tokens
from tools.rigs.servers import serving, wait_for

CHUNK, SHORT = tokens(90), tokens(7, seed=1)


@pytest.fixture
def fills(monkeypatch):
    """The (layer's name, expert) of each read from now on."""
    calls, fill = [], Slots.fill

    def recorded(slots, reader, slot, expert):
        calls.append((slots._path, expert))
        return fill(slots, reader, slot, expert)

    monkeypatch.setattr(Slots, "fill", recorded)
    return calls


def assert_close(ours, theirs):
    assert np.abs(np.array(ours) - np.array(theirs)).max() < 1e-4


def assert_same_logits(folder, slots, **settings):
    with load(folder, **settings) as whole, streamed(folder, slots, **settings) as llm:
        for prompt in (CHUNK, SHORT, SHORT[:1], SHORT[:1]):
            assert_close(llm.logits(prompt), whole.logits(prompt))
        assert llm.expert_traffic.misses > 0


@pytest.mark.parametrize("slots", [1, 10, 32])
def test_tokens_equal_the_resident_models_across_batches_and_depths(folder, resident, slots):
    prompts = [CHUNK, SHORT, tokens(30, seed=2)]
    expected = [result.tokens for result in resident.generate_batch(prompts, **OPTIONS)]
    assert expected[1] == Naive(folder).generate(SHORT, 8, seed=1)
    with streamed(folder, slots) as llm:
        for depth in (0, 3, "auto"):
            assert [each.tokens for each in llm.generate_batch(prompts, num_draft_tokens=depth, **OPTIONS)] == expected
            alone = llm.generate(CHUNK, num_draft_tokens=depth, **OPTIONS)
            assert alone.tokens == expected[0] and alone.stats.cached_tokens > 0
        assert (llm.expert_traffic.misses == 0) == (slots == 32)


def test_the_second_generation(second_folder):
    assert_same_logits(second_folder, 3)


def test_experts_that_transformers_fused(tiny_folder, tmp_path):
    tensors = tensors_of(tiny_folder)
    for stem in (f"model.layers.{i}.mlp.experts" for i in (1, 2, 3)):
        gate, up, down = (
            np.stack([tensors.pop(f"{stem}.{e}.{name}_proj.weight") for e in range(8)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": np.concatenate([gate, up], 1), f"{stem}.down_proj": down}
    assert_same_logits(checkpoints.write(tmp_path, tensors=tensors), 3)


def test_mlx_lms_conversion_with_another_format_in_each_layer(tiny_folder, tmp_path):
    formats = {
        "1.mlp.switch_mlp.up_proj": {"bits": 3, "group_size": 32},
        "2.mlp.switch_mlp.down_proj": {"bits": 8, "group_size": 64},
        "3.mlp.switch_mlp.gate_proj": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    }

    def format_of(path, module):
        return path.endswith("_proj") and formats.get(path.removeprefix("model.layers."), {"bits": 5, "group_size": 32})

    mlx_lm.convert(str(tiny_folder), str(tmp_path / "mixed"), True, 32, dtype="bfloat16", quant_predicate=format_of)
    assert_same_logits(tmp_path / "mixed", 3, dtype="float32")
    assert_same_logits(tmp_path / "mixed", 3)


@pytest.mark.parametrize("late", ["device", "disk"])
def test_a_slot_is_never_read_and_written_at_once(folder, resident, monkeypatch, late):
    """Each side in turn acts as late as it may. A slot is NaN from the start of its read until that is waited for."""
    prompts = [CHUNK, SHORT, tokens(70, seed=3)]
    expected = [resident.generate(prompt, **OPTIONS).tokens for prompt in prompts]
    start_now, wait, unread = Reader.start, Reader.wait, {}

    def start(reader, pieces):
        read = Future()
        unread[read] = pieces
        for piece in pieces:
            piece.target[:] = 0xFF
        return read

    def read_and_wait(reader, reads):
        for read in filter(unread.__contains__, reads):
            read.set_result(start_now(reader, unread.pop(read)).result())
        return wait(reader, reads)

    with streamed(folder, 6, prefill_step_size=80) as llm:
        monkeypatch.setattr(Reader, "start", start)
        monkeypatch.setattr(Reader, "wait", read_and_wait)
        monkeypatch.setattr(mx, "async_eval", mx.eval if late == "disk" else lambda *_: None)
        assert [llm.generate(prompt, **OPTIONS).tokens for prompt in prompts] == expected


def test_work_that_no_later_pass_depends_on_keeps_its_slots_too(folder, resident, monkeypatch):
    x, scores = mx.random.normal((1, 64), key=mx.random.key(0)), mx.ones((1, 4))
    routings = [mx.arange(first, first + 4, dtype=mx.uint32)[None] for first in (0, 8, 8, 8, 20, 20, 20, 20)]
    with streamed(folder, 4) as llm:
        monkeypatch.setattr(mx, "async_eval", lambda *_: None)
        ours, theirs = (model.worker.engine.model.blocks[1].mlp.experts for model in (llm, resident))
        outputs = [ours(x, chosen, scores) for chosen in routings]
        assert_close(mx.stack(outputs), mx.stack([theirs(x, chosen, scores) for chosen in routings]))


def test_a_step_synchronises_once_a_layer_and_copies_no_stack(folder, monkeypatch):
    with streamed(folder, 10) as llm:
        stack = pool(llm).layers[0].experts.down.arrays[0]
        address, before = np.asarray(stack).ctypes.data, np.array(stack)
        llm.generate(SHORT, **OPTIONS)
        assert np.asarray(pool(llm).layers[0].experts.down.arrays[0]).ctypes.data == address
        assert not np.array_equal(stack, before)

        waits, evaluate = [], mx.eval
        monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(len(arrays)) or evaluate(*arrays))
        llm.logits([200])
        assert waits.count(2) == 3  # the others are of work that those have already waited for


def test_a_chunk_reads_an_expert_once_and_leaves_the_pool_as_it_was(folder, fills):
    with streamed(folder, 10) as llm:
        llm.generate(SHORT, **OPTIONS)
        held = [residents.holds.copy() for residents in pool(llm).residents]
        fills.clear()
        llm.logits(CHUNK)
        assert len(fills) > 50 and max(Counter(fills).values()) == 1
        assert np.array_equal(held, [residents.holds for residents in pool(llm).residents])


def test_the_next_layer_is_being_read_before_its_routing_is_known(folder, fills, monkeypatch):
    with streamed(folder, 10) as llm:
        take_unfinished, read_ahead = pool(llm).take_unfinished, []

        def note_reads():
            layer = 1 + len(read_ahead)
            read_ahead.append(sum(path.startswith(f"model.layers.{layer}.") for path, _ in fills))
            return take_unfinished()

        monkeypatch.setattr(pool(llm), "take_unfinished", note_reads)
        fills.clear()
        llm.logits(CHUNK)
    assert read_ahead == [0, 12, 12]


@pytest.mark.parametrize("prompt", [SHORT, CHUNK], ids=["decoding", "prefill"])
@pytest.mark.parametrize(
    ("damage", "message"), [("unplugged", "No such file"), ("cut", "ends too soon"), ("rewritten", "has changed")]
)
def test_a_failed_read_names_the_file_and_gives_no_token(folder, resident, tmp_path, prompt, damage, message):
    shard = shutil.copytree(folder, tmp_path / "model") / "model-2.safetensors"
    with streamed(shard.parent, 6, prompt_cache_bytes=0) as llm:
        llm.generate(SHORT[::-1], **OPTIONS)
        shard.rename(tmp_path / "away")
        if damage != "unplugged":
            shard.write_bytes(bytes(100 if damage == "cut" else (tmp_path / "away").stat().st_size))
        stream = llm.stream(prompt, **OPTIONS)
        with pytest.raises(CheckpointError, match=f"model-2.safetensors.*{message}"):
            stream.results()
        assert not stream.jobs[0].reply.result.tokens

        (tmp_path / "away").replace(shard)
        assert llm.generate(prompt, **OPTIONS).tokens == resident.generate(prompt, **OPTIONS).tokens


def test_scores_are_the_resident_models_and_no_turn_is_prefetched(folder, resident):
    with streamed(folder, 10) as llm:
        assert llm.score(CHUNK).perplexity == pytest.approx(resident.score(CHUNK).perplexity, rel=1e-4)
        before = llm.expert_traffic.bytes_read
        result = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=1, thinking=False)
        llm.wait_until_idle()
        assert llm.expert_traffic.bytes_read - before == result.stats.expert_bytes_read


def test_a_reply_that_is_read_late_counts_no_later_replys_experts(folder):
    with streamed(folder, 6) as llm:
        unread = llm.stream(SHORT, **OPTIONS)
        llm.wait_until_idle()
        own = (llm.expert_traffic.hit_rate, llm.expert_traffic.bytes_read)
        llm.generate(CHUNK, **OPTIONS)
        (result,) = unread.results()
        assert (result.stats.expert_hit_rate, result.stats.expert_bytes_read) == own


def test_the_draft_policy_is_told_what_each_step_waited(folder, monkeypatch):
    waits = []
    monkeypatch.setattr(CostModel, "observe", lambda costs, shape, seconds, waited: waits.append(waited))
    with streamed(folder, 6) as llm:
        llm.generate(SHORT, **OPTIONS | {"max_tokens": 16})
        assert 0 < sum(waits) < llm.expert_traffic.seconds_waited


def test_auto_streams_only_what_does_not_fit_and_says_so_once(folder, caplog):
    with load(folder) as llm:
        assert llm.expert_traffic is None and not caplog.records
    limit = limit_for(folder, 10)
    with load(folder, memory_limit=limit) as llm:
        stats = llm.generate(SHORT, **OPTIONS).stats
        assert stats.expert_bytes_read == llm.expert_traffic.misses * 3 * 64 * MANY["moe_intermediate_size"] * 4
        assert 0 < stats.expert_hit_rate == llm.expert_traffic.hit_rate < 1
    (record,) = caplog.records
    assert "10 of each layer's 32 are in memory" in record.message and "--memory-limit" in record.message
    with pytest.raises(CapacityError, match="--stream-experts at auto"):
        load(folder, memory_limit=limit, stream_experts=False)
    with pytest.raises(CapacityError, match="experts left on the disk"):
        load(folder, memory_limit="2MB")
    with pytest.raises(InputError, match="stream_experts must be"):
        load(folder, stream_experts="yes")


def test_the_pool_is_as_planned_is_wired_and_is_freed(folder, monkeypatch):
    def readers():
        return sum(thread.name == "exaone-mlx-experts" for thread in threading.enumerate())

    mac, outline = pretend_mac(monkeypatch, 128), outline_model(Folder(folder), Settings())
    gc.collect()
    before = mx.get_active_memory()
    with streamed(folder, 10) as llm:
        planned = PoolPlan.within(outline.plan, outline.experts, limit_for(folder, 10)).memory_at_start.weights
        assert mx.get_active_memory() - before == pytest.approx(planned, rel=0.02)
        assert mac.wired == [pytest.approx(before + planned + memory.WIRING_SLACK, abs=planned / 50)]
        llm.generate(CHUNK, **OPTIONS)
    wait_for(lambda: not readers(), seconds=20)
    assert mx.get_active_memory() - before < planned / 50


def test_what_cannot_be_streamed_is_refused_by_name(folder):
    files = Folder(folder)
    assert obstacle(files, is_sharded=False) is None and "several ranks" in obstacle(files, is_sharded=True)
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    files.entries[name] = files.entries[name]._replace(dtype="F8_E4M3")
    assert "FP8" in obstacle(files, is_sharded=False)


@pytest.mark.parametrize(
    ("installed", "wired", "advice"),
    [
        (64, 48, "fit, which is faster, after `sudo sysctl iogpu.wired_limit_mb=57344 "),
        (64, 56, "A faster disk or more memory"),
        (192, 144, "The whole model fits, and is faster, after `sudo sysctl iogpu.wired_limit_mb=184320 "),
    ],
)
def test_the_real_model_gets_a_pool_and_advice(monkeypatch, installed, wired, advice):
    pretend_mac(monkeypatch, installed, wired)
    config, limit = Config.parse(raw_config(REAL_WIDTH)), memory.device_memory()
    resident = MemoryPlan(CacheLayout(config, (*config.layers, config.mtp), itemsize=2), 153 * GIB)
    plan = PoolPlan.within(resident, ExpertSizes(128, (25_952_256,) * 47, 128), limit)
    assert plan.slots >= 24 and plan.memory.context(limit) > 60_000
    assert advice in notice(plan, resident, limit, is_limit_given=False)


def test_a_stack_stays_under_two_to_the_31_elements(second_folder, monkeypatch):
    monkeypatch.setattr("exaone_mlx.streaming.plan.MAX_ELEMENTS", 5 * 2 * 128 * 64)
    assert outline_model(Folder(second_folder), Settings()).experts.most_slots == 5
    monkeypatch.undo()
    unquantized = ExpertSizes(256, (3 * 2048 * 6144 * 2,) * 76, most_slots=170)  # K-EXAONE 2.0's
    assert unquantized.wave_size(100) == 28


def test_the_plan_of_a_conversion_projects_its_speed():
    summary = Recipe(Config.parse(raw_config(REAL_WIDTH)), mtp=True, itemsize=2, options=Options()).summary()
    speeds = summary.streamed_speeds
    assert list(speeds) == [64, 96, 128] and 1 < speeds[64].low < speeds[96].low < speeds[128].low < 20
    assert any("projected" in line and f"{speeds[64]} with 64 GB" in line for line in summary.lines())


def test_the_benchmark(folder):
    report = {"measured": [], "agent": []}
    report["streamed"] = [benchmark.measure(Folder(folder), tokens=2, repeats=1, prefill_rows=70)]
    step, prefill, whole = report["streamed"][0]["rows"]
    assert prefill["bytes_read"] > step["bytes_read"] > 0 == whole["bytes_read"]
    assert markdown(report).count("| same") == 3


def test_the_server_and_its_metrics(folder, resident):
    with serving("--model", folder, "--memory-limit", limit_for(folder, 10)) as server:
        body = {"prompt": "One two", "max_tokens": 3, "temperature": 0}
        _, reply = server.call("/v1/completions", body)
        assert reply["choices"][0]["text"] == resident.generate("One two", max_tokens=3, temperature=0).text
        assert min(server.metric(f"expert_{name}_total") for name in ("hits", "misses", "read_bytes")) > 0


def test_the_flag_and_the_figures(folder):
    done = run("generate.py", "--model", folder, "-p", "Hi", "-m", 2, "--stream-experts")
    assert "32 of each layer's 32" in done.stderr and "expert hit rate 100%, 0.0 MiB read" in done.stderr
