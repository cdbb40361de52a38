"""`convert`: what it writes, that mlx-lm agrees with it, and what it refuses."""

import json
import unicodedata

import mlx.core as mx
import mlx_lm
import pytest

from exaone_mlx import CapacityError, CheckpointError, InputError, add_mtp, convert, load
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.cli.main import main
from tests.support.conversions import PROMPT, both_agree, contents
from tools.models import checkpoints
from tools.models.checkpoints import TINY, tensors_of


def test_the_uncalibrated_default_is_five_bit_experts_and_six_for_the_rest(tiny_folder, tmp_path):
    convert(tiny_folder, tmp_path / "out", calibration=False)
    model = mlx_lm.load(str(tmp_path / "out"))[0]
    bits = {name: module.bits for name, module in model.named_modules() if hasattr(module, "bits")}
    assert bits == {name: 5 if "switch_mlp" in name else 6 for name in bits} and len(bits) == 39
    entries = Folder(tmp_path / "out").entries
    assert entries["model.layers.1.mlp.gate.weight"].dtype == "F32" and "mtp.fc.scales" in entries
    assert both_agree(tmp_path / "out")


@pytest.mark.parametrize(
    "options, bits",  # the source is float32, so a group's scale and bias take 64 bits
    [({"quantize": False}, 32), ({"q_bits": 3, "q_group_size": 32}, 3 + 64 / 32), ({"bpw": 5.0}, 5)],
)
def test_mlx_lm_loads_our_conversions_and_agrees(tiny_folder, tmp_path, options, bits):
    result = convert(tiny_folder, tmp_path / "out", calibration=False, **options)
    assert both_agree(result.path)
    stored = sum(entry.nbytes for entry in Folder(result.path).entries.values())
    parameters = sum(tensor.size for tensor in tensors_of(tiny_folder).values())
    assert result.summary.size == pytest.approx(stored, rel=0.005)
    assert result.summary.bits_per_weight == pytest.approx(8 * stored / parameters, rel=0.01)
    assert 8 * stored / parameters == pytest.approx(bits, rel=0.03)


@pytest.mark.parametrize("options", [{"q_bits": 4}, {"quant_predicate": "mixed_3_6"}, {"q_mode": "mxfp4"}])
def test_we_load_mlx_lms_conversions_and_add_mtp_to_them(tiny_folder, tmp_path, options):
    theirs = tmp_path / "theirs"
    mlx_lm.convert(str(tiny_folder), str(theirs), quantize=True, **options)
    assert both_agree(theirs)
    before = contents(theirs)
    with pytest.raises(CheckpointError, match="not converted from"):
        add_mtp(checkpoints.write(tmp_path / "other", seed=1), theirs)
    main(["convert", "--add-mtp", "--hf-path", str(tiny_folder), "--mlx-path", str(theirs)])
    after = contents(theirs)
    assert after.pop("model-mtp.safetensors") and after == before and both_agree(theirs)
    with load(theirs) as llm:
        assert llm.generate(PROMPT, max_tokens=40, seed=1, num_draft_tokens=1).stats.accepted > 3
    with pytest.raises(InputError, match="already has"):
        add_mtp(tiny_folder, theirs)


@pytest.mark.parametrize("declared_in", ["config.json", "tokenizer_config.json"])
def test_mlx_lm_tokenizes_a_conversion_as_we_do(tmp_path, declared_in):
    source = checkpoints.write(tmp_path / "source")
    (source / "tokenizer_config.json").write_text('{"eos_token": "<|endofturn|>", "add_prefix_space": false}')
    settings = json.loads((source / declared_in).read_text())
    (source / declared_in).write_text(json.dumps(settings | {"tokenizer_class": "GPT2Tokenizer"}))
    out = convert(source, tmp_path / "out", calibration=False).path
    text = "Which one is bigger, 3.9 vs 3.12?\n\n" + unicodedata.normalize("NFD", "어느 쪽이 더 큰가요? Größer")
    with load(out) as llm:
        assert mlx_lm.load(str(out))[1].encode(text) == llm.tokenizer.encode(text)


def test_refusals_write_nothing(tiny_folder, converted_demo, tmp_path, monkeypatch):
    out, before = tmp_path / "out", contents(tiny_folder)
    for source, target, options, error, message in [
        (tiny_folder, tiny_folder, {}, InputError, "already exists"),
        (converted_demo.path, out, {}, CheckpointError, "already quantized"),
        (tiny_folder, out, {"bpw": 2.1}, InputError, "at least"),
        (tiny_folder, out, {"bpw": 4, "q_bits": 4}, InputError, "only one"),
        (tiny_folder, out, {"fit": "lots"}, InputError, "not a size"),
        (tiny_folder, out, {"calibration_data": tmp_path / "absent"}, InputError, "cannot read"),
    ]:
        with pytest.raises(error, match=message):
            convert(source, target, **options)
    monkeypatch.setattr("exaone_mlx.checkpoint.writer.available_bytes", lambda _: 1000)
    with pytest.raises(CapacityError, match="of disk"):
        convert(tiny_folder, out)
    assert not out.exists() and contents(tiny_folder) == before


def test_peak_memory_does_not_grow_with_depth(tmp_path, calibration_text):
    peaks = []
    for depth in (4, 12):  # both with a global layer, whose attention sets the peak
        layers = {
            "num_hidden_layers": depth,
            "mlp_layer_types": ["sparse"] * depth,
            "is_moe_layer": None,
            "layer_types": None,
        }
        source = checkpoints.write(tmp_path / f"source{depth}", TINY | layers)
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        convert(source, tmp_path / f"out{depth}", calibration_data=calibration_text)
        peaks.append(mx.get_peak_memory() - before)
    assert peaks[1] < 1.1 * peaks[0]
