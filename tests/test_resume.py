"""An unfinished conversion, and what may happen to it or its source before it is resumed."""

import os
import shutil

import pytest

from exaone_mlx import CheckpointError, convert
from exaone_mlx.quantize import tensors
from tests.conversions import contents, write_calibration_text

STATE = ".unfinished/state.safetensors"
MTP = "model-mtp.safetensors"
STEPS = 7  # the embedding, four layers, the MTP layer and the head


def shard(number):
    return f"model-{number:05}-of-00006.safetensors"


def cut(path):
    os.truncate(path, path.stat().st_size - 100)


def interrupt(source, out, after, **options):
    def stop(done, total):
        if done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, progress=stop, **options)


@pytest.fixture(scope="module", params=["calibrated", "uncalibrated"])
def stopped(request, tiny_folder, tmp_path_factory):
    """The options, a copy of the folder as it was before each step, and the files of the whole conversion."""
    root = tmp_path_factory.mktemp(request.param)
    options = {"bpw": 6, "calibration": False}
    if request.param == "calibrated":
        options = {"bpw": 6, "calibration_data": write_calibration_text(root)}

    def copy(done, total):
        shutil.copytree(root / "out", root / str(done))

    convert(tiny_folder, root / "out", progress=copy, **options)
    return options, root, contents(root / "out")


@pytest.mark.parametrize(
    "done, damage",
    [
        (4, {shard(3): os.remove}),
        (6, {shard(1): cut, shard(4): cut, MTP: os.remove}),
        (4, {STATE: cut}),
        (6, {STATE: os.remove, shard(2): cut}),
    ],
)
def test_what_was_lost_is_redone_and_the_rest_is_kept(tiny_folder, stopped, tmp_path, caplog, done, damage):
    options, root, whole = stopped
    out = shutil.copytree(root / str(done), tmp_path / "out")
    kept = {file: file.stat().st_ino for file in out.glob("model*") if file.name not in damage}
    for name, harm in damage.items():
        harm(out / name)
    convert(tiny_folder, out, **options)
    assert contents(out) == whole
    assert {file: file.stat().st_ino for file in kept} == kept
    if damage.get(STATE) is not os.remove:
        assert all(name in caplog.text for name in damage)


def test_rebuilding_the_state_rounds_only_what_is_left(tiny_folder, stopped, tmp_path, monkeypatch):
    options, root, whole = stopped
    out = shutil.copytree(root / str(STEPS - 1), tmp_path / "out")
    shutil.copy(root / "out" / shard(6), out)
    (out / STATE).write_bytes(b"")
    monkeypatch.delattr(tensors, "round_with_feedback")
    monkeypatch.setattr(tensors, "PIECE_WEIGHTS", 3 * 64 * 256)  # several pieces to a stack of experts
    convert(tiny_folder, out, **options)
    assert contents(out, "*.safetensors") == {name: whole[name] for name in whole if name.endswith(".safetensors")}
    assert contents(out)["README.md"] == whole["README.md"]


def test_a_shard_lost_while_converting_is_an_error_and_is_redone(tiny_folder, tmp_path):
    out = tmp_path / "out"

    def lose(done, total):
        if done == 4:
            os.remove(out / shard(2))

    with pytest.raises(CheckpointError, match=f"lost {shard(2)}.*same command"):
        convert(tiny_folder, out, calibration=False, progress=lose)
    assert not (out / "config.json").exists()
    convert(tiny_folder, out, calibration=False)
    assert contents(out) == contents(convert(tiny_folder, tmp_path / "whole", calibration=False).path)


def test_a_damaged_job_is_refused_untouched(tiny_folder, tmp_path):
    interrupt(tiny_folder, tmp_path, after=2, calibration=False)
    cut(tmp_path / ".unfinished/job.json")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="job.json is damaged"):
        convert(tiny_folder, tmp_path, calibration=False)
    assert contents(tmp_path) == before
