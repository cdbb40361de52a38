"""The layouts and types that a conversion's source may have."""

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx import CheckpointError, convert, load
from exaone_mlx.checkpoint.files import Folder
from tests.support.conversions import PROMPT, both_agree, contents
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
