"""Adapter and drafter files that were edited by hand, or harmed, either run or are refused by name."""

import json
import random
import shutil

import mlx.core as mx
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from exaone_mlx import CheckpointError, convert, load
from tests.runtime.test_drafter_files import drafter_file
from tests.support.adapters import write_adapter
from tools.models.checkpoints import tokens

CASES = 100
ODD_VALUES = [None, True, -1, 0, 1.5, 7, 10**400, float("nan"), "", "8", "U8", "F16", [], [[]], [-1, -1], {}, {"a": 1}]
ODD_TENSORS = [
    lambda tensor: tensor[:0],
    lambda tensor: tensor[..., :0],
    lambda tensor: tensor[1:],
    lambda tensor: tensor[None],
    lambda tensor: tensor.ravel(),
    lambda tensor: np.array(tensor.flat[0]),
    lambda tensor: np.ones(tensor.shape, np.uint32),
    lambda tensor: np.ones(tensor.shape, np.float64),
    lambda tensor: np.full(tensor.shape, np.nan, np.float32),
]


@pytest.fixture(autouse=True)
def uncompiled():
    """Each new graph costs a run of the C++ compiler on a CPU."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def with_odd_value(value, rng):
    """One value of the JSON, at any depth, is replaced or left out."""
    if isinstance(value, str) and value.startswith("{"):  # a drafter's record
        return json.dumps(with_odd_value(json.loads(value), rng))
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = with_odd_value(value[key], rng)
    if rng.random() < 0.1:
        del value[key]
    return value


def edit_header(path, rng, key=None):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header = header | {key: with_odd_value(header[key], rng)} if key else with_odd_value(header, rng)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def edit_record(path, rng):
    edit_header(path, rng, "__metadata__")


def edit_tensor(path, rng):
    with safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), load_file(path)
    name = rng.choice(sorted(tensors))
    tensor = tensors.pop(name)
    if rng.random() < 0.9:
        tensors[name if rng.random() < 0.9 else name[:-1]] = rng.choice(ODD_TENSORS)(tensor).copy()
    save_file(tensors, path, metadata)


def edit_config(path, rng):
    config = path.with_name("adapter_config.json")
    config.write_text(json.dumps(with_odd_value(json.loads(config.read_text()), rng)))


def harm_bytes(path, rng):
    data = bytearray(path.read_bytes())
    place = rng.randrange(rng.choice([8, 1000]))
    data[place : rng.choice([place, place + 1, len(data)])] = rng.randbytes(1)
    path.write_bytes(data)


@pytest.mark.parametrize("kind", ["adapter", "drafter", "quantized drafter"])
def test_a_damaged_file_runs_or_is_refused_by_name(kind, tiny_folder, tmp_path):
    good, damaged = tmp_path / "good", tmp_path / "damaged"
    if kind == "adapter":
        write_adapter(good)
        path, setting, own_damage = damaged / "adapters.safetensors", "adapter_path", edit_config
    else:
        good.mkdir()
        source = tiny_folder if kind == "drafter" else quantized(tiny_folder, tmp_path)
        drafter_file(source, good / "d.safetensors")
        path, setting, own_damage = damaged / "d.safetensors", "drafter", edit_record

    refused = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        shutil.copytree(good, damaged, dirs_exist_ok=True)
        rng.choice([edit_header, edit_tensor, harm_bytes, own_damage])(path, rng)
        try:
            with load(tiny_folder, **{setting: damaged if kind == "adapter" else path}) as llm:
                assert np.isfinite(llm.logits(tokens(3))).all(), seed
                assert len(llm.generate(tokens(3), max_tokens=3, num_draft_tokens=1, ignore_eos=True).tokens) == 3
        except CheckpointError as error:
            assert str(damaged) in str(error), seed
            refused += 1
    assert refused > CASES / 2


def quantized(folder, tmp_path):
    return convert(folder, tmp_path / "quantized", q_bits=8, calibration=False).path
