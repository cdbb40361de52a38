"""A drafter file: an MTP layer's tensors under mlx-lm's names, and a record of the model that it is for."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from ..config import Config, Json, LayerSpec
from ..errors import CheckpointError, ExaoneError, check_number, require
from ..model.network import MTP
from .files import DTYPES, MTP_PREFIX, Entry, Files, SingleFile
from .layout import Layout
from .loader import FINAL_NORM, StoredWeights
from .writer import PRIVATE, atomic

ANY_FORMAT = "exaone-mlx-drafter"
FORMAT = f"{ANY_FORMAT}-1"
MAX_WINDOW = 2**24  # more than any context
LAYER_NORM = "mtp.norm.weight"  # every MTP layer has it
# LG's checkpoints, by their number of layers and of experts.
ORIGINALS = {(48, 128): "LGAI-EXAONE/K-EXAONE-236B-A23B", (78, 256): "LGAI-EXAONE/K-EXAONE-2.0-750B-A37B"}


@dataclass(frozen=True)
class Record:
    model: str  # the model's name, for messages
    architecture: Json
    window: int | None  # how the layer attends
    rope: bool

    def __post_init__(self) -> None:
        require(isinstance(self.architecture, dict), "architecture must be an object")
        require(isinstance(self.rope, bool), "rope must be true or false")
        if self.window is not None:
            check_number("window", self.window, 1, MAX_WINDOW, whole=True)

    @classmethod
    def of(cls, name: str, config: Config) -> "Record":
        return cls(Path(name).name, _architecture(config), config.mtp.window, config.mtp.rope)

    def check_fits(self, origin: str, model: Files) -> None:
        own = _architecture(model.config)
        differences = [
            f"{name} {self.architecture.get(name)}, not {value}"
            for name, value in own.items()
            if self.architecture.get(name) != value
        ]
        message = f"the drafter {origin} is for {self.model}, which differs from {model.name}: it has "
        require(not differences, message + "; ".join(differences), CheckpointError)

    def applied_to(self, spec: LayerSpec) -> LayerSpec:
        return replace(spec, window=self.window, rope=self.rope)


def _architecture(config: Config) -> Json:
    """The sizes that a drafter must share with its model, under config.json's names.

    The number of experts is not one of them: the MTP layer has none, so it also drafts for a pruned model.
    """
    return {
        "num_hidden_layers": len(config.layers),
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.dense_width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
    }


class DrafterFile:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.record = _read_record(path)
        self._file = SingleFile(self.path)

    def check_tensors(self, config: Config) -> None:
        """The tensors must make an MTP layer for a model of this config, and be finite."""
        entries = self._file.entries
        try:
            weights = StoredWeights(Layout.of_headers(entries, raw_config={}), mx.float32, lazy=True)
            weights.array(FINAL_NORM, config.hidden_size)
            MTP(config, weights)
            weights.check_all_used(config)
            for name, entry in entries.items():
                if mx.issubdtype(DTYPES[entry.dtype], mx.floating):
                    require(mx.isfinite(self._file.tensor(name)).all(), f"{name} has NaN or infinite values")
        except ExaoneError as error:
            raise CheckpointError(f"{self.path} is a damaged drafter file: {error}") from None

    @property
    def entries(self) -> dict[str, Entry]:
        """Each entry names the file by its absolute path, so that the entries can stand among a folder's own."""
        layer = {name: entry for name, entry in self._file.entries.items() if name.startswith(MTP_PREFIX)}
        return {name: entry._replace(file=str(self.path)) for name, entry in layer.items()}

    @property
    def final_norm(self) -> mx.array:
        return self._file.tensor(FINAL_NORM)


def _read_record(path: Path) -> Record:
    is_readable = os.access(path, os.R_OK)
    require(is_readable, f"{path} is private to its owner, who can share it with `chmod +r`", CheckpointError)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        raise CheckpointError(f"{path} is not a drafter file, or is cut short; move it away, or name another") from None
    format = metadata.get("format", "")
    is_drafter = format.startswith(ANY_FORMAT)
    require(is_drafter, f"{path} is not a drafter file; for a checkpoint's MTP layer, name its folder", CheckpointError)
    require(format == FORMAT, f"{path} has the format {format}, which needs a later exaone-mlx", CheckpointError)
    try:
        return Record(**json.loads(metadata["record"]))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise CheckpointError(f"{path} is a damaged drafter file: it does not say what it is for") from None


def write_drafter(path: Path, tensors: dict[str, mx.array], record: Record, final_norm: mx.array) -> None:
    metadata = {"format": FORMAT, "record": json.dumps(asdict(record))}
    with atomic(path, PRIVATE) as file:  # a trained layer can give away the text that it learned
        mx.save_safetensors(file, tensors | {FINAL_NORM: final_norm}, metadata)
