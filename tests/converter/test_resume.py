"""An unfinished conversion, and what may happen to it or its source before it is resumed."""

import errno
import json
import os
import shutil

import mlx.core as mx
import mlx_lm
import pytest

from exaone_mlx import CheckpointError, InputError, convert, load
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.checkpoint.writer import Shard
from exaone_mlx.converter import pipeline, plan, recipe, tensors
from tests.support.conversions import (
    contents,
    interrupt,
    kill_while_writing,
    little_bundled_text,
    weights,
    write_calibration_text,
)
from tests.support.hub_mock import NEXT_REVISION, REPO, REVISION, hub_here
from tools.models import checkpoints

STATE = ".unfinished/state.safetensors"
MTP = "model-mtp.safetensors"
STEPS = 7  # the embedding, four layers, the MTP layer and the head


def shard(number):
    return f"model-{number:05}-of-00006.safetensors"


def cut(path):
    os.truncate(path, path.stat().st_size - 100)


@pytest.fixture(scope="module", autouse=True)
def quick_calibration():
    with little_bundled_text():
        yield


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


def test_a_killed_or_starved_conversion_resumes_to_the_same_bytes(tiny_folder, tmp_path, monkeypatch):
    calibration_text = write_calibration_text(tmp_path)
    whole = convert(tiny_folder, tmp_path / "whole", calibration_data=calibration_text)
    out = tmp_path / "out"
    kill_while_writing(2, "--hf-path", tiny_folder, "--mlx-path", out, "--calibration-data", calibration_text)
    with pytest.raises(CheckpointError, match="unfinished"):
        load(out)
    with pytest.raises(FileNotFoundError):
        mlx_lm.load(str(out))
    with pytest.raises(InputError, match="different size and q_bits"):
        convert(tiny_folder, out, q_bits=4, calibration_data=calibration_text)
    with pytest.raises(InputError, match="different source"):
        convert(checkpoints.write(tmp_path / "other", seed=1), out, calibration_data=calibration_text)

    append = Shard.append

    def full_disk(self, name, *rest):
        if name.startswith("lm_head"):
            raise OSError(errno.ENOSPC, "No space left on device")
        append(self, name, *rest)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Shard, "append", full_disk)
        convert(tiny_folder, out, calibration_data=calibration_text)
    steps = []
    convert(tiny_folder, out, calibration_data=calibration_text, progress=lambda done, total: steps.append(done))
    assert steps == [6, 7] and contents(out) == contents(whole.path)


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


def test_a_hub_source_resumes_at_the_revision_it_began_with(tiny_folder, tmp_path):
    out, options = tmp_path / "out", {"calibration": False, "revision": "main"}
    newer = checkpoints.write(tmp_path / "newer", seed=1)
    with hub_here(tiny_folder, tmp_path / "home") as hub:
        interrupt(REPO, out, 3, **options)
        before = weights(out)
        hub.history = {NEXT_REVISION: newer}
        with pytest.raises(CheckpointError, match=f"cannot resume: cannot read {REPO} at revision {REVISION}"):
            convert(REPO, out, **options)
        hub.history = {REVISION: tiny_folder, NEXT_REVISION: newer}
        with pytest.raises(InputError, match="a different size and q_bits"):
            convert(REPO, out, q_bits=8, **options)
        with pytest.raises(InputError, match=f"a different source .*{REVISION}"):
            convert(REPO, out, calibration=False, revision=NEXT_REVISION)
        assert weights(out) == before
        convert(REPO, out, **options)
    assert weights(out) == weights(convert(tiny_folder, tmp_path / "whole", calibration=False).path)


def test_the_state_of_another_method_is_rebuilt_from_the_shards(tiny_folder, stopped, tmp_path, caplog):
    options, root, whole = stopped
    out = shutil.copytree(root / "4", tmp_path / "out")
    arrays, metadata = mx.load(str(out / STATE), return_metadata=True)
    state = json.loads(metadata["state"])
    del state["method"]  # as the first release wrote it
    meaningless = {name: mx.ones(array.shape) for name, array in arrays.items()}
    mx.save_safetensors(str(out / STATE), meaningless, {"state": json.dumps(state)})
    kept = {file: file.stat().st_ino for file in out.glob("model*")}
    convert(tiny_folder, out, **options)
    assert contents(out) == whole
    assert {file: file.stat().st_ino for file in kept} == kept
    assert ("calibrated differently" in caplog.text) == bool(arrays)


def test_shards_that_an_earlier_release_took_under_5_bits_are_made_again(tmp_path, monkeypatch, caplog):
    def bits_of_each_shard():
        steps = pipeline.conversion_steps(Folder(DEMO).config, mtp=True)
        shards = pipeline.finished_shards(tmp_path, steps)
        return {file: min(format.bits for format in shard.formats.values()) for file, shard in shards.items()}

    with monkeypatch.context() as earlier:
        earlier.setattr(recipe, "ladder", lambda unit, group_size, ranks, _: plan.ladder(unit, group_size, ranks))
        earlier.setattr(pipeline.Conversion, "_is_under_floor", lambda *_: False)
        interrupt(None, tmp_path, after=6)
    before = bits_of_each_shard()
    kept = {file: (tmp_path / file).stat().st_ino for file, bits in before.items() if bits >= 5}
    assert kept and min(before.values()) < 5

    convert(None, tmp_path)
    assert min(bits_of_each_shard().values()) >= 5 and len(bits_of_each_shard()) == STEPS
    assert {file: (tmp_path / file).stat().st_ino for file in kept} == kept
    assert "under 5 bits" in caplog.text


def test_ctrl_c_says_how_to_resume(tiny_folder, tmp_path, caplog):
    interrupt(tiny_folder, tmp_path, after=2, calibration=False)
    assert f"kept in {tmp_path}; run the same command to resume" in caplog.text


@pytest.mark.parametrize("options", [{}, {"fit": "96GB"}])
def test_a_conversion_keeps_the_size_and_name_it_began_with(tiny_folder, tmp_path, monkeypatch, caplog, options):
    """An earlier release gave other sizes for --fit, and a small one as the default of a small Mac."""
    monkeypatch.chdir(tmp_path)
    whole = convert(tiny_folder, "whole", bpw=4, calibration=False)
    interrupt(tiny_folder, None, after=3, bpw=4, calibration=False)
    (file,) = tmp_path.glob("*/.unfinished/job.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"bpw": None} | options))
    caplog.clear()
    resumed = convert(tiny_folder, calibration=False, **options)
    assert resumed.path.resolve() == file.parents[1] and "Reasoning is at risk" in caplog.text
    assert contents(resumed.path, "*.safetensors") == contents(whole.path, "*.safetensors")


def test_other_options_are_refused_with_those_it_began_with(tiny_folder, tmp_path):
    interrupt(tiny_folder, tmp_path, after=2, q_bits=8, calibration=False)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="q_bits=8.*repeat the command"):
        convert(tiny_folder, tmp_path, calibration=False)
    assert contents(tmp_path) == before


def test_a_folders_fingerprint_is_stored_data(tiny_folder):
    """Unfinished conversions record it, so a change, even in the repr of a Config, would stop them resuming."""
    assert Folder(tiny_folder).fingerprint().startswith("681427e7e1f85e9f")
