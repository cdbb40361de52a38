"""LoRA adapters that mlx-lm trained, against mlx-lm running them."""

import json
import re
import shutil
import sys
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm import fuse, lora
from safetensors.numpy import load_file, save_file

from exaone_mlx import convert, load
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.checkpoint.loader import weight_bytes
from exaone_mlx.cli.main import main
from exaone_mlx.errors import CheckpointError, ExaoneError
from exaone_mlx.kernels import selection
from exaone_mlx.kernels.trial import Outcome, Timing
from exaone_mlx.machine import plan
from exaone_mlx.model.linear import Adapted, Linear, Pairs
from exaone_mlx.runtime import startup
from exaone_mlx.runtime.startup import Settings, outline_model
from tests.kernels import device
from tests.support.pools import streamed
from tests.support.processes import launch
from tools.models import checkpoints
from tools.models.checkpoints import TINY, tokens
from tools.rigs.servers import serving

PROMPT = tokens(40)
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
EVERYTHING = [
    *(f"self_attn.{part}_proj" for part in "qkvo"),
    *(
        f"{mlp}.{part}_proj"
        for mlp in ("mlp", "mlp.switch_mlp", "mlp.shared_experts")
        for part in ("gate", "up", "down")
    ),
    "model.embed_tokens",
    "lm_head",
]


@pytest.fixture(scope="module", autouse=True)
def uncompiled():
    """Each new graph costs a run of the C++ compiler on a CPU. One test turns compiling on again."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def train(model, folder, *flags, **options):
    (folder / "train.jsonl").write_text(json.dumps({"text": "The code word is walrus."}) + "\n")
    config = {"model": str(model), "data": str(folder), "adapter_path": str(folder / "adapter"), "train": True}
    config |= {"iters": 3, "batch_size": 1, "learning_rate": 1e-3}
    (folder / "lora.yaml").write_text(json.dumps(config | options))
    with mock.patch.object(sys, "argv", ["mlx_lm.lora", "--config", str(folder / "lora.yaml"), *flags]):
        lora.main()
    return folder / "adapter"


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    """On everything that mlx-lm can adapt."""
    parameters = {"rank": 3, "scale": 12.5, "dropout": 0.1, "keys": EVERYTHING}
    return train(tiny_folder, tmp_path_factory.mktemp("everything"), num_layers=-1, lora_parameters=parameters)


@pytest.fixture(scope="module")
def quantized(tiny_folder, tmp_path_factory):
    return convert(tiny_folder, tmp_path_factory.mktemp("quantized") / "out", q_bits=4, calibration=False).path


@pytest.fixture(scope="module")
def default_adapter(quantized, tmp_path_factory):
    """With mlx-lm's default rank, scale and keys, on the last two layers."""
    return train(quantized, tmp_path_factory.mktemp("default"), num_layers=2)


@pytest.fixture(scope="module")
def adapted(tiny_folder, adapter):
    with load(tiny_folder, adapter_path=adapter, prompt_cache_bytes=0) as llm:
        yield llm


def edited(adapter, folder, tensors=lambda tensors: tensors, **config):
    shutil.copytree(adapter, folder)
    save_file(tensors(load_file(folder / "adapters.safetensors")), folder / "adapters.safetensors")
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def only(*words):
    return lambda tensors: {name: value for name, value in tensors.items() if any(word in name for word in words)}


def their_logits(model, adapter, prompt=PROMPT, dtype=mx.float32):
    network, _ = mlx_lm.load(str(model), adapter_path=adapter and str(adapter))
    for _, module in network.named_modules():  # the adapter stays in float32, as mlx-lm keeps it
        for name in {"weight", "scales", "biases"} & module.keys():
            if mx.issubdtype(module[name].dtype, mx.floating):
                module[name] = module[name].astype(dtype)
    return np.array(network(mx.array([prompt]))[0].astype(mx.float32))


def our_logits(model, adapter, **settings):
    with load(model, adapter_path=adapter, **settings) as llm:
        return np.array(llm.logits(PROMPT))


def distance(one, other):
    return np.abs(np.array(one) - np.array(other)).max()


def test_logits_are_mlx_lms(tiny_folder, tiny, adapter, adapted):
    expected = their_logits(tiny_folder, adapter)
    assert distance(tiny.logits(PROMPT), expected) > 1
    assert distance(adapted.logits(PROMPT), expected) < 1e-4
    assert distance(adapted.logits(PROMPT[:1]), expected[:1]) < 1e-4  # too short for experts to be sorted


@pytest.mark.parametrize("slots", [2, 6])
def test_streamed_experts_get_their_own_terms(tiny_folder, adapter, adapted, slots):
    with streamed(tiny_folder, slots, adapter_path=adapter) as llm:
        assert llm.generate(PROMPT, **GREEDY).tokens == adapted.generate(PROMPT, **GREEDY).tokens
        for prompt in (tokens(70), *[PROMPT[:1]] * 12, *[PROMPT[:3]] * 12):  # until they are in the pool
            assert distance(llm.logits(prompt), adapted.logits(prompt)) < 1e-4


@pytest.mark.parametrize("parts", [("q_proj", "v_proj", "up_proj"), ("k_proj", "gate_proj")])
def test_some_of_the_projections_that_share_an_input(tiny_folder, adapter, tmp_path, parts):
    some = edited(adapter, tmp_path / "some", only(*parts))
    assert distance(our_logits(tiny_folder, some), their_logits(tiny_folder, some)) < 1e-4


def test_a_tied_head_has_the_embeddings_term(adapter, tmp_path):
    tensors = checkpoints.random_tensors(TINY, seed=0)
    tensors["model.embed_tokens.weight"] = tensors.pop("lm_head.weight")
    model = checkpoints.write(tmp_path / "tied", TINY | {"tie_word_embeddings": True}, tensors)
    embedding = edited(adapter, tmp_path / "embedding", only("embed_tokens"))
    assert distance(our_logits(model, embedding), their_logits(model, embedding)) < 1e-4


def test_a_quantized_base(quantized, default_adapter):
    exact = their_logits(quantized, default_adapter)
    assert distance(our_logits(quantized, default_adapter, dtype="float32"), exact) < 1e-4

    # Rounding sends a few tokens to other experts in either engine, so compare the typical error.
    def error(logits):
        return np.median(np.abs(logits - exact))

    ours = error(our_logits(quantized, default_adapter, dtype="bfloat16"))
    assert ours < 1.5 * error(their_logits(quantized, default_adapter, dtype=mx.bfloat16))
    assert ours < 0.2 * error(their_logits(quantized, None))


def test_compiled_passes_and_drafts_give_mlx_lms_tokens(tiny_folder, adapter):
    mx.enable_compile()
    try:
        with load(tiny_folder, adapter_path=adapter) as llm:
            plain = llm.generate(PROMPT, num_draft_tokens=0, **GREEDY)
            drafted = llm.generate(PROMPT, num_draft_tokens=2, **GREEDY)
    finally:
        mx.disable_compile()
    expected = their_logits(tiny_folder, adapter, PROMPT + plain.tokens[:-1])[len(PROMPT) - 1 :].argmax(axis=1)
    assert plain.tokens == drafted.tokens == expected.tolist()
    assert drafted.stats.drafted


def test_fused_kernels_keep_every_term(quantized, default_adapter, monkeypatch):
    """The experts' kernel has no LoRA term, so it may run only in the one sparse layer that is not adapted."""
    short = PROMPT[:3]
    expected = their_logits(quantized, default_adapter, short)
    device.emulate(monkeypatch)
    won = Outcome([Timing(len(short), stock=2.0, challenger=1.0)])
    monkeypatch.setattr(selection, "judge", lambda model: {"experts": won})
    launches = device.count_launches(monkeypatch)
    with load(quantized, adapter_path=default_adapter, dtype="float32") as llm:
        assert distance(llm.logits(short), expected) < 1e-4
    assert launches == {"gate_up": 1, "down": 1}


def test_the_draft_heads_shortlist_has_the_heads_term(tiny_folder, adapter, monkeypatch):
    monkeypatch.setattr(plan, "DRAFT_VOCABULARY", 512)
    with load(tiny_folder, adapter_path=adapter) as llm:
        llm.generate(PROMPT, max_tokens=30, num_draft_tokens=1, seed=1, ignore_eos=True)
        engine = llm.worker.engine
        state = mx.ones((1, TINY["hidden_size"]))
        drafted, whole = np.array(engine.speculator.drafters[0]._head(state)), np.array(engine.model.head(state))
    listed = np.isfinite(drafted)
    assert listed.sum() == 512 and distance(drafted[listed], whole[listed]) < 1e-4


def test_terms_follow_the_expert_when_its_weights_are_in_a_slot():
    rng = np.random.default_rng(0)
    stack, a, b, x = (rng.standard_normal(shape, np.float32) for shape in [(5, 6, 4), (5, 2, 4), (5, 6, 2), (3, 1, 4)])
    pool = Adapted(Linear([mx.array(stack[[4, 1]])]), Linear([mx.array(a)]), Linear([mx.array(b)]))
    experts = [4, 4, 1]
    pairs = Pairs(mx.array(experts), is_sorted=True, slots=mx.array([0, 0, 1]))
    assert distance(pool.gather(mx.array(x), pairs), x @ (stack + b @ a)[experts].swapaxes(1, 2)) < 1e-4


def test_the_memory_plan_counts_it(tiny_folder, adapter, adapted):
    plain, planned = (outline_model(Folder(tiny_folder), Settings(adapter_path=path)).plan for path in (None, adapter))
    stored = sum(tensor.nbytes for tensor in load_file(adapter / "adapters.safetensors").values())
    assert planned.weights == weight_bytes(adapted.worker.engine.model) >= plain.weights + stored
    assert planned.layer_activations(1) > plain.layer_activations(1)


def test_caches_on_disk_are_kept_apart(tiny_folder, adapter, tmp_path):
    def cached_tokens(path):
        with load(tiny_folder, adapter_path=path, prompt_cache_dir=tmp_path / "cache") as llm:
            return llm.generate(PROMPT, max_tokens=1).stats.cached_tokens

    parameters = json.loads((adapter / "adapter_config.json").read_text())["lora_parameters"]
    rescaled = edited(adapter, tmp_path / "rescaled", lora_parameters=parameters | {"scale": 1})
    copy = edited(adapter, tmp_path / "copy")
    assert [cached_tokens(path) for path in (None, copy, rescaled)] == [0, 0, 0]
    moved = copy.rename(tmp_path / "moved")
    assert [cached_tokens(path) for path in (None, moved)] == [len(PROMPT) - 1] * 2

    file = moved / "adapters.safetensors"  # trained further, in place
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)
    assert cached_tokens(moved) == 0


def test_training_on_the_second_generation_is_refused(second_folder, tmp_path):
    model = convert(second_folder, tmp_path / "out", q_bits=4, calibration=False).path
    with pytest.raises(ExaoneError, match="cannot train"):
        train(model, tmp_path, "--trust-remote-code", num_layers=2)


def test_a_checkpoint_of_training_runs_when_it_is_named(tiny_folder, tmp_path):
    folder = train(tiny_folder, tmp_path, num_layers=1, save_every=1)
    first = folder / "0000001_adapters.safetensors"
    as_final = edited(folder, tmp_path / "first", lambda _: load_file(first))
    logits = our_logits(tiny_folder, first)
    assert distance(logits, their_logits(tiny_folder, as_final)) < 1e-4
    assert distance(logits, our_logits(tiny_folder, folder)) > 0.01
    with pytest.raises(CheckpointError, match="has no 0000009_adapters.safetensors"):
        load(tiny_folder, adapter_path=folder / "0000009_adapters.safetensors")


def test_the_advice_for_a_dora_adapter_keeps_its_effect(quantized, tmp_path):
    parameters = {"rank": 8, "scale": 20.0, "dropout": 0.0, "keys": EVERYTHING[:4]}
    dora = train(
        quantized, tmp_path, fine_tune_type="dora", learning_rate=1e-4, lora_parameters=parameters, num_layers=4
    )
    with pytest.raises(CheckpointError) as refusal:
        load(quantized, adapter_path=dora)
    fusing, converting = (command.split() for command in re.findall("`(.+?)`", str(refusal.value)))
    fused, out = str(tmp_path / "fused"), str(tmp_path / "out")
    paths = ["--model", str(quantized), "--adapter-path", str(dora), "--save-path", fused]
    with mock.patch.object(sys, "argv", fusing + paths):
        fuse.main()
    main([*converting[1:], "--hf-path", fused, "--mlx-path", out, "--no-calibration"])

    expected = their_logits(quantized, dora)
    effect = np.median(np.abs(expected - their_logits(quantized, None)))
    assert np.median(np.abs(our_logits(out, None) - expected)) < 0.2 * effect


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


QUERY = "model.layers.3.self_attn.q_proj"
FAULTS = {
    "a DoRA adapter.*mlx_lm.fuse": {"fine_tune_type": "dora"},
    "a full fine-tune": {"fine_tune_type": "full", "lora_parameters": None},
    "a PEFT adapter": {"peft_type": "LORA"},
    "scale must be a number": {"lora_parameters": {"rank": 3, "alpha": 16}},
    "another model.*at rank 4": {"lora_parameters": {"rank": 4, "scale": 1}},
    "another model.*layer 0 is not among the last 3": {"num_layers": 3},
    "another model.*no model.layers.9": {"tensors": renamed("layers.3", "layers.9")},
    "another model.*no model.layers.3.mlp.gate ": {"tensors": renamed("3.self_attn.q_proj", "3.mlp.gate")},
    f"another model: {QUERY} is": {"tensors": changed(f"{QUERY}.lora_a", lambda a: a[:32])},
    "lacks .*lora_b": {"tensors": only("lora_a")},
    "holds no tensors": {"tensors": only()},
    "not a LoRA factor": {"tensors": changed(f"{QUERY}.m", lambda _: np.ones(4, np.float32))},
    f"NaN or infinite values in {QUERY}": {"tensors": changed(f"{QUERY}.lora_b", lambda b: b * np.nan)},
}


@pytest.fixture
def unreadable_weights(monkeypatch):
    monkeypatch.setattr(mx, "load", lambda *_, **__: pytest.fail("the model's weights were read"))


@pytest.mark.parametrize("message", FAULTS)
def test_refused_before_the_weights_are_read(tiny_folder, adapter, tmp_path, unreadable_weights, message):
    with pytest.raises(CheckpointError, match=message):
        load(tiny_folder, adapter_path=edited(adapter, tmp_path / "bad", **FAULTS[message]))


def test_damaged_and_missing_files(tiny_folder, adapter, tmp_path, unreadable_weights):
    def refused(message):
        with pytest.raises(CheckpointError, match=message):
            load(tiny_folder, adapter_path=folder)

    folder = tmp_path / "bad"
    refused("is not a folder")
    file = edited(adapter, folder) / "adapters.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    refused("truncated or damaged")
    file.unlink()
    refused("has no adapters.safetensors")
    (folder / "adapter_config.json").write_text("{")
    refused("not valid JSON")


def test_an_adapter_that_is_saved_anew_during_the_load(tiny_folder, adapter, tmp_path, monkeypatch):
    folder = edited(adapter, tmp_path / "training")
    save_again = (folder / "adapters.safetensors").touch
    monkeypatch.setattr(startup.memory, "require_room", lambda *_, **__: save_again())
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        load(tiny_folder, adapter_path=folder)


@pytest.mark.parametrize("module", [("exaone_mlx", "serve"), ("exaone_mlx.mlx_lm_server",)])
def test_servers(tiny_folder, tiny, adapter, adapted, module):
    body = {"prompt": "The code word is", "max_tokens": 6, "temperature": 0}
    expected = adapted.generate(**body).text
    assert expected != tiny.generate(**body).text
    with serving("--model", tiny_folder, "--adapter-path", adapter, module=module, MLX_DISABLE_COMPILE="1") as server:
        for named in ({}, {"adapters": f"{adapter}/"}):
            assert server.call("/v1/completions", body | named)[1]["choices"][0]["text"] == expected
        for other in ("another", "", 1):
            status, reply = server.call("/v1/completions", body | {"adapters": other})
            assert status == 400 and "--adapter-path" in str(reply)


TWO_RANKS = """
import os, sys, numpy
from exaone_mlx import load
from exaone_mlx.errors import CheckpointError
from tools.models.checkpoints import tokens
model, output, adapter, other, copy = sys.argv[1:]
rank = int(os.environ["MLX_RANK"])
for second in (None, other, copy):
    try:
        with load(model, adapter_path=[adapter, second][rank]) as llm:
            numpy.save(output, llm.logits(tokens(40)))
    except CheckpointError as error:
        print(error, flush=True)
"""


def test_two_ranks(tiny_folder, adapter, adapted, tmp_path):
    program, output = tmp_path / "program.py", tmp_path / "logits.npy"
    program.write_text(TWO_RANKS)
    other, copy = edited(adapter, tmp_path / "other", only("q_proj")), shutil.copytree(adapter, tmp_path / "copy")
    done = launch(2, program, tiny_folder, output, adapter, other, copy)
    assert done.stdout.count("have different adapters") == 4  # twice on each rank
    assert distance(np.load(output), adapted.logits(PROMPT)) < 1e-4
