"""A model so small that a CPU can prefill an agent's prompt in seconds. Its replies are scripted, so it is random."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, pre_tokenizers, trainers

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
    _retrain_tokenizer(folder / "tokenizer.json")
    return folder


def _retrain_tokenizer(path: Path) -> None:
    """The demo's vocabulary is so small that an agent's first prompt would nearly fill the context."""
    demo = json.loads(path.read_text())
    added = demo["added_tokens"]
    by_id = sorted(demo["model"]["vocab"], key=demo["model"]["vocab"].get)
    reserved = by_id[: max(token["id"] for token in added) + 1]  # so that control tokens keep their ids
    tokenizer = Tokenizer.from_str(json.dumps(demo | {"added_tokens": []}))
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=reserved,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(topics.values(), trainer)
    path.write_text(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": added}))
