"""The layouts and types that a conversion's source may have."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from exaone_mlx import CheckpointError, InputError, add_mtp, convert, load
from exaone_mlx.checkpoint.drafter import ORIGINALS
from exaone_mlx.checkpoint.files import Folder
from tests.support.conversions import PROMPT, both_agree, contents, interrupt, weights
from tests.support.hub_mock import REPO, hub_here
from tools.models import checkpoints
from tools.models.checkpoints import TINY, fused, tensors_of


def test_fused_experts_convert_to_the_same_bytes(tiny_folder, tmp_path):
    source = checkpoints.write(tmp_path / "fused", tensors=fused(tensors_of(tiny_folder)))
    a, b = (
        convert(folder, tmp_path / f"{i}", calibration=False).path for i, folder in enumerate((source, tiny_folder))
    )
    assert contents(a, "*.safetensors") == contents(b, "*.safetensors")


def test_fp8_block_scales(tiny_folder, tmp_path):
    config = TINY | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 48]}}
    tensors, exact = {name: mx.array(value) for name, value in tensors_of(tiny_folder).items()}, {}
    for name in [name for name in tensors if "_proj" in name and name.startswith("model.")]:
        rows, columns = tensors[name].shape
        scales = 2.0 ** np.random.default_rng(rows).integers(-9, -5, (-(-rows // 48), -(-columns // 48))).astype(
            np.float32
        )
        spread = mx.array(np.kron(scales, np.ones((48, 48), np.float32))[:rows, :columns])
        tensors[name], tensors[f"{name}_scale_inv"] = mx.to_fp8(tensors[name] / spread), mx.array(scales)
        exact[name] = np.array(mx.from_fp8(tensors[name], mx.float32) * spread)
    file = checkpoints.write(tmp_path / "fp8", config) / "model.safetensors"
    mx.save_safetensors(file, tensors)
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U8"', b'"F8_E4M3"')
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    plain = checkpoints.write(tmp_path / "plain", tensors=tensors_of(tiny_folder) | exact)
    a, b = (convert(folder, tmp_path / f"{i}", calibration=False).path for i, folder in enumerate((file.parent, plain)))
    assert contents(a, "*.safetensors") == contents(b, "*.safetensors") and both_agree(a)
    with load(file.parent) as direct, load(plain) as reference:
        assert mx.array_equal(direct.logits(PROMPT), reference.logits(PROMPT))


def test_bfloat16_and_a_tied_head(tiny_folder, tmp_path, calibration_text):
    tensors = {name: value for name, value in tensors_of(tiny_folder).items() if name != "lm_head.weight"}
    source = checkpoints.write(tmp_path / "tied", TINY | {"tie_word_embeddings": True}, tensors)
    result = convert(source, tmp_path / "out", q_bits=8, dtype="bfloat16", calibration_data=calibration_text)
    assert Folder(result.path).entries["model.norm.weight"].dtype == "BF16" and result.report.kl < 0.01
    with load(result.path) as converted, load(source) as original:
        assert (
            converted.generate(PROMPT, max_tokens=6, temperature=0).tokens
            == original.generate(PROMPT, max_tokens=6, temperature=0).tokens
        )


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["model.layers.2.mlp.experts.5.up_proj.weight", "model.norm.weight"])
def test_weights_that_are_not_finite_are_named(tiny_folder, tmp_path, name, value):
    tensors = tensors_of(tiny_folder)
    tensors[name].flat[7] = value
    with pytest.raises(CheckpointError, match=f"{name} has NaN"):
        convert(checkpoints.write(tmp_path / "source", tensors=tensors), tmp_path / "out", calibration=False)
    assert not (tmp_path / "out/config.json").exists()


def mlx_lm_conversion(source, folder, **options):
    mlx_lm.convert(str(source), str(folder), quantize=True, **options)
    return folder


def tensors_in(folder):
    files = Folder(folder)
    return {name: np.array(files.tensor(name)) for name in files.entries}


@pytest.fixture
def original_on_hub(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(ORIGINALS, (TINY["num_hidden_layers"], TINY["num_experts"]), REPO)
    with hub_here(tiny_folder, tmp_path / "home") as hub:
        yield hub


@pytest.mark.parametrize("calibration", [False, True])
def test_a_conversion_converts_as_its_dequantized_weights_do(tiny_folder, tmp_path, calibration_text, calibration):
    eight = mlx_lm_conversion(tiny_folder, tmp_path / "eight", q_bits=8)
    mlx_lm.convert(str(eight), str(tmp_path / "floats"), dequantize=True)
    ours, expected = (
        convert(source, tmp_path / f"from-{source.name}", q_bits=4, calibration=calibration)
        for source in (eight, tmp_path / "floats")
    )
    assert weights(ours.path) == weights(expected.path) and both_agree(ours.path)
    if calibration:
        assert expected.report.compared_with == "the original weights"
        assert "a conversion at 8 bits" in json.loads((ours.path / "quality.json").read_text())["compared_with"]


@pytest.mark.parametrize("calibration", [False, True])
def test_what_keeps_its_format_is_copied_with_no_network(
    tiny_folder, tmp_path, calibration_text, original_on_hub, calibration
):
    six = mlx_lm_conversion(tiny_folder, tmp_path / "six", q_bits=6)
    add_mtp(tiny_folder, six)  # at 4 bits, which is under the default's floor
    result = convert(six, tmp_path / "out", calibration=calibration)
    before, after = tensors_in(six), tensors_in(result.path)
    kept = {name.removesuffix(".weight") for name in before if after[name].shape == before[name].shape}
    copied = [name for name in before if name.rpartition(".")[0] in kept]
    assert after.keys() == before.keys() and all(np.array_equal(before[name], after[name]) for name in copied)
    assert "mtp.fc.scales" in copied and any("self_attn.k_proj.scales" in name for name in copied)
    assert all(after[name].size <= before[name].size for name in before) and len(copied) < len(before)
    assert both_agree(result.path) and not original_on_hub.counts


def test_the_mtp_layer_comes_from_the_original_also_after_a_stop(tiny_folder, tmp_path, original_on_hub):
    eight, options = mlx_lm_conversion(tiny_folder, tmp_path / "eight", q_bits=8), {"calibration": False}
    interrupt(eight, tmp_path / "out", after=3, **options)
    original_on_hub.down = True
    with pytest.raises(CheckpointError, match=f"cannot read {REPO}"):
        convert(eight, tmp_path / "out", **options)
    original_on_hub.down = False
    convert(eight, tmp_path / "out", **options)
    direct = convert(tiny_folder, tmp_path / "direct", **options).path
    assert weights(tmp_path / "out")["model-mtp.safetensors"] == weights(direct)["model-mtp.safetensors"]


def test_a_conversion_on_the_hub_is_read_once(tiny_folder, tmp_path, calibration_text):
    eight = convert(tiny_folder, tmp_path / "eight", q_bits=8, calibration=False).path
    with hub_here(eight, tmp_path / "home") as hub:
        remote = convert(REPO, tmp_path / "remote", bpw=6).path
    assert weights(remote) == weights(convert(eight, tmp_path / "local", bpw=6).path)
    assert hub.counts["bytes"] == pytest.approx(sum(map(len, contents(eight).values())), rel=0.1)


@pytest.mark.parametrize("cause", ["cannot read", "was not converted from"])
def test_without_its_original_a_conversion_goes_on_and_says_so(tiny_folder, tmp_path, original_on_hub, caplog, cause):
    original_on_hub.down = cause == "cannot read"
    source = tiny_folder if original_on_hub.down else checkpoints.write(tmp_path / "other", seed=1)
    eight = mlx_lm_conversion(source, tmp_path / "eight", q_bits=8)
    interrupt(eight, tmp_path / "out", after=3, calibration=False)
    assert cause in caplog.text and "--add-mtp" in caplog.text
    original_on_hub.down = False
    convert(eight, tmp_path / "out", calibration=False)
    assert "model-mtp.safetensors" not in weights(tmp_path / "out") and both_agree(tmp_path / "out")


@pytest.mark.parametrize(
    "made, asked, error, message",
    [
        ({"q_bits": 5}, {"q_bits": 3}, CheckpointError, "at 5 bits"),
        ({"q_mode": "mxfp8"}, {}, CheckpointError, "mxfp8"),
        ({"q_bits": 6}, {"q_bits": 8}, InputError, "smaller size"),
        ({"q_bits": 8}, {"fit": "64GB"}, InputError, "smaller size"),
        ({"q_bits": 8}, {"quantize": False}, InputError, "smaller size"),
    ],
)
def test_a_conversion_that_is_too_coarse_or_no_larger_is_refused(tiny_folder, tmp_path, made, asked, error, message):
    with pytest.raises(error, match=message):
        convert(mlx_lm_conversion(tiny_folder, tmp_path / "source", **made), tmp_path / "out", **asked)
    assert not (tmp_path / "out").exists()
