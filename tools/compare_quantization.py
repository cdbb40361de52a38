"""Size and KL from the original, for our conversions beside mlx-lm's, all run by mlx-lm's model in float32.

python -m tools.compare_quantization SOURCE --text FILE... --ours FOLDER... --theirs 4 5 mixed_4_6 gptq4

Prints one JSON line for each. "kl" is on the text files, and "report_kl" on the quality report's own text.
"""

import argparse
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.convert import mixed_quant_predicate_builder
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.quant.gptq import gptq_quantize
from mlx_lm.utils import compute_bits_per_weight, dequantize_model, load_model

from exaone_mlx.chat.template import Template
from exaone_mlx.chat.tokenizer import Tokenizer
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.quantize import corpus


def expert_by_expert(self: SwitchLinear, x: mx.array, indices: mx.array, sorted_indices: bool) -> mx.array:
    """What SwitchLinear computes for sorted rows. The CPU's gather_mm takes them one at a time, ten times slower."""
    assert sorted_indices
    groups = mx.split(x[:, 0], np.searchsorted(np.array(indices), range(1, self.num_experts)).tolist())
    return mx.concatenate([rows @ self.weight[e].T for e, rows in enumerate(groups) if len(rows)])[:, None]


def log_probabilities(model: nn.Module, documents: list[list[int]]) -> list[np.ndarray]:
    model.set_dtype(mx.float32)
    model = dequantize_model(model)  # the same arithmetic, and far faster on a CPU
    for layer in model.layers:
        mx.eval(layer.parameters())
    return [np.array(nn.log_softmax(model(mx.array([document]))[0])) for document in documents]


def mlx_lm_conversion(source: Path, recipe: str, calibration: list[int]) -> nn.Module:
    """As mlx_lm.convert would make it, except that routers keep their type, which only helps it."""
    model, _ = load_model(source, lazy=True)
    if recipe.startswith("gptq"):
        model.set_dtype(mx.float32)
        for _, module in model.named_modules():
            # GPTQ cannot invert the statistics of an unused expert. With `down_proj` zero, these change no output.
            if "down_proj" in module and not module.down_proj.weight.any():
                module.gate_proj.weight, module.up_proj.weight = mx.random.normal((2, *module.up_proj.weight.shape))
        data = mx.array(calibration[: len(calibration) // 512 * 512]).reshape(-1, 512)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--tokens", type=int, default=384, help="taken from the middle of each file")
    parser.add_argument("--ours", type=Path, nargs="*", default=[])
    parser.add_argument("--theirs", nargs="*", default=[])
    args = parser.parse_args()
    mx.set_cache_limit(2**30)
    SwitchLinear.__call__ = expert_by_expert
    files = Folder(args.source)
    template = Template(files, Tokenizer(files))
    texts = [template.tokenizer.encode(path.read_text(encoding="utf-8")) for path in args.text]
    texts = [tokens[len(tokens) // 2 :][: args.tokens] for tokens in texts]
    documents = texts + corpus.bundled(template, held_out=True)
    calibration = [token for document in corpus.bundled(template, held_out=False) for token in document]
    original = log_probabilities(load_model(args.source, lazy=True)[0], documents)
    for name in [*args.ours, *args.theirs]:
        ours = isinstance(name, Path)
        model = load_model(name, lazy=True)[0] if ours else mlx_lm_conversion(args.source, name, calibration)
        size = compute_bits_per_weight(model)
        converted = log_probabilities(model, documents if ours else texts)
        kl = [(np.exp(p) * (p - q)).sum(-1) for p, q in zip(original, converted, strict=False)]
        parts = {"kl": kl[: len(texts)], "report_kl": kl[len(texts) :]}
        row = {"engine": "exaone-mlx" if ours else "mlx-lm", "name": Path(name).name, "bpw": round(size, 3)}
        row |= {key: round(float(np.concatenate(part).mean()), 4) for key, part in parts.items() if part}
        print(json.dumps(row), flush=True)
        del model


if __name__ == "__main__":
    main()
