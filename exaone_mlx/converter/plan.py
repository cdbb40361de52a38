"""Which matrix gets how many bits."""

import heapq
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..config import Config, LayerSpec
from ..model.linear import INPUTS, OUTPUTS, Format, Linear
from ..model.network import Block

Formats = dict[str, Format | None]  # by unit name; None leaves it unquantized
BITS = (2, 3, 4, 5, 6, 8)
PROBE = Format(4, 64)  # the format at which a unit's sensitivity is measured
DRAFTER = Format(4, 64)  # errors in the MTP layer cost a little speed and no quality
GROUP_ERROR = {32: 0.8, 64: 1.0, 128: 1.2}  # larger groups span a wider range
READ_WEIGHT = 0.75  # the share of a bit's price that is for being read at each token; the rest is for being stored

# Every token goes through the matrices outside the routed experts, and in large models their rounding does most harm.
# They get a floor where it can cost each expert weight at most CHEAP_FLOOR bits. It costs up to 0.17 in K-EXAONE.
# In a 1.3B MoE it costs up to 0.6, and there it raised KL by a third.
FLOOR_BITS = 6
CHEAP_FLOOR = 0.25

# A unit's sensitivity is the relative squared error that PROBE in it adds to the hidden state.
# Until it is measured, these values from a trained 1.3B MoE stand in. A layer's are divided by the number of layers.
TABLE_SENSITIVITY = 0.008
LAYER_SENSITIVITY = {"qkv": 0.07, "out": 0.014, "gate/up": 0.028, "down": 0.02}
SHARED_SENSITIVITY = 0.4  # of the shared expert, as a share of those
RECENT_LAYERS = 7  # how many measured layers forecast the later ones

# The last two parts of a matrix's path give its role, such as "experts gate/up". A layer has one unit for each role.
MODULES = {"self_attn": "attention", "mlp": "dense", "shared_experts": "shared", "switch_mlp": "experts"}
KINDS = {"q": "qkv", "k": "qkv", "v": "qkv", "o": "out", "gate": "gate/up", "up": "gate/up", "down": "down"}


@dataclass(frozen=True)
class Unit:
    """Matrices that are fused at load, and so share a format."""

    role: str
    paths: tuple[str, ...]
    rows: tuple[int, ...]
    columns: int
    sensitivity: float
    stack: int = 0  # the number of experts, if the unit is a stack of them
    read_share: float = 1.0  # the share of the unit's bytes that decoding one token reads

    @property
    def name(self) -> str:
        return self.paths[0]

    @property
    def weights(self) -> int:
        return sum(self.rows) * self.columns * max(1, self.stack)

    def nbytes(self, format: Format | None, itemsize: int) -> int:
        if format is None:
            return self.weights * itemsize
        return self.weights * format.bits // 8 + self.weights // format.group_size * 2 * itemsize


class Shapes(dict[str, tuple[int, ...]]):
    """`Weights` that record the shape of each tensor that a module asks for. Their arrays are never evaluated."""

    def array(self, name: str, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        self[name] = shape
        return mx.zeros(shape)

    def linear(self, path: str, *shape: int) -> Linear:
        return Linear([self.array(f"{path}.weight", *shape)])

    def materialize(self, module: nn.Module) -> None:
        pass


def block_units(config: Config, spec: LayerSpec, path: str) -> list[Unit]:
    """Attention's units, then those of the dense network or the shared expert, then the routed experts'."""
    shapes = Shapes()
    Block(config, spec, shapes, path)
    matrices = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if name.endswith("_proj.weight")}
    fused = defaultdict(list)
    for matrix in matrices:
        *_, module, projection = matrix.removesuffix("_proj").split(".")
        fused[MODULES[module], KINDS[projection]].append(matrix)

    units = []
    for (module, kind), paths in fused.items():
        rows, columns = tuple(matrices[matrix][OUTPUTS] for matrix in paths), matrices[paths[0]][INPUTS]
        share = SHARED_SENSITIVITY if module == "shared" else 1
        sensitivity = share / len(config.layers) * LAYER_SENSITIVITY[kind]
        unit = Unit(f"{module} {kind}", tuple(paths), rows, columns, sensitivity)
        if module == "experts":
            unit = replace(unit, stack=config.experts, read_share=config.experts_per_token / config.experts)
        units.append(unit)
    return sorted(units, key=lambda unit: unit.stack)


def table_units(config: Config) -> tuple[Unit, Unit]:
    shape = ((config.vocab_size,), config.hidden_size, TABLE_SENSITIVITY)
    embedding = Unit("embedding", ("model.embed_tokens",), *shape, read_share=float(config.tied_head))
    return embedding, embedding if config.tied_head else Unit("head", ("lm_head",), *shape)


def mtp_units(config: Config) -> list[Unit]:
    fc = Unit("mtp", ("mtp.fc",), (config.hidden_size,), 2 * config.hidden_size, 0)
    block = block_units(config, config.mtp, "mtp.layers.0")
    return [replace(unit, role="mtp", sensitivity=0, read_share=0) for unit in (fc, *block)]


def all_units(config: Config, mtp: bool) -> list[Unit]:
    layers = [unit for i, spec in enumerate(config.layers) for unit in block_units(config, spec, f"model.layers.{i}")]
    return [*dict.fromkeys(table_units(config)), *layers, *(mtp_units(config) if mtp else [])]


def _router_bytes(config: Config) -> int:
    return sum(spec.sparse for spec in config.layers) * config.experts * (config.hidden_size + 1) * mx.float32.size


def unquantized_bytes(config: Config, itemsize: int) -> int:
    """The size of the routers and the norms in a checkpoint."""
    return _router_bytes(config) + (len(config.layers) + 3) * 2 * (config.hidden_size + config.head_dim) * itemsize


def resident_unquantized_bytes(config: Config, mtp: bool, itemsize: int) -> int:
    """Their size once loaded, when each query and key head has its own copy of its norm's weights."""
    block_norms = 2 * config.hidden_size + (config.heads + config.kv_heads) * config.head_dim
    norms = len(config.layers) * block_norms + config.hidden_size
    if mtp:
        norms += block_norms + 3 * config.hidden_size
    return _router_bytes(config) + norms * itemsize


class Upgrade(NamedTuple):
    """A larger format for one unit. The best value sorts first."""

    rank: float  # minus the error that it removes for its price
    unit_index: int
    old: Format
    new: Format
    extra_bytes: int


class Plan:
    """Each unit has a list of formats to choose from, and together they must fit in `budget` bytes."""

    def __init__(self, choices: dict[Unit, list[Format | None]], itemsize: int, budget: int | None = None) -> None:
        self.choices, self.itemsize = choices, itemsize
        self.budget = budget or self.nbytes({unit.name: options[-1] for unit, options in choices.items()})
        self.decided: Formats = {}
        self.measured: dict[str, float] = {}

    def nbytes(self, formats: Formats, read: bool = False) -> int:
        return int(sum(u.nbytes(formats[u.name], self.itemsize) * (u.read_share if read else 1) for u in self.choices))

    def has_choice(self, unit: Unit) -> bool:
        return len(self.choices[unit]) > 1

    def record_sensitivity(self, unit: Unit, error_per_token: float) -> None:
        # Four digits, so that noise in the last bits of a sum seldom reaches the plan.
        self.measured[unit.name] = float(f"{error_per_token:.4g}")

    def decide(self, unit: Unit) -> Format | None:
        """Fix a unit's format, leaving for the rest what they are expected to need.

        The source is read once, so later layers are known only by how the earlier ones turned out.
        """
        if unit.name not in self.decided:
            self.decided[unit.name] = self.forecast()[unit.name] if self.has_choice(unit) else self.choices[unit][0]
        return self.decided[unit.name]

    def forecast(self) -> Formats:
        """From the smallest formats up, buy the upgrade that removes most error for its price, while bytes remain."""
        formats = {unit.name: options[0] for unit, options in self.choices.items()} | self.decided
        spare = self.budget - self.nbytes(formats)
        sensitivities = self._sensitivities()
        prices = self._prices()
        undecided = [unit for unit in self.choices if unit.name not in self.decided]
        upgrades: list[Upgrade] = []

        def offer_upgrades(index: int) -> None:
            unit = undecided[index]
            current = formats[unit.name]
            for format in self.choices[unit]:
                if current is None or format is None:
                    continue
                extra_bytes = unit.nbytes(format, self.itemsize) - unit.nbytes(current, self.itemsize)
                gain = sensitivities[unit] * (_relative_error(current) - _relative_error(format))
                if extra_bytes > 0 and gain > 0:
                    rank = -gain / (extra_bytes * prices[unit])
                    heapq.heappush(upgrades, Upgrade(rank, index, current, format, extra_bytes))

        for index in range(len(undecided)):
            offer_upgrades(index)
        while upgrades:
            upgrade = heapq.heappop(upgrades)
            name = undecided[upgrade.unit_index].name
            if formats[name] == upgrade.old and upgrade.extra_bytes <= spare:
                formats[name] = upgrade.new
                spare -= upgrade.extra_bytes
                offer_upgrades(upgrade.unit_index)
        return formats

    def _prices(self) -> dict[Unit, float]:
        """The price of one more byte in each unit."""
        stored = sum(unit.weights for unit in self.choices)
        read = sum(unit.weights * unit.read_share for unit in self.choices)
        return {unit: (1 - READ_WEIGHT) / stored + READ_WEIGHT * unit.read_share / read for unit in self.choices}

    def _sensitivities(self) -> dict[Unit, float]:
        """Each unit's measured sensitivity; or else its usual one, corrected by the latest units of the same role."""
        # The first layer is seldom typical, so it has to outvote two that turned out as usual.
        ratios: dict[str, list[float]] = defaultdict(lambda: [1.0, 1.0])
        for unit in self.choices:
            if unit.name in self.measured:
                ratios[unit.role].append(self.measured[unit.name] / unit.sensitivity)

        sensitivities = {}
        for unit in self.choices:
            correction = statistics.median(ratios[unit.role][-RECENT_LAYERS:])
            sensitivities[unit] = self.measured.get(unit.name, unit.sensitivity * correction)
        return sensitivities


def _relative_error(format: Format) -> float:
    """Squared rounding error, relative to PROBE's."""
    return GROUP_ERROR[format.group_size] * ((2**PROBE.bits - 1) / (2**format.bits - 1)) ** 2


def fitted(unit: Unit, format: Format, ranks: int = 1) -> Format | None:
    """`format`, with a smaller group if the unit's columns need one, on each rank that shares them."""
    columns = unit.columns // ranks if unit.name.endswith(("o_proj", "down_proj")) else unit.columns
    group_size = math.gcd(format.group_size, columns)
    return Format(format.bits, group_size) if group_size >= 32 else None


def floor_outside_experts(units: list[Unit]) -> int:
    """The fewest bits for the tables, attention, dense layers and shared experts, at any size."""
    routed = sum(unit.weights for unit in units if unit.stack)
    others = sum(unit.weights for unit in units if not unit.stack and unit.role != "mtp")
    most_extra_bits = (FLOOR_BITS - min(BITS)) * others
    return FLOOR_BITS if most_extra_bits <= CHEAP_FLOOR * routed else 0


def ladder(unit: Unit, group_size: int | None, ranks: int, fewest_bits: int = 0) -> list[Format | None]:
    """The formats that a unit may get, smallest first.

    Group 64 is the best tested on Metal; only experts, which are most of the bytes, also try 128.
    """
    if unit.role == "mtp":
        return [fitted(unit, Format(max(DRAFTER.bits, fewest_bits), group_size or DRAFTER.group_size), ranks)]
    sizes = [group_size] if group_size else [128, 64] if unit.stack else [64]
    formats = [Format(bits, size) for bits in BITS if bits >= fewest_bits for size in sizes]
    return list(dict.fromkeys(fitted(unit, format, ranks) for format in formats))
