"""The MTP layer as a flat dictionary of float32 tensors, under a checkpoint's names."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from ..checkpoint.identity import FINAL_NORM
from ..checkpoint.loader import StoredWeights
from ..config import Config
from ..drafter.file import LAYER_NORM
from ..model.linear import Format, Linear, Weights
from ..model.network import MTP
from ..quantize.plan import fitted, mtp_units
from ..quantize.tensors import quantize, restored

Parameters = dict[str, mx.array]
# Training moves a weight by less than a 4-bit step, so rounding to 4 bits again would undo much of it.
TRAINED_FORMAT = Format(6, 64)
NEW_LAYER_WINDOW = 512  # a layer that has seen only short texts must not meet longer distances
NEW_OUTPUT_GAIN = 0.1  # so that attention and the MLP start as small corrections
MAX_MATRICES = 16  # in the layer; each new one gets a random key of its own


class FromParameters:
    """`Weights` through which gradients reach the dictionary. `missing` makes the tensors that it lacks."""

    def __init__(
        self, parameters: Parameters, missing: Callable[[str, tuple[int, ...]], mx.array] | None = None
    ) -> None:
        self.parameters, self._missing = parameters, missing

    def __contains__(self, name: str) -> bool:
        return name in self.parameters

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        if self._missing:
            self.parameters[name] = self._missing(name, shape).astype(mx.float32)
        return self.parameters[name]

    def linear(self, path: str, *shape: int) -> Linear:
        return Linear([self.array(f"{path}.weight", *shape)])

    def settle(self, module: nn.Module) -> None:
        pass


def build(config: Config, parameters: Parameters) -> MTP:
    return MTP(config, FromParameters(parameters))


def stored_parameters(config: Config, weights: StoredWeights) -> Parameters:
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
    """Building the layer asks for each of its tensors."""
    weights = FromParameters({}, make)
    MTP(config, weights)
    mx.synchronize(mx.cpu)  # the reads: the GPU's watchdog would not let it wait for the disk
    return weights.parameters


def stored_tensors(config: Config, parameters: Parameters, dtype: mx.Dtype, quantized: bool) -> dict[str, mx.array]:
    """As a drafter file holds them."""
    tensors = {name: array.astype(dtype) for name, array in parameters.items()}
    if not quantized:
        return tensors
    for unit in mtp_units(config):
        for path in unit.paths:
            packed = quantize(parameters[f"{path}.weight"], fitted(unit, TRAINED_FORMAT), dtype)
            tensors |= packed.tensors(path)
    return tensors
