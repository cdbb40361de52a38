"""What `load` takes of a Mac's memory."""

import gc

import mlx.core as mx
import pytest

from exaone_mlx import CapacityError, ExaoneError, load
from exaone_mlx.config import Config
from exaone_mlx.machine import memory
from exaone_mlx.machine.plan import MemoryPlan
from exaone_mlx.model.cache import CacheLayout
from exaone_mlx.model.synthetic import REAL_WIDTH, raw_config
from exaone_mlx.runtime import startup
from exaone_mlx.support.units import GIB
from tests.support.mac import pretend_mac

REAL = Config.parse(raw_config(REAL_WIDTH))
LAYOUT = CacheLayout(REAL, (*REAL.layers, REAL.mtp), itemsize=2)
DEFAULT_SIZE = 153 * GIB


def room(weights):
    """The context that `load` would give."""
    plan = MemoryPlan(LAYOUT, weights)
    limit = memory.load_limit(plan)
    memory.require_room(plan, limit)
    return plan.context(limit)


def test_a_loaded_model_stays_under_95_percent_and_wires_only_itself(tiny_folder, monkeypatch):
    mac = pretend_mac(monkeypatch, 128)
    gc.collect()  # or earlier tests' arrays may be freed between the two measurements
    with load(tiny_folder) as llm:
        assert 0.949 * 96 * GIB < llm.worker.engine.caches.budget < 0.95 * 96 * GIB
        assert mac.wired == [pytest.approx(mx.get_active_memory() + memory.WIRING_SLACK, abs=2**19)]


def test_the_wired_limit_follows_the_open_models_down_to_none(tiny_folder, monkeypatch):
    mac = pretend_mac(monkeypatch, 128)
    gc.collect()
    with load(tiny_folder):
        load().close()
        one, both, one_again = mac.wired
        assert one_again == pytest.approx(one, abs=2**19) and both > one + 2**22
    assert mac.wired[-1] == 0


@pytest.mark.parametrize("error", [ExaoneError, MemoryError, KeyboardInterrupt])
def test_a_load_that_fails_late_is_unwired_and_freed(monkeypatch, error):
    def fail(*_):
        raise error

    mac = pretend_mac(monkeypatch, 128)
    monkeypatch.setattr(startup, "CacheManager", fail)
    gc.collect()
    before = mx.get_active_memory()
    with pytest.raises(error) as failure:
        load()
    assert mac.wired[0] > 0 == mac.wired[-1]
    assert failure.traceback and mx.get_active_memory() < before + 2**19  # while the caller still has the error


@pytest.mark.parametrize("macos, too_old", [("14.7.1", True), ("15.0", False), ("26.1", False)])
def test_a_macos_that_cannot_wire_is_named(tiny_folder, monkeypatch, caplog, macos, too_old):
    pretend_mac(monkeypatch, 128, macos=macos)
    load(tiny_folder).close()
    assert (f"macOS {macos} cannot keep the weights wired" in caplog.text) == too_old


def test_the_sysctl_is_offered_where_it_would_help(monkeypatch):
    pretend_mac(monkeypatch, 192)
    with pytest.raises(CapacityError, match="limit is 136.8 GiB.*iogpu.wired_limit_mb=184320"):
        room(DEFAULT_SIZE)
    with pytest.raises(CapacityError, match="--fit 192GB"):
        room(190 * GIB)
    pretend_mac(monkeypatch, 192, wired_gb=180)
    assert memory.command_to_raise_limit() is None
    assert memory.load_limit(MemoryPlan(LAYOUT, DEFAULT_SIZE)) == pytest.approx(0.95 * 180 * GIB)


def test_a_conversion_planned_up_to_the_wired_limit_still_opens(monkeypatch, caplog):
    weights = 114 * GIB
    pretend_mac(monkeypatch, 128)
    with pytest.raises(CapacityError, match="iogpu.wired_limit_mb=122880"):
        room(weights)
    pretend_mac(monkeypatch, 128, wired_gb=120)
    assert room(weights) >= 32768
    assert "slower above 95%" in caplog.text and "--fit 128GB" in caplog.text


def test_the_sysctl_raises_the_kernels_two_limits_with_the_gpus(monkeypatch):
    pretend_mac(monkeypatch, 128)
    limits = "iogpu.wired_limit_mb=122880 vm.global_user_wire_limit=128849018880 vm.user_wire_limit=128849018880"
    assert memory.command_to_raise_limit() == f"sudo sysctl {limits}"


@pytest.mark.parametrize("installed, logged", [(64, 51.84), (128, 107.52), (256, 222.72), (512, 464)])
def test_the_default_limits_are_those_in_recent_logs(installed, logged):
    assert logged - 0.2 < memory.default_wired_on_mac(installed * GIB) / GIB <= logged


def test_mlx_lms_6_bit_model_gets_its_whole_context_on_256_gb_or_the_command_for_it(monkeypatch, caplog):
    weights = 180 * GIB
    pretend_mac(monkeypatch, 256, wired_gb=222.72, macos="26.1")
    assert room(weights) == REAL.context_length and not caplog.text
    pretend_mac(monkeypatch, 256, wired_gb=192)
    assert room(weights) < REAL.context_length and "iogpu.wired_limit_mb=245760" in caplog.text
    caplog.clear()
    pretend_mac(monkeypatch, 256, wired_gb=240)
    assert room(weights) == REAL.context_length and not caplog.text
