"""A small LoRA adapter for the tiny model."""

import json

import numpy as np
from safetensors.numpy import save_file

from tools.models.checkpoints import TINY

RANK = 2


def write_adapter(folder, seed=0):
    """On the embedding and the head, in mlx-lm's layout."""
    rng, hidden, vocabulary = np.random.default_rng(seed), TINY["hidden_size"], TINY["vocab_size"]
    shapes = {
        "model.embed_tokens.lora_a": (vocabulary, RANK),
        "model.embed_tokens.lora_b": (RANK, hidden),
        "lm_head.lora_a": (hidden, RANK),
        "lm_head.lora_b": (RANK, vocabulary),
    }
    factors = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": RANK, "scale": 1.0}}))
    return factors
