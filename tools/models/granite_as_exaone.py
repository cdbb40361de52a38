"""Rewrites a trained MoE as an `exaone_moe` checkpoint: python -m tools.models.granite_as_exaone OUT

K-EXAONE has no small sibling, so IBM's Granite 3.1 1B-A400M (Apache-2.0) gives the converter and the engine trained
weights to work on. This needs torch, downloads 2.7 GB and writes 2.8 GB. `make granite` also converts the result.

Three identities make K-EXAONE's forward pass follow Granite's closely:
- Granite's scalar multipliers fold into the weights.
- RMSNorm is linear on inputs far below sqrt(eps), so shrinking queries and keys undoes QK-norm. The residual stream
  and eps are scaled up to leave room for that, beyond float16's range: run the result in bfloat16 or float32.
- Normalised sigmoids of very negative logits equal a softmax. So one direction, along which a router's input is nearly
  constant, is subtracted from every row of that router. The routers must then stay in float32.

The result has no global NoPE layers, 128-token window, dense first layer or MTP layer. Its shared experts are zero,
and it keeps Granite's tokenizer and chat template.
"""

import argparse
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

SOURCE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RESIDUAL_GAIN = 2.0**10
QK_SHRINK = 2.0**-10
ROUTER_OFFSET = 20.0  # how far every router logit is lowered
WINDOW = 4096  # every layer slides, as only those get RoPE, so the window is the whole context
PASSAGES, PASSAGE_CHARACTERS = 24, 1200  # of the text that the routers' directions are fitted on
RIDGE = 1e-2
FLOAT32_NAMES = ("mlp.gate.weight", "mlp.e_score_correction_bias")
UNCHANGED_SETTINGS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "num_experts_per_tok", "bos_token_id", "eos_token_id", "pad_token_id"),
)

Json = dict[str, Any]
Tensors = dict[str, Tensor]


class DirectionFit:
    """Fits, by ridge regression, the u for which u . x is closest to 1 over a module's outputs x."""

    def __init__(self, module: nn.Module, width: int) -> None:
        self.gram = torch.zeros(width, width, dtype=torch.float64)
        self.total = torch.zeros(width, dtype=torch.float64)
        module.register_forward_hook(self._add)

    def _add(self, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        rows = output[0].double()
        self.gram += rows.T @ rows
        self.total += rows.sum(0)

    def solve(self) -> Tensor:
        ridge = RIDGE * self.gram.diagonal().median() * torch.eye(len(self.gram))
        return torch.linalg.solve(self.gram + ridge, self.total).float()


@torch.no_grad()
def constant_directions(source: Path) -> list[Tensor]:
    """For each layer, the direction along which its router's input is nearly constant."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).model
    tokenizer = AutoTokenizer.from_pretrained(source)
    fits = [DirectionFit(layer.post_attention_layernorm, model.config.hidden_size) for layer in model.layers]
    # Code and prose that every Python has. It changes a little between versions, and so do the directions.
    text = inspect.getsource(inspect) + inspect.cleandoc(json.__doc__)
    for index, start in enumerate(range(0, len(text) - PASSAGE_CHARACTERS, len(text) // PASSAGES)):
        passage = text[start : start + PASSAGE_CHARACTERS]
        if index % 2:
            passage = tokenizer.apply_chat_template([{"role": "user", "content": passage}], tokenize=False)
        model(tokenizer(passage, return_tensors="pt").input_ids)
    return [fit.solve() for fit in fits]


def exaone_config(granite: Json) -> Json:
    layers = granite["num_hidden_layers"]
    return {key: granite[key] for key in UNCHANGED_SETTINGS} | {
        "architectures": ["ExaoneMoeForCausalLM"],
        "model_type": "exaone_moe",
        "dtype": "bfloat16",
        "head_dim": granite["hidden_size"] // granite["num_attention_heads"],
        "moe_intermediate_size": granite["intermediate_size"],
        "num_experts": granite["num_local_experts"],
        "num_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": granite["residual_multiplier"],
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "is_moe_layer": [True] * layers,
        "mlp_layer_types": ["sparse"] * layers,
        "layer_types": ["sliding_attention"] * layers,
        "sliding_window": WINDOW,
        "max_position_embeddings": WINDOW,
        "rms_norm_eps": granite["rms_norm_eps"] * RESIDUAL_GAIN**2,
        "rope_parameters": {"rope_type": "default", "rope_theta": granite["rope_theta"]},
        "tie_word_embeddings": False,
    }


def outside_layers(weights: Tensors, granite: Json) -> Tensors:
    embedding = weights["embed_tokens.weight"].float()
    return {
        "model.embed_tokens.weight": embedding * granite["embedding_multiplier"] * RESIDUAL_GAIN,
        "model.norm.weight": weights["norm.weight"],
        "lm_head.weight": embedding / granite["logits_scaling"],
    }


def attention(layer: Tensors, granite: Json) -> Tensors:
    config = exaone_config(granite)
    head_dim = config["head_dim"]
    undo_norm = config["rms_norm_eps"] ** 0.5 / QK_SHRINK
    query_gain = undo_norm * granite["attention_multiplier"] * head_dim**0.5
    into_residual = granite["residual_multiplier"] * RESIDUAL_GAIN
    return {
        "input_layernorm.weight": layer["input_layernorm.weight"],
        "self_attn.q_proj.weight": layer["self_attn.q_proj.weight"].float() * QK_SHRINK,
        "self_attn.k_proj.weight": layer["self_attn.k_proj.weight"].float() * QK_SHRINK,
        "self_attn.v_proj.weight": layer["self_attn.v_proj.weight"],
        "self_attn.o_proj.weight": layer["self_attn.o_proj.weight"].float() * into_residual,
        "self_attn.q_norm.weight": torch.full((head_dim,), query_gain),
        "self_attn.k_norm.weight": torch.full((head_dim,), undo_norm),
    }


def moe(layer: Tensors, direction: Tensor) -> Tensors:
    router = layer["block_sparse_moe.router.layer.weight"].float()
    gates, ups = layer["block_sparse_moe.input_linear.weight"].chunk(2, dim=1)
    downs = layer["block_sparse_moe.output_linear.weight"].float() * RESIDUAL_GAIN
    tensors = {
        "post_attention_layernorm.weight": layer["post_attention_layernorm.weight"],
        "mlp.gate.weight": router - ROUTER_OFFSET * direction,
        "mlp.e_score_correction_bias": torch.zeros(len(router)),
    }
    for name, stack in (("gate_proj", gates), ("up_proj", ups), ("down_proj", downs)):
        tensors[f"mlp.shared_experts.{name}.weight"] = torch.zeros_like(stack[0])
        for expert, matrix in enumerate(stack):
            tensors[f"mlp.experts.{expert}.{name}.weight"] = matrix
    return tensors


def read(source: Path, prefix: str) -> Tensors:
    """Granite's tensors whose names begin with `prefix`, by the rest of their names."""
    with safe_open(source / "model.safetensors", "pt") as file:
        names = file.keys()
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}


def shards(source: Path, granite: Json) -> Iterator[Tensors]:
    """A layer at a time, so that the rewritten model is never all in memory."""
    for index, direction in enumerate(constant_directions(source)):
        prefix = f"model.layers.{index}."
        layer = read(source, prefix)
        tensors = attention(layer, granite) | moe(layer, direction)
        yield {prefix + name: tensor for name, tensor in tensors.items()}
    yield outside_layers(read(source, "model."), granite)


def rewrite(source: Path, out: Path) -> None:
    granite = json.loads((source / "config.json").read_bytes())
    shard_count = granite["num_hidden_layers"] + 1
    weight_map, total_size = {}, 0
    out.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(shards(source, granite), 1):
        file = f"model-{number:05}-of-{shard_count:05}.safetensors"
        for name, tensor in shard.items():
            dtype = torch.float32 if name.endswith(FLOAT32_NAMES) else torch.bfloat16
            shard[name] = tensor.to(dtype, copy=True)  # safetensors refuses views of one stack
            weight_map[name] = file
            total_size += shard[name].nbytes
        save_file(shard, out / file, {"format": "pt"})
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    AutoTokenizer.from_pretrained(source).save_pretrained(out)
    # The config comes last, so a folder that has one is whole.
    (out / "config.json").write_text(json.dumps(exaone_config(granite), indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder")
    out = parser.parse_args().out
    if out.exists():
        parser.error(f"{out} already exists")
    rewrite(Path(snapshot_download(SOURCE, allow_patterns=["*.json", "*.safetensors", "*.txt"])), out)


if __name__ == "__main__":
    main()
