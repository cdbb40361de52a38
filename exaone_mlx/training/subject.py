"""The model whose drafter is trained, as seen from its files."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from ..chat.prompter import Prompter
from ..checkpoint.files import Folder
from ..checkpoint.identity import final_norm
from ..checkpoint.loader import StoredWeights, folder_layout, stored_dtype
from ..drafter.attach import attach_drafter
from ..drafter.file import LAYER_NORM, Record, write_drafter
from ..engine.request import Sampling
from ..model.linear import Matrix
from ..outline import outline_model
from ..settings import Settings
from . import layer
from .layer import Parameters

TABLES = ("model.embed_tokens", "lm_head")


class TableWeights(StoredWeights):
    """Only the embedding and the head are read. The other tensors are placeholders, which are never evaluated."""

    def read(self, name: str) -> mx.array:
        if name.startswith(TABLES):
            return super().read(name)
        return mx.zeros(self.layout.shape(name), self.layout.dtype(name))

    def settle(self, module: nn.Module) -> None:
        pass


class Subject:
    def __init__(self, folder: Folder, settings: Settings) -> None:
        self._checkpoint = folder
        self.folder = attach_drafter(folder, settings.with_adapters_drafter().drafter)
        self.sampling = Sampling(**Prompter(folder).sampling)
        self._outline = outline_model(self.folder, settings)
        self.adapter_fingerprint = self._outline.adapter_fingerprint
        # A layer of zeros counts as none, since no gradient would flow through it.
        self.has_layer = LAYER_NORM in self.folder.entries and bool(mx.any(self.folder.tensor(LAYER_NORM)))
        config = self.folder.config
        if not self.has_layer:
            config = replace(config, mtp=replace(config.mtp, window=layer.NEW_LAYER_WINDOW))
        self.config = settings.configure(config)

    @property
    def table_bytes(self) -> int:
        return sum(entry.nbytes for name, entry in self.folder.entries.items() if name.startswith(TABLES))

    def tables(self) -> tuple[Matrix, Matrix]:
        """The embedding and the head as `load` builds them, and so with any adapter's terms."""
        outline = self._outline
        model = outline.build(outline.config, TableWeights(folder_layout(self.folder), outline.dtype))
        mx.synchronize(mx.cpu)  # the reads: the GPU's watchdog would not let it wait for the disk
        return model.embedding, model.head

    def starting_parameters(self) -> Parameters:
        read = layer.stored_parameters if self.has_layer else layer.new_parameters
        return read(self.config, _weights(self.folder))

    def write(self, parameters: Parameters, path: Path) -> None:
        """Quantized if the model is."""
        quantized = any(name.endswith(".scales") for name in self._checkpoint.entries)
        tensors = layer.stored_tensors(self.config, parameters, _weights(self.folder).dtype, quantized)
        write_drafter(path, tensors, Record.of(self.folder.name, self.config), final_norm(self._checkpoint))

    def read(self, path: Path) -> Parameters:
        """A drafter file, as `load` will see it."""
        return layer.stored_parameters(self.config, _weights(attach_drafter(self._checkpoint, path)))


def _weights(folder: Folder) -> StoredWeights:
    layout = folder_layout(folder)
    return StoredWeights(layout, stored_dtype(layout))
