"""The scale model: K-EXAONE-236B at 1/16 width, with random weights whose MTP layer is right as often as we choose.

Attention and experts add little to the residual stream, so the next token depends mostly on the
last one. `mtp.fc` passes that token's embedding through with noise, and the noise sets the
acceptance. The engine runs its real MTP path and knows nothing of this.
"""

import json
import math
import shutil
from pathlib import Path

import mlx.core as mx

from ..checkpoint.files import DEMO, MTP_FILE
from ..config import Config, Json
from ..model.synthetic import REAL_WIDTH, raw_config
from ..quantize.conversion import convert
from ..quantize.plan import Unit, block_units, mtp_units

BRANCH_GAIN = 0.01
LOGIT_SPREAD = 3.0
CONTROL_TOKENS = 107
NOISE = {"0.8": 0.105, "0.6": 0.275, "0.2": 0.95, "copy": 1.4}
SCALE_WIDTH = dict(zip(REAL_WIDTH, (384, 8, 1, 64, 128, 1152, 9600), strict=True))


def _block(config: Config, path: str, units: list[Unit]) -> dict[str, mx.array]:
    tensors = {f"{path}.{name}_layernorm.weight": mx.ones(config.hidden_size) for name in ("input", "post_attention")}
    tensors |= {f"{path}.self_attn.{name}_norm.weight": mx.ones(config.head_dim) for name in "qk"}
    for unit in units:
        bound = math.sqrt(3 / unit.columns) * (BRANCH_GAIN if unit.name.endswith(("o_proj", "down_proj")) else 1)
        for name, rows in zip(unit.paths, unit.rows, strict=True):
            tensors[f"{name}.weight"] = mx.random.uniform(
                -bound, bound, (unit.stack,) * bool(unit.stack) + (rows, unit.columns)
            )
        if unit.stack:
            tensors[f"{path}.mlp.gate.weight"] = (
                mx.random.normal((unit.stack, config.hidden_size)) / config.hidden_size**0.5
            )
            tensors[f"{path}.mlp.gate.e_score_correction_bias"] = mx.zeros(unit.stack)
    return tensors


def build(root: Path, layers: int, variants: set[str], width: Json = SCALE_WIDTH) -> None:
    """One folder for each variant. They share the trunk's files, and one that exists is kept."""
    raw = raw_config(width, layers)
    config, trunk = Config.parse(raw), root / "trunk"
    hidden, vocabulary = config.hidden_size, config.vocab_size
    if not (trunk / "config.json").exists():
        mx.random.seed(0)
        trunk.mkdir(parents=True, exist_ok=True)
        for i, spec in enumerate(config.layers):
            path = f"model.layers.{i}"
            mx.save_safetensors(trunk / f"model-{i}.safetensors", _block(config, path, block_units(config, spec, path)))
        for name in ("tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
            shutil.copyfile(DEMO / name, trunk / name)
        tokenizer = json.loads((DEMO / "tokenizer.json").read_bytes())
        tokenizer["model"]["vocab"] |= {f"Ġw{id}": id for id in range(len(tokenizer["model"]["vocab"]), vocabulary)}
        (trunk / "tokenizer.json").write_text(json.dumps(tokenizer))
        (trunk / "config.json").write_text(json.dumps(raw))

    for variant in NOISE.keys() & (variants | ({"0.6"} if "4-bit" in variants else set())):
        folder = root / variant
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(trunk, folder, copy_function=lambda source, target: Path(target).hardlink_to(source))
        mx.random.seed(1)
        embedding, head = mx.random.normal((2, vocabulary, hidden))
        # In the copying variant, token t is nearly always followed by t + 1.
        head = mx.roll(embedding, 1, axis=0) * 17 / hidden if variant == "copy" else head * LOGIT_SPREAD / hidden**0.5
        head[:CONTROL_TOKENS] = 0  # so that replies all but never end early
        tables = {"model.embed_tokens.weight": embedding, "lm_head.weight": head, "model.norm.weight": mx.ones(hidden)}
        mx.save_safetensors(folder / "model-tables.safetensors", tables)
        mtp = _block(config, "mtp.layers.0", mtp_units(config)[1:])
        mtp |= {
            f"mtp.{name}.weight": mx.ones(hidden) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        noise = mx.random.normal((hidden, 2 * hidden)) * NOISE[variant] / (2 * hidden) ** 0.5
        mx.save_safetensors(folder / MTP_FILE, mtp | {"mtp.fc.weight": mx.eye(hidden, 2 * hidden) + noise})
    if "4-bit" in variants:
        shutil.rmtree(root / "4-bit", ignore_errors=True)
        convert(root / "0.6", root / "4-bit", q_bits=4, calibration=False)
    mx.clear_cache()
