"""The MTP layer as a flat dictionary of float32 tensors, and the model whose files it comes from."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from ..chat.prompter import Prompter
from ..checkpoint.drafter import LAYER_NORM, Record, write_drafter
from ..checkpoint.files import Folder
from ..checkpoint.loader import FINAL_NORM, StoredWeights, final_norm, folder_layout, stored_dtype
from ..config import Config
from ..converter.plan import Shapes, fitted, mtp_units
from ..converter.tensors import is_quantized, quantize, restored
from ..engine.request import Sampling
from ..model.linear import Format, Linear, Matrix, Weights
from ..model.network import MTP
from ..runtime.drafter import attach_drafter
from ..runtime.startup import outline_model
from ..settings import Settings

Parameters = dict[str, mx.array]
# Training moves a weight by less than a 4-bit step, so rounding to 4 bits again would undo much of it.
TRAINED_FORMAT = Format(6, 64)
NEW_LAYER_WINDOW = 512  # a layer that has seen only short texts must not meet longer distances
NEW_OUTPUT_GAIN = 0.1  # so that attention and the MLP start as small corrections
MAX_MATRICES = 16  # in the layer; each new matrix gets a random key of its own

TABLES = ("model.embed_tokens", "lm_head")


class FromParameters:
    """`Weights` through which gradients reach the dictionary."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def __contains__(self, name: str) -> bool:
        return name in self.parameters

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        return self.parameters[name]

    def linear(self, path: str, *shape: int) -> Linear:
        return Linear([self.array(f"{path}.weight", *shape)])

    def materialize(self, module: nn.Module) -> None:
        pass


def build(config: Config, parameters: Parameters) -> MTP:
    return MTP(config, FromParameters(parameters))


def _stored_parameters(config: Config, weights: StoredWeights) -> Parameters:
    def read(name: str, shape: tuple[int, ...]) -> mx.array:
        if len(shape) == 1:
            return weights.array(name, *shape)
        return restored(weights.linear(name.removesuffix(".weight"), *shape))

    return _gather(config, read)


def new_parameters(config: Config, weights: Weights) -> Parameters:
    keys = iter(mx.random.split(mx.random.key(0), MAX_MATRICES))

    def initial(name: str, shape: tuple[int, ...]) -> mx.array:
        if name == LAYER_NORM:  # its output goes to the trunk's head
            return weights.array(FINAL_NORM, *shape)
        if len(shape) == 1:
            return mx.ones(shape)
        gain = NEW_OUTPUT_GAIN if name.endswith(("o_proj.weight", "down_proj.weight")) else 1.0
        return mx.random.normal(shape, scale=gain * shape[1] ** -0.5, key=next(keys))

    return _gather(config, initial)


def _gather(config: Config, make: Callable[[str, tuple[int, ...]], mx.array]) -> Parameters:
    """Call `make` with the name and shape of each of the layer's tensors."""
    shapes = Shapes()
    MTP(config, shapes)
    parameters = {name: make(name, shape).astype(mx.float32) for name, shape in shapes.items()}
    mx.synchronize(mx.cpu)  # finish reading: the GPU's watchdog would not let it wait for the disk
    return parameters


class TableWeights(StoredWeights):
    """Only the embedding and the head are read. The other tensors are placeholders, which are never evaluated."""

    def read(self, name: str) -> mx.array:
        if name.startswith(TABLES):
            return super().read(name)
        return mx.zeros(self.layout.shape(name), self.layout.dtype(name))

    def materialize(self, module: nn.Module) -> None:
        pass


class Subject:
    """The model whose MTP layer is trained, with any adapter and drafter file. Its trunk is never read here."""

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
            config = replace(config, mtp=replace(config.mtp, window=NEW_LAYER_WINDOW))
        self.config = settings.configure(config)

    @property
    def table_bytes(self) -> int:
        return sum(entry.nbytes for name, entry in self.folder.entries.items() if name.startswith(TABLES))

    def tables(self) -> tuple[Matrix, Matrix]:
        """The embedding and the head as `load` builds them, and so with any adapter's terms."""
        outline = self._outline
        model = outline.build(outline.config, TableWeights(folder_layout(self.folder), outline.dtype))
        mx.synchronize(mx.cpu)  # finish reading: the GPU's watchdog would not let it wait for the disk
        return model.embedding, model.head

    def starting_parameters(self) -> Parameters:
        read = _stored_parameters if self.has_layer else new_parameters
        return read(self.config, _weights(self.folder))

    def write(self, parameters: Parameters, path: Path) -> None:
        """Write a drafter file, which is quantized if the model is."""
        dtype = _weights(self.folder).dtype
        tensors = {name: array.astype(dtype) for name, array in parameters.items()}
        if is_quantized(self._checkpoint.entries):
            for unit in mtp_units(self.config):
                for matrix in unit.paths:
                    packed = quantize(parameters[f"{matrix}.weight"], fitted(unit, TRAINED_FORMAT), dtype)
                    tensors |= packed.tensors(matrix)
        write_drafter(path, tensors, Record.of(self.folder.name, self.config), final_norm(self._checkpoint))

    def read(self, path: Path) -> Parameters:
        """The parameters of a drafter file, as `load` will see them."""
        return _stored_parameters(self.config, _weights(attach_drafter(self._checkpoint, path)))


def _weights(folder: Folder) -> StoredWeights:
    layout = folder_layout(folder)
    return StoredWeights(layout, stored_dtype(layout))
