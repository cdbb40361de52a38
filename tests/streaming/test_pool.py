"""The pool borrows the memory that contexts and passes leave, and starts from the experts of the last run."""

import gc
from types import SimpleNamespace

import mlx.core as mx
import pytest

from exaone_mlx.config import Config
from exaone_mlx.engine.request import Request
from exaone_mlx.machine import memory
from exaone_mlx.machine.plan import MemoryPlan
from exaone_mlx.model.cache import CacheLayout
from exaone_mlx.model.synthetic import REAL_WIDTH, raw_config
from exaone_mlx.streaming import plan
from exaone_mlx.streaming.plan import ExpertSizes, PoolPlan
from exaone_mlx.streaming.warm_start import record_of
from exaone_mlx.support.units import GIB
from tests.support.contexts import prefill_chunks
from tests.support.mac import pretend_mac
from tests.support.pools import OPTIONS, limit_for, pool, streamed
from tests.support.processes import run
from tools.models.checkpoints import tokens

CONFIG = Config.parse(raw_config(REAL_WIDTH))
RESIDENT = MemoryPlan(CacheLayout(CONFIG, (*CONFIG.layers, CONFIG.mtp), itemsize=2), 153 * GIB)
SIZES = ExpertSizes(128, (25_952_256,) * 47, 128)


def slots_of(llm):
    return [layer.experts.held for layer in pool(llm).layers]


@pytest.mark.parametrize("wired_gb", [48, 56])
def test_a_64_gb_mac_prefills_20k_tokens_in_three_chunks(wired_gb):
    """A chunk reads an expert at most once, which test_streaming.py shows."""
    limit = memory.usable(wired_gb * GIB)
    planned = PoolPlan.within(RESIDENT, SIZES, limit).memory
    chunks = prefill_chunks(planned, limit, 20480)
    assert chunks == [8192, 8192, 4096]
    assert PoolPlan.within(RESIDENT, SIZES, limit, may_lengthen=False).memory.prefill_rows == 2048


@pytest.mark.parametrize("installed_gb", [24, 64, 96, 128])
def test_what_is_borrowed_fits_beside_any_context_and_pass(installed_gb):
    limit = memory.usable_on_mac(installed_gb * GIB)
    planned = PoolPlan.within(RESIDENT, SIZES, limit)
    own, layout = planned.memory, RESIDENT.layout
    per_layer = (planned.slots - planned.own_slots) * SIZES.layers[0]
    longest = layout.bytes_for(own.context(limit))
    for caches in (0, longest // 3, longest):
        borrowed = per_layer * planned.borrowing_layers(caches, own.prefill_rows)
        assert own.weights + borrowed + caches + own.working_bytes <= limit
        unused = limit - (own.weights + per_layer * planned.borrowing_layers(caches) + caches)
        assert 3 * GIB < unused < 5.5 * GIB  # an ordinary pass, and less than one more slot in each layer


@pytest.fixture
def lending(folder, monkeypatch):
    """A model whose longest context takes most of its memory for experts, on a Mac."""
    mac = pretend_mac(monkeypatch, 128)
    monkeypatch.setattr(plan, "CACHE_SHARE", 0.6)
    monkeypatch.setattr(MemoryPlan, "attention_is_fused", True)
    monkeypatch.setattr(memory, "WIRING_SLACK", 2**16)
    gc.collect()
    before = mx.get_active_memory()
    with streamed(folder, 20, prefill_step_size=256, prompt_cache_bytes=0) as llm:
        yield SimpleNamespace(llm=llm, mac=mac, before=before)


def test_slots_go_to_a_growing_context_and_come_back(lending, resident):
    llm, planned = lending.llm, pool(lending.llm).plan
    prompt, seen = tokens(llm.context_length - 60), []
    options = OPTIONS | {"num_draft_tokens": 0}

    def note(update):  # on the engine's thread
        mx.synchronize()
        seen.append((sum(slots_of(llm)), mx.get_active_memory() - lending.before))

    assert llm.generate(prompt, **options).tokens == resident.generate(prompt, **options).tokens
    llm.worker.submit(Request(prompt, max_tokens=4, depth=0), note)
    llm.wait_until_idle()
    fewest, held = min(seen)
    assert fewest <= 2 * planned.own_slots + planned.slots < 3 * planned.slots
    assert held <= planned.limit - planned.memory.working_bytes

    assert llm.generate(prompt[:5], **options).tokens == resident.generate(prompt[:5], **options).tokens
    assert slots_of(llm)[:2] == [20, 20] and pool(llm).residents[1].holds.sum() > planned.own_slots
    assert lending.mac.wired[-1] == pytest.approx(mx.get_active_memory(), abs=2**20)


def test_a_long_chunk_takes_slots_and_a_layer_keeps_its_best_experts(folder, resident, monkeypatch):
    monkeypatch.setattr(plan, "PREFILL_ROWS", 64)
    settings = {"prefill_step_size": 200, "prompt_cache_bytes": 0}
    with streamed(folder, 24, **settings) as llm:
        for _ in range(3):
            llm.logits([200])
        assert slots_of(llm) == [24] * 3
        assert mx.allclose(llm.logits(tokens(200)), resident.logits(tokens(200)), atol=1e-4)
        assert slots_of(llm)[-1] == pool(llm).plan.own_slots < 24
        misses = llm.expert_traffic.misses
        assert mx.allclose(llm.logits([200]), resident.logits([200]), atol=1e-4)
        assert llm.expert_traffic.misses == misses


def misses_of_a_token(folder, resident, slots):
    with streamed(folder, slots) as llm:
        assert mx.allclose(llm.logits([200]), resident.logits([200]), atol=1e-4)
        return llm.expert_traffic.misses


def test_the_next_pool_starts_with_the_experts_in_use_even_if_it_is_smaller(folder, resident):
    assert misses_of_a_token(folder, resident, 10) > 0 == misses_of_a_token(folder, resident, 5)


def test_a_program_that_never_closes_its_model_leaves_a_record_too(folder, resident):
    load = f"exaone_mlx.load({str(folder)!r}, stream_experts=True, memory_limit={limit_for(folder, 10)})"
    assert run("-c", f"import exaone_mlx; llm = {load}; llm.logits([200])").returncode == 0
    assert misses_of_a_token(folder, resident, 10) == 0


@pytest.mark.parametrize("content", ["", "[]", '{"layers": 3}', str({"layers": [[0] * 32] * 3}).replace("'", '"')])
def test_a_damaged_record_is_a_cold_start(folder, resident, content):
    cold = misses_of_a_token(folder, resident, 10)
    record_of(folder).write_text(content)
    assert misses_of_a_token(folder, resident, 10) == cold > 0
