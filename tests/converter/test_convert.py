import errno
import json
import shutil
import unicodedata

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from exaone_mlx import CapacityError, CheckpointError, InputError, add_mtp, convert, load
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.checkpoint.writer import Shard
from exaone_mlx.cli.main import main
from exaone_mlx.converter import corpus, report, tensors
from exaone_mlx.model.linear import Format, Linear
from tests.support.conversions import contents, kill_while_writing, little_bundled_text, write_calibration_text
from tools.models import checkpoints
from tools.models.checkpoints import TINY, fused, tensors_of, tokens

PROMPT = tokens(40)


def both_agree(folder, **options):
    theirs = mlx_lm.load(str(folder), **options)[0](mx.array([PROMPT]))[0]
    with load(folder) as llm:
        return mx.abs(llm.logits(PROMPT) - theirs).max().item() < 2e-3


def log_probabilities(llm, documents):
    logits = mx.concatenate([llm.logits(document) for document in documents])
    return logits - mx.logsumexp(logits, -1, keepdims=True)


def kl(llm, original, documents):
    return (mx.exp(original) * (original - log_probabilities(llm, documents))).sum(-1).mean().item()


@pytest.fixture
def calibration_text(tmp_path_factory):
    with little_bundled_text():
        yield write_calibration_text(tmp_path_factory.mktemp("text"))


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


def test_calibration_lowers_the_error_and_the_report_measures_it(demo, converted_demo, tmp_path):
    documents, report = corpus.bundled(demo.prompter.template, held_out=True), converted_demo.report
    plain = convert(None, tmp_path / "plain", calibration=False)
    original = log_probabilities(demo, documents)
    with load(converted_demo.path) as calibrated, load(plain.path) as uncalibrated:
        measured = kl(calibrated, original, documents)
        assert report.kl == pytest.approx(measured, rel=0.05) and measured < 0.8 * kl(uncalibrated, original, documents)
    assert converted_demo.summary.size <= plain.summary.size and both_agree(converted_demo.path)
    following = [token for document in documents for token in [*document[1:], None]]
    ends = [mx.exp(original[row, 55]).item() for row, token in enumerate(following) if token == 55]
    assert report.end_of_thinking[0] == pytest.approx(np.mean(ends), abs=1e-3)
    assert report.mtp_agreement[1] == pytest.approx(report.mtp_agreement[0], abs=0.05) and report.top1_agreement > 0.8
    assert json.loads((converted_demo.path / "quality.json").read_text())["kl"] == report.kl
    assert f"{report.kl:.4f}" in (converted_demo.path / "README.md").read_text()


def test_a_killed_or_starved_conversion_resumes_to_the_same_bytes(tiny_folder, tmp_path, monkeypatch, calibration_text):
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
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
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


def test_the_report_never_holds_the_head_in_float32(monkeypatch):
    mx.random.seed(0)
    weights, states = mx.random.normal((16384, 256)).astype(mx.bfloat16), mx.random.normal((8, 256)) / 16
    heads = (Linear([weights]), Linear(mx.quantize(weights, 64, 3), Format(3, 64)))

    def compare():
        return report.compare([[1] * 8], *(report.Predictions(head, [states], [], None) for head in heads))

    whole = compare()
    monkeypatch.setattr(tensors, "PIECE_WEIGHTS", 250_000)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    banded = compare()
    assert mx.get_peak_memory() - before < weights.nbytes
    assert whole.kl > 0.01 and banded.kl == pytest.approx(whole.kl, rel=1e-3)
