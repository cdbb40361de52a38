"""A model so small that a CPU can prefill an agent's prompt in seconds. Its replies are scripted, so it is random."""

from pathlib import Path
from pydoc_data.topics import topics

from exaone_mlx.bench.scale import retrain_tokenizer
from tools.models import checkpoints

CONTEXT = 65536
VOCABULARY = 8192
CONFIG = checkpoints.TINY | {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 128,
    "sliding_window_pattern": "LG",
    "is_moe_layer": [False, False],
    "mlp_layer_types": ["dense", "dense"],
    "mtp_sliding_windows": [128],
}


def write_model(folder: Path) -> Path:
    checkpoints.write(folder, CONFIG)
    # The demo's vocabulary is so small that an agent's first prompt would nearly fill the context.
    retrain_tokenizer(folder, VOCABULARY, list(topics.values()))
    return folder
