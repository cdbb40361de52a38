"""Where a shard's tensors lie, and that a file is durable before it gets its name."""

import errno
import fcntl

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file

from exaone_mlx.checkpoint.files import SingleFile
from exaone_mlx.checkpoint.writer import write_file, write_shard


def test_experts_begin_on_pages_whatever_small_tensors_come_between(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.safetensors"
    shapes = {"q_norm": (128,), "input_norm": (6144,), "experts": (4, 64, 128), "bias": (4, 3), "scales": (4, 8192)}
    tensors = {name: rng.normal(size=shape).astype(np.float16) for name, shape in shapes.items()}
    with write_shard(path) as shard:
        for name in ("q_norm", "input_norm"):
            shard.append(name, mx.array(tensors[name]))
        for expert in range(4):
            for name in ("experts", "bias", "scales"):
                shard.append(name, mx.array(tensors[name][expert : expert + 1]), length=4)

    assert [SingleFile(path).entries[name].offset % 16384 for name in ("experts", "scales")] == [0, 0]
    for loaded in (load_file(path), mx.load(str(path))):
        assert {name: array.tolist() for name, array in loaded.items()} == {
            name: array.tolist() for name, array in tensors.items()
        }


@pytest.mark.parametrize("is_refused", [False, True])
def test_macos_is_told_to_empty_the_drives_cache_before_the_rename(tmp_path, monkeypatch, is_refused):
    path, calls = tmp_path / "file", []

    def full_sync(file, command):
        calls.append((command, path.exists(), (tmp_path / ".file.partial").read_text()))
        if is_refused:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    write_file(path, "content")
    assert calls == [(51, False, "content")] and path.read_text() == "content"
