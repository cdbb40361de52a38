"""`approximate_experts`: an expert in memory stands in for a missing one."""

import json
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx import InputError, load
from exaone_mlx.bench import stand_ins as benchmark
from exaone_mlx.bench import suite
from exaone_mlx.cli.main import main
from exaone_mlx.machine import memory
from exaone_mlx.streaming.stand_ins import StandIns
from tests.support.pools import OPTIONS, limit_for, pool, streamed
from tests.support.processes import run
from tools.models.checkpoints import tokens

HOLDS = np.array([True, True, True, False, False])


def rerouted(routing, affinities, bias=(0,) * 5, times=1):
    stand_ins = StandIns(SimpleNamespace(bias=mx.array(bias)))
    return [stand_ins.reroute(np.array(routing), np.array(affinities), HOLDS).tolist() for _ in range(times)]


def test_a_stand_in_is_the_routers_next_choice_among_those_nearly_as_good():
    assert rerouted([[0, 3]], [[0.9, 0.41, 0.45, 0.5, 0.49]]) == [[[0, 2]]]
    assert rerouted([[0, 3]], [[0.9, 0.41, 0.45, 0.5, 0.49]], bias=(0, 0.05, 0, 0, 0)) == [[[0, 1]]]
    assert rerouted([[0, 3]], [[0.9, 0.39, 0.39, 0.5, 0.49]]) == [[[0, 3]]]
    assert rerouted([[4, 3]], [[0.1, 0.1, 0.45, 0.5, 0.5]]) == [[[4, 2]]]  # one stand-in cannot take two places


def test_an_expert_that_one_row_needs_serves_every_row():
    affinities = [[0.9, 0.1, 0.45, 0.5, 0.1], [0.9, 0.1, 0.1, 0.5, 0.1]]
    assert rerouted([[0, 3], [0, 3]], affinities) == [[[0, 3], [0, 3]]]


def test_an_expert_is_read_after_three_stand_ins():
    routings = rerouted([[0, 3]], [[0.9, 0.1, 0.45, 0.5, 0.1]], times=5)
    assert [routing[0][1] for routing in routings] == [2, 2, 2, 3, 2]


def test_a_pass_computes_the_stand_ins_with_the_scores_of_those_they_replace(folder, resident):
    x = mx.random.normal((1, 64), key=mx.random.key(0))
    theirs = resident.worker.engine.model.blocks[1].mlp
    chosen, scores = theirs.router(x)
    with streamed(folder, 16, approximate_experts=True) as llm:
        (best_first,) = mx.argsort(-theirs.router.ranking(theirs.router.logits(x))).tolist()
        spare = [expert for expert in best_first if expert < 16 and expert not in chosen[0].tolist()]
        replaced = {expert: spare.pop(0) for expert in sorted(chosen[0].tolist()) if expert >= 16}
        routing = mx.array([[replaced.get(expert, expert) for expert in chosen[0].tolist()]], mx.uint32)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr("exaone_mlx.streaming.stand_ins.LEAST_AFFINITY", 0)
            ours = llm.worker.engine.model.blocks[1].mlp(x)
        assert replaced and llm.expert_traffic.bytes_read == 0
        assert mx.allclose(ours, theirs.experts(x, routing, scores, theirs.shared(x)), atol=1e-5)


def test_prefill_is_exact_and_so_is_a_model_in_memory(folder, resident):
    with streamed(folder, 10, approximate_experts=True) as llm, load(folder, approximate_experts=True) as whole:
        assert mx.allclose(llm.logits(tokens(90)), resident.logits(tokens(90)), atol=1e-4)
        assert not mx.allclose(llm.logits([200]), resident.logits([200]), atol=1e-4)
        assert not pool(whole) and mx.array_equal(whole.logits([200]), resident.logits([200]))
    with pytest.raises(InputError, match="approximate_experts must be True or False"):
        load(folder, approximate_experts="no")


def test_what_stand_ins_computed_is_not_served_from_the_disk_to_an_exact_load(folder, tmp_path):
    def cached_tokens(**settings):
        with streamed(folder, 10, prompt_cache_dir=tmp_path / "prompts", **settings) as llm:
            return llm.generate(tokens(60), **OPTIONS).stats.cached_tokens

    assert cached_tokens(approximate_experts=True) == 0 < cached_tokens(approximate_experts=True)
    assert cached_tokens() == 0


def test_a_batch_job_is_not_resumed_with_the_other_kind_of_experts(folder, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "One"}\n')
    command = ["-m", "exaone_mlx", "batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--model", folder]
    assert run(*command, "--max-tokens", 1, "--approximate-experts").returncode == 0
    done = run(*command, "--max-tokens", 1)
    assert done.returncode and "--approximate-experts" in done.stderr


def test_bench_measures_the_kl_of_a_model_that_is_streamed(folder, monkeypatch, capsys):
    limit = limit_for(folder, 12, prefill_step_size=1)
    monkeypatch.setattr(memory, "device_memory", lambda: limit)
    monkeypatch.setattr(suite, "in_own_process", lambda module, job, name: benchmark.measure(**job))
    main(["bench", "--model", str(folder), "--only", "approximate", "--max-tokens", "6", "--json"])
    result = json.loads(capsys.readouterr().out)["approximate_experts"]
    assert result["tokens"] == 18 and 1e-5 < result["kl"] < result["kl_99"]
    assert result["approximate"]["miss_rate"] < 0.8 * result["exact"]["miss_rate"]
    assert f"KL of {result['kl']:.4f}" in benchmark.markdown(result)
