"""The scale model: K-EXAONE-236B at 1/16 width, with random weights whose MTP layer is right as often as we choose.

Attention and experts add little to the residual stream, so the next token depends mostly on the
last one. `mtp.fc` passes that token's embedding through with noise, and the noise sets the
acceptance. The engine runs its real MTP path and knows nothing of this.
"""

import json
import math
import shutil
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
from tokenizers import Tokenizer, pre_tokenizers, trainers

from ..checkpoint.files import DEMO, MTP_FILE
from ..checkpoint.writer import atomic, output_config, write_file
from ..config import Config, Json
from ..converter.conversion import convert
from ..converter.plan import Unit, all_units, block_units, mtp_units
from ..model.linear import Format, Linear
from ..model.synthetic import RandomWeights, default_format, raw_config

BRANCH_GAIN = 0.01
LOGIT_SPREAD = 3.0
COPY_LOGIT = 17  # of the next token, in the copying variant
CONTROL_TOKENS = 107
NOISE = {"0.8": 0.105, "0.6": 0.275, "0.2": 0.95, "copy": 1.4}  # by variant; a number is its acceptance
QUANTIZED = " quantized"  # after a variant's name: in bfloat16, and a default conversion's formats
FC_FORMAT = Format(8, 64)  # fewer bits would add to the noise that sets the acceptance
SCALE_WIDTH = {
    "hidden_size": 384,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "moe_intermediate_size": 128,
    "intermediate_size": 1152,
    "vocab_size": 9600,
}
# For streaming. Each read costs the same Python time, and the scale model's experts are 44 times too small to hide it.
QUARTER_WIDTH = SCALE_WIDTH | {"hidden_size": 1536, "moe_intermediate_size": 512}
QUARTER_WIDTH_LAYERS = 3
# For an agent's task, whose hundreds of thousands of tokens a CPU has to prefill.
NARROW_WIDTH = {
    "hidden_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "moe_intermediate_size": 16,
    "intermediate_size": 32,
    "vocab_size": 32768,
}
NARROW_LAYERS = 4

Tensors = dict[str, mx.array]


def build(root: Path, layers: int, variants: set[str], width: Json = SCALE_WIDTH) -> None:
    """Writes one folder for each variant. Variants share their layers' files, which are kept from an earlier run."""
    raw = raw_config(width, layers)
    for variant in variants - {"4-bit"}:
        _build_variant(root, raw, variant)
    if "4-bit" in variants:
        _build_variant(root, raw, "0.6")
        shutil.rmtree(root / "4-bit", ignore_errors=True)
        convert(root / "0.6", root / "4-bit", q_bits=4, calibration=False)
    mx.clear_cache()


def _build_variant(root: Path, raw: Json, variant: str) -> None:
    config, kind = Config.parse(raw), variant.removesuffix(QUANTIZED)
    quantized = kind != variant
    trunk, folder = root / f"trunk{QUANTIZED if quantized else ''}", root / variant
    if not (trunk / "config.json").exists():
        _build_trunk(trunk, raw, quantized)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(trunk, folder, copy_function=lambda source, target: Path(target).hardlink_to(source))

    mx.random.seed(1)
    hidden, dtype = config.hidden_size, mx.bfloat16 if quantized else mx.float32

    def matrix(path: str, weight: mx.array, format: Format) -> Tensors:
        if not quantized:
            return {f"{path}.weight": weight}
        return Linear(mx.quantize(weight.astype(dtype), **format._asdict())).tensors(path)

    embedding, head = mx.random.normal((2, config.vocab_size, hidden))
    if kind == "copy":  # token t is nearly always followed by t + 1
        head = mx.roll(embedding, 1, axis=0) * COPY_LOGIT / hidden
    else:
        head = head * LOGIT_SPREAD / hidden**0.5
    head[:CONTROL_TOKENS] = 0  # so that replies all but never end early
    tables = {"model.norm.weight": mx.ones(hidden, dtype)}
    for path, table in (("model.embed_tokens", embedding), ("lm_head", head)):
        tables |= matrix(path, table, default_format(path))
    _save(folder / "model-tables.safetensors", tables)

    _, *units = mtp_units(config)
    mtp = _block(config, "mtp.layers.0", units, quantized, seed=len(config.layers))
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        mtp[f"mtp.{name}.weight"] = mx.ones(hidden, dtype)
    noise = mx.random.normal((hidden, 2 * hidden)) * NOISE[kind] / (2 * hidden) ** 0.5
    mtp |= matrix("mtp.fc", mx.eye(hidden, 2 * hidden) + noise, FC_FORMAT)
    _save(folder / MTP_FILE, mtp)


def _build_trunk(trunk: Path, raw: Json, quantized: bool) -> None:
    config = Config.parse(raw)
    mx.random.seed(0)
    trunk.mkdir(parents=True, exist_ok=True)
    for i, spec in enumerate(config.layers):
        path = f"model.layers.{i}"
        tensors = _block(config, path, block_units(config, spec, path), quantized, seed=i)
        _save(trunk / f"model-{i}.safetensors", tensors)

    write_tokenizer(trunk, config.vocab_size)
    if quantized:
        formats = {path: default_format(path) for unit in all_units(config, mtp=False) for path in unit.paths}
        raw = output_config(raw, config, mx.bfloat16, formats)
    write_file(trunk / "config.json", raw)


def _save(path: Path, tensors: Tensors) -> None:
    with atomic(path) as file:
        mx.save_safetensors(file, tensors)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """The demo model's tokenizer and template, and made-up words for the ids that it lacks."""
    for name in ("tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        shutil.copyfile(DEMO / name, folder / name)
    tokenizer = json.loads((DEMO / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{id}": id for id in range(len(vocabulary), vocab_size)}
    write_file(folder / "tokenizer.json", json.dumps(tokenizer))


def build_narrow(root: Path) -> Path:
    folder = root / "0.6"
    build(root, NARROW_LAYERS, {folder.name}, NARROW_WIDTH)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [*topics.values(), *(file.read_text("utf-8") for file in modules)]
    retrain_tokenizer(folder, NARROW_WIDTH["vocab_size"], texts)
    return folder


def retrain_tokenizer(folder: Path, vocab_size: int, texts: list[str]) -> None:
    """Gives the demo's tokenizer a larger vocabulary, so that a text has about as many tokens as with a real one."""
    path = folder / "tokenizer.json"
    demo = json.loads(path.read_bytes())
    added, vocabulary = demo["added_tokens"], demo["model"]["vocab"]
    last_added = max(token["id"] for token in added)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=sorted(vocabulary, key=vocabulary.get)[: last_added + 1],  # so control tokens keep their ids
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer = Tokenizer.from_str(json.dumps(demo | {"added_tokens": []}))
    tokenizer.train_from_iterator(texts, trainer)
    write_file(path, json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": added}))


def _block(config: Config, path: str, units: list[Unit], quantized: bool, seed: int) -> Tensors:
    hidden, dtype = config.hidden_size, mx.bfloat16 if quantized else mx.float32
    tensors = {f"{path}.{name}_layernorm.weight": mx.ones(hidden, dtype) for name in ("input", "post_attention")}
    tensors |= {f"{path}.self_attn.{name}_norm.weight": mx.ones(config.head_dim, dtype) for name in "qk"}
    codes = RandomWeights(dtype, branch_gain=BRANCH_GAIN, seed=seed)
    for unit in units:
        stack = [unit.stack] if unit.stack else []
        for name, rows in zip(unit.paths, unit.rows, strict=True):
            shape = (*stack, rows, unit.columns)
            matrix = codes.linear(name, *shape) if quantized else _float_matrix(name, shape)
            tensors |= matrix.tensors(name)
        if unit.stack:
            tensors[f"{path}.mlp.gate.weight"] = mx.random.normal((unit.stack, hidden)) / hidden**0.5
            tensors[f"{path}.mlp.gate.e_score_correction_bias"] = mx.zeros(unit.stack)
    return tensors


def _float_matrix(path: str, shape: tuple[int, ...]) -> Linear:
    gain = BRANCH_GAIN if path.endswith(("o_proj", "down_proj")) else 1
    bound = gain * math.sqrt(3 / shape[-1])
    return Linear([mx.random.uniform(-bound, bound, shape)])
