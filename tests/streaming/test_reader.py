"""Reading experts from their files."""

import fcntl
import os

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx.streaming import reader


@pytest.mark.parametrize("stored", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("wanted", ["F32", "F16", "BF16"])
def test_types_are_converted_as_mlx_does(stored, wanted):
    types = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    values = mx.array([*np.random.default_rng(0).normal(size=500).tolist(), *ties, np.inf]).astype(types[stored])
    converted = reader._from_float32(reader._to_float32(np.array(values.view(mx.uint8)), stored), wanted)
    assert converted.tobytes() == np.array(values.astype(types[wanted]).view(mx.uint8)).tobytes()


def test_macos_is_told_not_to_cache_and_a_partial_read_is_continued(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(range(200)))
    calls, preadv = [], os.preadv
    monkeypatch.setattr(fcntl, "F_NOCACHE", 48, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, *arguments: calls.append(arguments))
    monkeypatch.setattr(os, "preadv", lambda descriptor, targets, offset: preadv(descriptor, [targets[0][:7]], offset))
    target = np.zeros(50, np.uint8)
    reader.StoredFile(tmp_path / "file").read_into(target, 100)
    assert calls == [(48, 1)] and target.tolist() == list(range(100, 150))
