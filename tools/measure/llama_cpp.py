"""Has llama.cpp quantize a checkpoint, and reads the weights back, so that one model can run them beside ours.

It needs llama-quantize on the PATH, and the `gguf` package. It is written for the model that the
manual's figures are for: every layer is sparse and has RoPE, and its shared experts are zero, so they are left out.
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

# llama.cpp's "exaone-moe" needs a global layer. For this model, Qwen's has the same tensors.
ARCHITECTURE = "qwen3moe"
TABLES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
IN_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.switch_mlp.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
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


def write_gguf(model: nn.Module, source: Path, file: Path) -> None:
    """Only to be quantized, not run: each matrix is divided by its `magnitude`."""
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
        weights = weights / magnitude(weights)
        writer.add_tensor(theirs, np.array(weights.view(mx.uint8)), raw_dtype=gguf.GGMLQuantizationType.BF16)
    _finish(writer)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_model(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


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


class Watched(nn.Module):
    """A matrix or a stack of experts, which adds up the squares of its inputs."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self._totals: list[np.ndarray] = []

    def __call__(self, x: mx.array, *experts: mx.array, **options: bool) -> mx.array:
        squares = np.array(mx.square(x)).reshape(-1, x.shape[-1])
        groups = [squares]
        if experts:  # their rows are sorted
            groups = np.split(squares, np.searchsorted(np.array(experts[0]), range(1, self.inner.num_experts)))
        self._totals += [np.array([rows.sum(axis=0) for rows in groups]), np.array([[len(rows)] for rows in groups])]
        return self.inner(x, *experts, **options)


class ImportanceMatrix:
    """What llama-imatrix records, taken from one pass of mlx-lm's model, which is far faster on a CPU."""

    def __init__(self, layers: int) -> None:
        self.names = tensor_names(layers)
        self.totals: dict[str, list[np.ndarray]] = {}  # sums of squares, and counts

    def watch(self, path: str, module: nn.Module) -> None:
        for name, inner in module.named_modules():
            theirs = self.names.get(f"{path}.{name}.weight")
            if theirs and name.endswith("_proj"):
                watched = Watched(inner)
                self.totals[theirs] = watched._totals
                module.update_modules(tree_unflatten([(name, watched)]))

    def write(self, file: Path, texts: mx.array, head_inputs: mx.array) -> None:
        writer = gguf.GGUFWriter(file, "imatrix")
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["exaone-mlx"])
        writer.add_uint32("imatrix.chunk_count", texts.shape[0])
        writer.add_uint32("imatrix.chunk_size", texts.shape[1])
        head = [np.array(mx.square(head_inputs).sum(axis=(0, 1)))[None], np.array([[texts.size]])]
        for name, (sums, counts) in (self.totals | {"output.weight": head}).items():
            writer.add_tensor(f"{name}.in_sum2", sums.astype(np.float32))
            writer.add_tensor(f"{name}.counts", counts.astype(np.float32))
        _finish(writer)


def quantize(original: Path, importance: Path, recipe: str, quantized: Path) -> None:
    """`recipe` is one of llama-quantize's, such as Q4_K_M."""
    command = ["llama-quantize", "--imatrix", importance, original, quantized, recipe]
    subprocess.run(command, stdout=sys.stderr, check=True)


class Quantized:
    """A file that `quantize` made."""

    def __init__(self, file: Path, layers: int) -> None:
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        self.tensors = {ours: tensors[theirs] for ours, theirs in tensor_names(layers).items()}
        nbytes = sum(int(tensor.n_bytes) for tensor in tensors.values())
        self.bits_per_weight = 8 * nbytes / sum(int(tensor.n_elements) for tensor in tensors.values())

    def replace_weights(self, path: str, module: nn.Module) -> None:
        """`module` is the part of the original model at `path`."""
        for name, original in tree_flatten(module.parameters()):
            tensor = self.tensors.get(f"{path}.{name}")
            if tensor is None or tensor.tensor_type == gguf.GGMLQuantizationType.F32:
                continue
            weights = mx.array(gguf.dequantize(tensor.data, tensor.tensor_type)) * magnitude(original)
            module.update(tree_unflatten([(name, weights)]))
