"""Size and KL from the original, for our conversions beside mlx-lm's and llama.cpp's.

python -m tools.measure.quantization SOURCE --text FILE... --ours FOLDER... --mlx-lm 4 mixed_4_6 gptq4 --llama Q4_K_M

In place of --text, --conversations takes JSON lines of `messages`, of which only the assistant's tokens count.
All the weights are run by mlx-lm's model, in float32. Prints one JSON line for each conversion. "ratio" is its KL over
the first one's, and "ratio_error" the standard error of that.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.convert import mixed_quant_predicate_builder
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.quant.gptq import gptq_quantize
from mlx_lm.utils import compute_bits_per_weight, dequantize_model, load_model

from exaone_mlx.chat.template import Template
from exaone_mlx.chat.tokenizer import Tokenizer
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.converter import corpus

RUN_TOKENS = 32  # neighbouring tokens err together, so the standard error is taken over runs of them
Prepare = Callable[[str, nn.Module], None]  # given each part of a model, with its path, just before it runs


class Conversion(NamedTuple):
    engine: str
    name: str
    bits_per_weight: float
    model: nn.Module
    prepare: Prepare | None = None


class Outputs(NamedTuple):
    """The logits are too large to keep."""

    hidden: mx.array
    head: nn.Module

    def log_probabilities(self, text: int) -> mx.array:
        return nn.log_softmax(self.head(self.hidden[text]))


def expert_by_expert(self: SwitchLinear, x: mx.array, indices: mx.array, sorted_indices: bool) -> mx.array:
    """What SwitchLinear computes for sorted rows. The CPU's gather_mm takes them one at a time, ten times slower."""
    assert sorted_indices
    groups = mx.split(x[:, 0], np.searchsorted(np.array(indices), range(1, self.num_experts)).tolist())
    return mx.concatenate([rows @ self.weight[e].T for e, rows in enumerate(groups) if len(rows)])[:, None]


def run(model: nn.Module, texts: mx.array, prepare: Prepare | None = None) -> Outputs:
    """This uses the model up: each layer is let go once it has run, so that only one is ever held in float32."""

    def in_float32(path: str, module: nn.Module) -> nn.Module:
        if prepare:
            prepare(path, module)
        module.set_dtype(mx.float32)
        return dequantize_model(nn.Sequential(module)).layers[0]  # the same arithmetic, and far faster on a CPU

    trunk = model.model
    hidden = in_float32("model.embed_tokens", trunk.pop("embed_tokens"))(texts)
    for index in range(len(trunk.layers)):
        layer = in_float32(f"model.layers.{index}", trunk.layers.pop(0))
        window = trunk.window_size if layer.is_sliding_window else None
        hidden = layer(hidden, create_attention_mask(hidden, window_size=window))
        mx.eval(hidden)
    return Outputs(in_float32("model.norm", trunk.norm)(hidden), in_float32("lm_head", model.lm_head))


def kl_of_each_token(original: Outputs, converted: Outputs) -> np.ndarray:
    rows = []
    for text in range(len(original.hidden)):
        p, q = original.log_probabilities(text), converted.log_probabilities(text)
        rows.append(np.array((mx.exp(p) * (p - q)).sum(-1)))
    return np.array(rows, np.float64)


def ratio_with_error(kl: np.ndarray, first: np.ndarray) -> dict[str, float]:
    ratio = kl.mean() / first.mean()
    runs = np.array([run.mean() for run in np.array_split(kl - ratio * first, len(kl) // RUN_TOKENS)])
    error = runs.std() / len(runs) ** 0.5 / first.mean()
    return {"ratio": round(ratio, 3), "ratio_error": round(error, 3)}


def in_chunks(tokens: list[int], length: int = 512) -> mx.array:
    return mx.array(tokens[: len(tokens) // length * length]).reshape(-1, length)


def mlx_lm_conversion(source: Path, recipe: str, calibration: list[int]) -> nn.Module:
    """As mlx_lm.convert would make it, except that routers keep their type, which only helps it."""
    model, _ = load_model(source, lazy=True)
    if recipe.startswith("gptq"):
        model.set_dtype(mx.float32)
        for _, module in model.named_modules():
            # GPTQ cannot invert the statistics of an unused expert. With `down_proj` zero, these change no output.
            if "down_proj" in module and not module.down_proj.weight.any():
                module.gate_proj.weight, module.up_proj.weight = mx.random.normal((2, *module.up_proj.weight.shape))
        data = in_chunks(calibration)
        gptq_quantize(model, data, int(recipe[4:]), 64, fallback_bits=6, fallback_group_size=64, batch_size=1)
        for _, module in model.named_modules():
            for name in {"scales", "biases"} & module.keys():
                module[name] = module[name].astype(mx.bfloat16)
    elif recipe.isdigit():
        nn.quantize(model, 64, int(recipe))
    else:
        choose = mixed_quant_predicate_builder(recipe, model)
        nn.quantize(
            model, class_predicate=lambda path, module: hasattr(module, "to_quantized") and choose(path, module)
        )
    return model


def llama_conversion(source: Path, recipe: str, calibration: list[int], scratch: Path) -> Conversion:
    from tools.measure import llama_cpp

    # What is already in `scratch` is used again.
    original, importance, file = (scratch / f"{name}.gguf" for name in ("original", "imatrix", recipe))
    if not importance.exists():
        model, _ = load_model(source, lazy=True)
        matrix = llama_cpp.ImportanceMatrix(len(model.layers))
        texts = in_chunks(calibration)
        matrix.write(importance, texts, run(model, texts, matrix.watch).hidden)
    if not original.exists():
        llama_cpp.write_gguf(load_model(source, lazy=True)[0], source, original)
    if not file.exists():
        llama_cpp.quantize(original, importance, recipe, file)
    model, _ = load_model(source, lazy=True)
    quantized = llama_cpp.Quantized(file, len(model.layers))
    return Conversion("llama.cpp", recipe, quantized.bits_per_weight, model, quantized.replace_weights)


def conversions(args: argparse.Namespace, template: Template) -> Iterator[Conversion]:
    """All that calibrate do so on our text."""
    calibration = [token for document in corpus.bundled(template, held_out=False) for token in document]
    for folder in args.ours:
        model, _ = load_model(folder, lazy=True)
        yield Conversion("exaone-mlx", folder.name, compute_bits_per_weight(model), model)
    for recipe in args.mlx_lm:
        model = mlx_lm_conversion(args.source, recipe, calibration)
        yield Conversion("mlx-lm", recipe, compute_bits_per_weight(model), model)
    for recipe in args.llama:
        args.scratch.mkdir(exist_ok=True)
        yield llama_conversion(args.source, recipe, calibration, args.scratch)


def read_texts(args: argparse.Namespace, template: Template) -> tuple[mx.array, np.ndarray]:
    """The tokens [texts, length], and which positions count."""
    if args.text:
        encoded = [template.tokenizer.encode(path.read_text(encoding="utf-8")) for path in args.text]
        texts = mx.array([tokens[len(tokens) // 2 :][: args.tokens] for tokens in encoded])
        return texts, np.ones(texts.shape, bool)
    documents = corpus.own_documents(template, corpus.read_own_text(args.conversations), corpus.MAX_TOKENS)
    tokens = np.zeros((len(documents), max(map(len, documents))), int)
    counted = np.zeros(tokens.shape, bool)
    for i, document in enumerate(documents):
        tokens[i, : len(document)] = document
        counted[i, : len(document)] = corpus.in_replies(template, [document])
    return mx.array(tokens), counted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    text = parser.add_mutually_exclusive_group(required=True)
    text.add_argument("--text", type=Path, nargs="+")
    text.add_argument("--conversations", type=Path)
    parser.add_argument("--tokens", type=int, default=512, help="taken from the middle of each file")
    parser.add_argument("--ours", type=Path, nargs="*", default=[])
    parser.add_argument("--mlx-lm", nargs="*", default=[])
    parser.add_argument("--llama", nargs="*", default=[])
    parser.add_argument("--scratch", type=Path, default=Path("llama-files"), help="keeps what llama.cpp makes")
    args = parser.parse_args()
    mx.set_cache_limit(2**30)
    SwitchLinear.__call__ = expert_by_expert
    files = Folder(args.source)
    template = Template(files, Tokenizer(files))
    texts, counted = read_texts(args, template)

    original = run(load_model(args.source, lazy=True)[0], texts)
    first = None
    for conversion in conversions(args, template):
        kl = kl_of_each_token(original, run(conversion.model, texts, conversion.prepare))
        if first is None:
            first = kl
        row = {"engine": conversion.engine, "name": conversion.name, "bpw": round(conversion.bits_per_weight, 3)}
        row |= {"tokens": int(counted.sum()), "kl": round(kl[counted].mean(), 4)}
        row["kl_by_text"] = kl.mean(axis=1, where=counted).round(4).tolist()
        print(json.dumps(row | ratio_with_error(kl[counted], first[counted])), flush=True)


if __name__ == "__main__":
    main()
