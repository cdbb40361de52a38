import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from exaone_mlx import CapacityError, CheckpointError, ExaoneError, InputError, load
from exaone_mlx.engine.speculate import mtp
from exaone_mlx.engine.speculate.costs import CostModel
from exaone_mlx.engine.speculate.mtp import PROBE_STEPS
from tools.models import checkpoints
from tools.models.checkpoints import TINY, fused, tensors_of, tokens

PROMPT = tokens(50)


@pytest.mark.parametrize("chunk", [2048, 13, 6, 1])
def test_logits_match_the_naive_model(tiny_folder, naive, chunk):
    with load(tiny_folder, prefill_step_size=chunk) as llm:
        assert np.abs(np.array(llm.logits(PROMPT)) - naive.logits(PROMPT)).max() < 1e-4


def test_projections_in_different_formats_give_mlx_lms_logits(tiny_folder, tmp_path):
    def format_of(path, module):
        return path.endswith("_proj") and {"bits": 4 if path.endswith(("k_proj", "up_proj")) else 8, "group_size": 32}

    mlx_lm.convert(str(tiny_folder), str(tmp_path / "mixed"), True, 32, dtype="float32", quant_predicate=format_of)
    theirs = mlx_lm.load(str(tmp_path / "mixed"))[0](mx.array([PROMPT]))[0]
    with load(tmp_path / "mixed") as llm:
        assert mx.abs(llm.logits(PROMPT) - theirs).max() < 1e-4


@pytest.mark.parametrize("arrange", [dict, fused])
def test_layers_may_straddle_shards_and_experts_may_be_fused(tiny_folder, tiny, tmp_path, arrange):
    with load(checkpoints.write(tmp_path, tensors=arrange(tensors_of(tiny_folder)), shards=3)) as llm:
        assert mx.array_equal(llm.logits(PROMPT), tiny.logits(PROMPT))


@pytest.mark.parametrize("keep", [None, 0, 5, 100, -10])
def test_a_missing_or_truncated_shard_is_named(tmp_path, keep):
    shard = checkpoints.write(tmp_path, shards=3) / "model-2.safetensors"
    shard.unlink() if keep is None else shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match="model-2.safetensors"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if "layers.2." not in k}, "lacks model.layers.2"),
        (lambda t: {k: v for k, v in t.items() if "experts.3." not in k}, "lacks expert 3"),
        (lambda t: {k: v for k, v in t.items() if k != "mtp.norm.weight"}, "no place for"),
        (lambda t: t | {"model.layers.0.self_attn.q_proj.bias": t["model.norm.weight"]}, "q_proj.bias"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"][:100]}, "lm_head.weight has shape"),
    ],
)
def test_loading_is_strict(tiny_folder, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        load(checkpoints.write(tmp_path, tensors=change(tensors_of(tiny_folder))))


@pytest.mark.parametrize("zeroed", [True, False])
@pytest.mark.parametrize("depth", [3, "auto"])
def test_without_usable_mtp_weights_the_text_is_right_and_there_is_one_notice(
    tiny_folder, naive, tmp_path, caplog, zeroed, depth
):
    tensors = {
        k: v * (not k.startswith("mtp."))
        for k, v in tensors_of(tiny_folder).items()
        if zeroed or not k.startswith("mtp.")
    }
    with load(checkpoints.write(tmp_path, tensors=tensors)) as llm:
        for _ in range(2):
            result = llm.generate(PROMPT, max_tokens=8, seed=1, top_p=1, num_draft_tokens=depth)
            assert (result.tokens, result.stats.drafted) == (naive.generate(PROMPT, 8, seed=1), 0)
    assert ["MTP" in record.message for record in caplog.records] == [True]


def test_a_useless_drafter_is_given_up_with_one_notice(tiny_folder, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(CostModel, "observe", lambda *_: None)  # so that this machine's timing plays no part
    monkeypatch.setattr(mtp, "HOPELESS_MISSES", 16)
    tensors = tensors_of(tiny_folder)
    tensors["mtp.norm.weight"] *= -1
    with load(checkpoints.write(tmp_path, tensors=tensors)) as llm:
        llm.generate(PROMPT, max_tokens=17 * PROBE_STEPS + 20, seed=1, temperature=0.7, ignore_eos=True)
        assert llm.generate(PROMPT, max_tokens=100, seed=2, ignore_eos=True).stats.drafted < 15
    assert ["in a row" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_p": 0.95}, {"top_p": 0.3}, {"top_p": 1}])
def test_nan_is_an_error_and_not_a_token(tiny_folder, tmp_path, sampling):
    tensors = tensors_of(tiny_folder)
    tensors["model.embed_tokens.weight"][200] = np.nan
    with load(checkpoints.write(tmp_path, tensors=tensors)) as llm:
        with pytest.raises(ExaoneError, match="NaN"):
            llm.generate([200], max_tokens=3, **sampling)
        assert len(llm.generate([201], max_tokens=3, temperature=0).tokens) == 3


def test_json_with_a_bom_and_crlf(tiny_folder, tiny, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    for file in (*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    messages = [{"role": "user", "content": "hi"}]
    with load(tmp_path) as llm:
        assert llm.chat(messages, max_tokens=4, seed=1).tokens == tiny.chat(messages, max_tokens=4, seed=1).tokens


def test_fusing_does_not_double_memory(tmp_path):
    layers = {"num_hidden_layers": 16, "mlp_layer_types": ["sparse"] * 16, "is_moe_layer": None, "layer_types": None}
    checkpoints.write(tmp_path, json.loads(json.dumps(TINY | layers | {"moe_intermediate_size": 256})))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with load(tmp_path):
        assert mx.get_peak_memory() - before < 1.25 * (tmp_path / "model.safetensors").stat().st_size


def test_bad_settings_and_paths(tiny_folder):
    with pytest.raises(CapacityError, match=r"needs .*MiB.*limit is 2.0 MiB. Raise --memory-limit"):
        load(tiny_folder, memory_limit="2MB")
    with pytest.raises(InputError, match="unknown setting: kv_bit"):
        load(tiny_folder, kv_bit=8)
    with pytest.raises(CheckpointError, match="neither a folder"):
        load("./no/such/folder")
