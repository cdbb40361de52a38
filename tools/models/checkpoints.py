"""Small checkpoints with random weights, in the Hub's layout."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from exaone_mlx.checkpoint.files import DEMO

WINDOW = 16
SHORT_CONTEXT = 512
TINY = json.loads((DEMO / "config.json").read_text()) | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": WINDOW,
    "max_position_embeddings": 4096,
}
# K-EXAONE 2.0's shape: a global first layer, two window sizes, two dense layers, clamps and a sliding MTP layer.
SECOND = {
    key: value for key, value in TINY.items() if key not in ("is_moe_layer", "sliding_window", "sliding_window_pattern")
} | {
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 128,
    "layer_types": ["full_attention", *["sliding_attention"] * 3, "full_attention"],
    "sliding_windows": [0, 24, 8, 8, 0],
    "mlp_layer_types": ["dense"] * 2 + ["sparse"] * 3,
    "swiglu_limits": [0, 0, 0, 0.5, 0.5],
    "mtp_sliding_windows": [8],
}
XML_CALL = """{{- "<tool_call>\\n<function=" ~ function.name ~ ">\\n" }}
      {%- for name, value in function.arguments.items() -%}
        {{ "<parameter=" ~ name ~ ">\\n" ~ (value if value is string else value | tojson) ~ "\\n</parameter>\\n" }}
      {%- endfor -%}
      {{ "</function>\\n</tool_call>" }}"""
GAINS = {"down_proj": 0.2, "o_proj": 0.5, "lm_head": 2.5, "fc": 0.2}


def tensor_shapes(config):
    """The name and shape of every tensor in a checkpoint of LG's."""
    shapes, hidden, width = {}, config["hidden_size"], config["head_dim"]

    def weight(name, *shape):
        shapes[f"{name}.weight"] = shape

    def mlp(name, inner):
        weight(f"{name}.gate_proj", inner, hidden)
        weight(f"{name}.up_proj", inner, hidden)
        weight(f"{name}.down_proj", hidden, inner)

    def block(name, kind):
        for part in ("input", "post_attention"):
            weight(f"{name}.{part}_layernorm", hidden)
        for part, heads in zip("qkv", ("attention", "key_value", "key_value")):
            weight(f"{name}.self_attn.{part}_proj", config[f"num_{heads}_heads"] * width, hidden)
        for part in "qk":
            weight(f"{name}.self_attn.{part}_norm", width)
        weight(f"{name}.self_attn.o_proj", hidden, config["num_attention_heads"] * width)
        if kind == "dense":
            return mlp(f"{name}.mlp", config["intermediate_size"])
        weight(f"{name}.mlp.gate", config["num_experts"], hidden)
        shapes[f"{name}.mlp.e_score_correction_bias"] = (config["num_experts"],)
        for expert in ["shared_experts", *(f"experts.{e}" for e in range(config["num_experts"]))]:
            mlp(f"{name}.mlp.{expert}", config["moe_intermediate_size"])

    weight("model.embed_tokens", config["vocab_size"], hidden)
    weight("lm_head", config["vocab_size"], hidden)
    for i, kind in enumerate(config["mlp_layer_types"]):
        block(f"model.layers.{i}", kind)
    block("mtp.layers.0", "dense")
    for name in ("model.norm", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"):
        weight(name, hidden)
    weight("mtp.fc", hidden, 2 * hidden)
    return shapes


def random_tensors(config, seed):
    rng, tensors, hidden = np.random.default_rng(seed), {}, config["hidden_size"]
    gains = GAINS | {"embed_tokens": hidden**0.5}
    for name, shape in tensor_shapes(config).items():
        if name.endswith("bias"):
            tensors[name] = rng.normal(0, 0.1, shape)
        elif "norm" in name:
            tensors[name] = rng.uniform(0.8, 1.2, shape)
        else:
            module = name.split(".")[-2]
            tensors[name] = rng.normal(0, gains.get(module, 1.0) / shape[1] ** 0.5, shape)
    # Mostly the embedding, so that drafts are often right and often wrong.
    tensors["mtp.fc.weight"] += np.eye(hidden, 2 * hidden)
    return {name: value.astype(np.float32) for name, value in tensors.items()}


def write(folder, config=TINY, tensors=None, seed=0, shards=1):
    tensors = random_tensors(config, seed) if tensors is None else tensors
    shutil.copytree(DEMO, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = {
        name: f"model-{i % shards + 1}.safetensors" if shards > 1 else "model.safetensors"
        for i, name in enumerate(tensors)
    }
    if "swiglu_limits" in config:
        files |= {name: "model-mtp.safetensors" for name in tensors if name.startswith("mtp.")}
        (folder / "generation_config.json").write_text('{"eos_token_id": [2, 53]}')
        lines = (folder / "chat_template.jinja").read_text().split("\n")
        (folder / "chat_template.jinja").write_text(
            "\n".join(XML_CALL if '{"name"' in line else line for line in lines)
        )
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def tensors_of(folder):
    return {name: value for file in sorted(folder.glob("*.safetensors")) for name, value in load_file(file).items()}


def fused(tensors):
    """The tiny model's tensors, with its experts fused as transformers can save them."""
    result = {name: value for name, value in tensors.items() if ".experts." not in name}
    for stem in (f"model.layers.{i}.mlp.experts" for i in (1, 2, 3)):
        gate, up, down = (
            np.stack([tensors[f"{stem}.{e}.{n}_proj.weight"] for e in range(8)]) for n in ("gate", "up", "down")
        )
        result |= {f"{stem}.gate_up_proj": np.concatenate([gate, up], 1), f"{stem}.down_proj": down}
    return result


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(110, 2048, count).tolist()
