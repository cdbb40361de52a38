"""Kernels in the real engine: chosen at load, and giving the stock operations' tokens."""

import json
import signal
from collections import Counter

import mlx.core as mx
import pytest

from exaone_mlx import convert, load
from exaone_mlx.kernels import language, selection, trial
from exaone_mlx.kernels.fused import Fused, FusedExperts
from exaone_mlx.model.moe import StockExperts
from tests.kernels import device
from tests.kernels.device import KERNELS
from tests.support.pools import limit_for
from tests.support.processes import ranks, run
from tools.models import checkpoints
from tools.models.checkpoints import TINY, tokens

pytestmark = pytest.mark.usefixtures("gpu")
OPTIONS = {"max_tokens": 10, "seed": 1, "num_draft_tokens": 2, "ignore_eos": True}

# The start of a program that has the tests' GPU.
ON_THE_DEVICE = """
import mlx.core as mx, os, pytest, signal, sys, time
from exaone_mlx import load
from exaone_mlx.kernels.fused import FusedRouter
from tests.kernels import device
patch = pytest.MonkeyPatch()
device.emulate(patch)
device.fix_races(patch)
mx.disable_compile()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = checkpoints.write(tmp_path_factory.mktemp("source"), TINY | {"swiglu_limits": [0, 0, 0.5, 0.5]})
    return convert(source, tmp_path_factory.mktemp("converted") / "out", q_bits=5, calibration=False, macs=2).path


@pytest.fixture(scope="module")
def stock_tokens(folder):
    with load(folder, kernels="off") as llm:
        return llm.generate(tokens(5), **OPTIONS).tokens


@pytest.fixture
def kernels_used(folder, stock_tokens, monkeypatch):
    """Loads the model, requires the stock reply of it, and gives the kernels that the reply was computed with."""
    launches = device.count_launches(monkeypatch)

    def load_and_generate(**settings):
        with load(folder, **settings) as llm:
            launches.clear()
            assert llm.generate(tokens(5), **OPTIONS).tokens == stock_tokens
        return set(launches)

    return load_and_generate


@pytest.mark.parametrize(("slots", "kernels"), [(6, KERNELS), (1, KERNELS - {"gate_up", "down"})])
def test_streamed_experts_are_found_by_slot(folder, kernels_used, monkeypatch, slots, kernels):
    device.fix_races(monkeypatch)
    assert kernels_used(memory_limit=limit_for(folder, slots)) == kernels


def test_a_machine_is_tried_once_and_off_skips_it_all(kernels_used, monkeypatch, tmp_path, caplog):
    assert kernels_used(kernels="off") == set() and not list(tmp_path.glob("cache/*/kernels"))
    device.fix_races(monkeypatch)
    assert kernels_used() == KERNELS
    device.fix_races(monkeypatch, wins=lambda *_: False)
    assert kernels_used() == KERNELS
    monkeypatch.setattr(mx, "__version__", "99")
    assert kernels_used() == set()
    assert not caplog.records


def test_a_damaged_verdict_is_made_again(kernels_used, monkeypatch, tmp_path):
    device.fix_races(monkeypatch)
    kernels_used()
    (verdict,) = tmp_path.glob("cache/**/*.json")
    verdict.write_bytes(verdict.read_bytes()[:200])
    assert kernels_used() == KERNELS and json.loads(verdict.read_bytes())["outcomes"]


@pytest.mark.parametrize(("wrong", "reason"), [("1.01f * gate * up", "differs from"), ("gate ** up", "failed to run")])
def test_a_faulty_kernel_costs_one_notice(kernels_used, monkeypatch, tmp_path, caplog, wrong, reason):
    device.fix_races(monkeypatch)
    device.plant(monkeypatch, tmp_path, "gate_up.kernel", "gate * logistic(gate) * up", f"logistic(gate) * {wrong}")
    for _ in range(2):
        assert kernels_used() == KERNELS - {"gate_up", "down"}
    (notice,) = caplog.messages
    assert '"experts"' in notice and reason in notice and "\n" not in notice


def test_a_slow_kernel_is_not_used(kernels_used, monkeypatch, caplog):
    """By the real clock. Each launch is made to wait for a long sort."""
    launch, noise = FusedExperts.launch, mx.random.normal((300_000,))
    mx.eval(noise)

    def slow_launch(self, x, *rest):
        return launch(self, x, *rest) + 0 * mx.sort(noise + x[0, 0])[0]

    monkeypatch.setattr(trial, "REPEATS", 1)
    monkeypatch.setattr(Fused, "chain_length", 2)
    monkeypatch.setattr(FusedExperts, "chain_length", 2)
    monkeypatch.setattr(FusedExperts, "launch", slow_launch)
    assert not kernels_used() & {"gate_up", "down"} and not caplog.records


def test_a_race_goes_to_the_faster():
    noise = mx.random.normal((300_000,))

    def slow(x):
        return mx.sort(noise + x[0, 0])

    examples = [[mx.ones((3, 4))]] * 2
    assert trial.race([slow] * 2, [mx.abs] * 2, examples).won
    assert not trial.race([mx.abs] * 2, [slow] * 2, examples).won


@pytest.mark.parametrize(("winners", "used"), [({3}, {3}), ({4, 16, 32}, {4, 16, 17, 32}), ({8, 16}, {9, 16})])
def test_a_kernel_is_used_where_it_won_and_between_neighbouring_wins(folder, monkeypatch, winners, used):
    device.fix_races(monkeypatch, wins=lambda _, rows: rows in winners)
    launches = device.count_launches(monkeypatch)
    with load(folder) as llm:
        for rows in (2, 3, 4, 5, 9, 16, 17, 32, 33):
            launches.clear()
            llm.logits(tokens(rows))
            assert bool(launches) == (rows in used)


@pytest.mark.parametrize(("winners", "threshold"), [((), 16), ((2, 4, 8), 2), ((2, 8), 8), ((2, 4), 16)])
def test_experts_are_sorted_from_where_that_keeps_winning(folder, stock_tokens, monkeypatch, winners, threshold):
    device.fix_races(
        monkeypatch, wins=lambda challenger, rows: isinstance(challenger, StockExperts) and rows in winners
    )
    with load(folder) as llm:
        assert sorting_threshold(llm) == threshold
        assert llm.generate(tokens(5), **OPTIONS).tokens == stock_tokens


@pytest.mark.parametrize("why", ["no verdict can be stored", "the trial died", "another rank has no verdict"])
def test_with_no_trial_of_sorting_its_threshold_is_the_stock_one(folder, monkeypatch, tmp_path, why):
    with load(folder, kernels="off") as llm:
        untimed = sorting_threshold(llm)
    device.fix_races(monkeypatch, wins=lambda *_: False)
    if why == "no verdict can be stored":
        (tmp_path / "cache/exaone-mlx/kernels").write_text("a file")
    elif why == "the trial died":
        monkeypatch.setattr(selection, "try_sorting", lambda *_: trial.Outcome(fault=selection.CRASHED))
    else:
        apply = selection.apply
        monkeypatch.setattr(selection, "apply", lambda model, outcomes, _: apply(model, outcomes, lambda own: [own, 0]))
    with load(folder) as llm:
        assert sorting_threshold(llm) == untimed


def sorting_threshold(llm):
    return llm.worker.engine.model.blocks[1].mlp.experts.sort_from_rows


@pytest.mark.parametrize(("how", "notices"), [("SIGKILL", 1), ("SIGINT", 0)])
def test_a_kernel_that_killed_the_process_is_not_tried_again(folder, kernels_used, monkeypatch, caplog, how, notices):
    program = f"""{ON_THE_DEVICE}
FusedRouter.launch = lambda *_: os.kill(os.getpid(), signal.{how}) or time.sleep(60)
signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
load({str(folder)!r})"""
    assert run("-c", program).returncode == (-signal.SIGKILL if notices else 130)
    device.fix_races(monkeypatch)
    for _ in range(2):
        assert KERNELS - kernels_used() == ({"router_logits", "router_select"} if notices else set())
    assert ["the process died" in message for message in caplog.messages] == [True] * notices


def test_with_nowhere_to_keep_verdicts_nothing_is_tried(kernels_used, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert kernels_used() == set()
    assert ["cannot write" in message for message in caplog.messages] == [True]


def test_ranks_use_what_won_on_all_of_them(folder, stock_tokens, tmp_path):
    program = f"""{ON_THE_DEVICE}
rank = os.environ["MLX_RANK"]
os.environ["XDG_CACHE_HOME"] += rank
device.fix_races(patch, wins=lambda kernel, rows: rank == "0" or not isinstance(kernel, FusedRouter))
launches = device.count_launches(patch)
llm = load({str(folder)!r})
launches.clear()
print([llm.generate({tokens(5)}, **{OPTIONS}).tokens, sorted(launches)])"""
    with ranks(tmp_path, [["-c", program]] * 2) as processes:
        assert [process.wait(300) for process in processes] == [0, 0]
    expected = [stock_tokens, sorted(KERNELS - {"router_logits", "router_select"})]
    assert (tmp_path / "0.log").read_text() == f"{expected}\n"


@pytest.mark.skipif(bool(device.REAL), reason="on a GPU, the tests above run them compiled")
def test_mlx_itself_accepts_the_kernels_in_a_compiled_block(folder, monkeypatch):
    """Only exporting lets MLX's own `metal_kernel` be called without Metal."""
    with load(folder, kernels="off") as llm:
        block = llm.worker.engine.model.blocks[2]
    for kind in selection.KINDS:
        selection.install(block, kind)
    monkeypatch.undo()
    monkeypatch.setattr(language, "backend", lambda: "metal")
    mx.enable_compile()

    def forward(stream, update, positions):
        stream, queries, _, _ = mx.compile(block.before_attention)(stream, update, positions)
        return mx.compile(block.after_attention)(stream, queries)

    records = []
    mx.export_function(records.append, forward, mx.ones((3, 64)), mx.ones((3, 64)), mx.arange(3))
    assert Counter(record.get("name") for record in records)["CustomKernel"] == len(KERNELS) + 1  # two norms
