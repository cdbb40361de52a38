"""Has llama.cpp quantize a checkpoint, and reads the weights back, so that one model can run them beside ours.

It needs llama-imatrix and llama-quantize on the PATH, and the `gguf` package. It is written for the model that the
manual's figures are for: every layer is sparse and has RoPE, and its routing is in effect a softmax.
"""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

ARCHITECTURE = "exaone-moe"
TABLES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
IN_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.switch_mlp.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
}


def tensor_names(layers: int) -> dict[str, str]:
    """From mlx-lm's to llama.cpp's."""
    names = dict(TABLES)
    for layer in range(layers):
        names |= {f"model.layers.{layer}.{ours}": f"blk.{layer}.{theirs}" for ours, theirs in IN_LAYER.items()}
    return {f"{ours}.weight": f"{theirs}.weight" for ours, theirs in names.items()}


def magnitude(weights: mx.array) -> float:
    """A power of two. Some matrices of this model are too small for llama.cpp's float16 scales as they stand."""
    largest = mx.abs(weights.flatten()[:65536]).max().item()
    return 2.0 ** round(np.log2(largest)) if largest else 1.0


def write_gguf(model: nn.Module, source: Path, file: Path, normalised: bool) -> None:
    """With `normalised`, each matrix is divided by `magnitude`."""
    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(file, ARCHITECTURE)
    _describe_model(writer, config)
    _describe_tokenizer(writer, source)
    parameters = dict(tree_flatten(model.parameters()))
    for ours, theirs in tensor_names(config["num_hidden_layers"]).items():
        weights = parameters[ours]
        if weights.ndim == 1 or weights.dtype == mx.float32:
            writer.add_tensor(theirs, np.array(weights.astype(mx.float32)))
            continue
        if normalised:
            weights = weights / magnitude(weights)
        writer.add_tensor(theirs, np.array(weights.view(mx.uint8)), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_model(writer: gguf.GGUFWriter, config: dict) -> None:
    layers = config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(layers + 1)  # no layer is global
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_shared_count(config["num_shared_experts"])
    writer.add_expert_weights_scale(config["routed_scaling_factor"])
    writer.add_expert_weights_norm(True)
    # llama.cpp will not divide by a sum of sigmoids as small as this model's.
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)


def _describe_tokenizer(writer: gguf.GGUFWriter, source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)


def quantize(model: nn.Module, source: Path, recipe: str, calibration: str, scratch: Path) -> Path:
    """`recipe` is one of llama-quantize's, such as Q4_K_M. What is already in `scratch` is used again."""
    text, original, normalised = scratch / "text.txt", scratch / "original.gguf", scratch / "normalised.gguf"
    importance, quantized = scratch / "imatrix.gguf", scratch / f"{recipe}.gguf"
    if not importance.exists():
        text.write_text(calibration, encoding="utf-8")
        write_gguf(model, source, original, normalised=False)
        options = ["--parse-special", "--process-output", "--ctx-size", "512", "--threads", "1"]
        subprocess.run(
            ["llama-imatrix", "-m", original, "-f", text, "-o", importance, *options], stdout=sys.stderr, check=True
        )
        original.unlink()
    if not normalised.exists():
        write_gguf(model, source, normalised, normalised=True)
    if not quantized.exists():
        subprocess.run(
            ["llama-quantize", "--imatrix", importance, normalised, quantized, recipe, "1"],
            stdout=sys.stderr,
            check=True,
        )
    return quantized


class Quantized:
    """A file that `quantize` made."""

    def __init__(self, file: Path, layers: int) -> None:
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        self.tensors = {ours: tensors[theirs] for ours, theirs in tensor_names(layers).items()}
        self.nbytes = sum(int(tensor.n_bytes) for tensor in tensors.values())

    def replace_weights(self, path: str, module: nn.Module) -> None:
        """`module` is the part of the original model at `path`."""
        for name, original in tree_flatten(module.parameters()):
            tensor = self.tensors.get(f"{path}.{name}")
            if tensor is None or tensor.tensor_type == gguf.GGMLQuantizationType.F32:
                continue
            weights = mx.array(gguf.dequantize(tensor.data, tensor.tensor_type)) * magnitude(original)
            module.update(tree_unflatten([(name, weights)]))
