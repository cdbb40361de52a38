"""Which matrix gets how many bits."""

import heapq
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..config import Config, LayerSpec
from ..model.linear import Format

Formats = dict[str, Format | None]  # by unit name; None leaves it unquantized
BITS = (2, 3, 4, 5, 6, 8)
PROBE = Format(4, 64)
DRAFTER = Format(4, 64)  # errors in the MTP layer cost a little speed and no quality
GROUP_ERROR = {32: 0.8, 64: 1.0, 128: 1.2}  # larger groups span a wider range
READ_WEIGHT = 0.75  # the share of a bit's price that is for being read at each token; the rest is for being stored

# A unit's sensitivity is the relative squared error that PROBE in it adds to the hidden state.
# These, rounded from a trained 1.3B MoE, stand in until it is measured; a layer's are divided by the number of layers.
TABLE_SENSITIVITY = 0.008
LAYER_SENSITIVITY = {"qkv": 0.07, "out": 0.014, "gate_up": 0.028, "down": 0.02, "shared": 0.4}
RECENT_LAYERS = 7  # how many measured layers forecast the later ones


@dataclass(frozen=True)
class Unit:
    """Matrices that are fused at load, and so share a format."""

    role: str
    paths: tuple[str, ...]
    rows: tuple[int, ...]
    columns: int
    sensitivity: float
    stack: int = 0  # the number of experts, if it is a stack
    read_share: float = 1.0  # how much of it one token reads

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


def attention_units(config: Config, path: str) -> tuple[Unit, Unit]:
    queries, keys, hidden = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.hidden_size
    at, layers = f"{path}.self_attn", len(config.layers)
    return (
        Unit(
            "attention qkv",
            tuple(f"{at}.{n}_proj" for n in "qkv"),
            (queries, keys, keys),
            hidden,
            LAYER_SENSITIVITY["qkv"] / layers,
        ),
        Unit("attention out", (f"{at}.o_proj",), (hidden,), queries, LAYER_SENSITIVITY["out"] / layers),
    )


def mlp_units(config: Config, spec: LayerSpec, path: str) -> list[tuple[Unit, Unit]]:
    """The dense network; or the shared expert, if there is one, and then the routed ones."""

    def pair(role: str, at: str, width: int, weight: float = 1, stack: int = 0) -> tuple[Unit, Unit]:
        hidden, weight, read = (
            config.hidden_size,
            weight / len(config.layers),
            config.experts_per_token / stack if stack else 1,
        )
        gate_up = (f"{at}.gate_proj", f"{at}.up_proj")
        return (
            Unit(
                f"{role} gate/up", gate_up, (width, width), hidden, weight * LAYER_SENSITIVITY["gate_up"], stack, read
            ),
            Unit(
                f"{role} down", (f"{at}.down_proj",), (hidden,), width, weight * LAYER_SENSITIVITY["down"], stack, read
            ),
        )

    if not spec.sparse:
        return [pair("dense", f"{path}.mlp", config.dense_width)]
    shared_width = config.expert_width * config.shared_experts
    shared = (
        [pair("shared", f"{path}.mlp.shared_experts", shared_width, LAYER_SENSITIVITY["shared"])]
        if shared_width
        else []
    )
    return [*shared, pair("experts", f"{path}.mlp.switch_mlp", config.expert_width, stack=config.experts)]


def block_units(config: Config, spec: LayerSpec, path: str) -> list[Unit]:
    return [unit for pair in (attention_units(config, path), *mlp_units(config, spec, path)) for unit in pair]


def table_units(config: Config) -> tuple[Unit, Unit]:
    shape = ((config.vocab_size,), config.hidden_size, TABLE_SENSITIVITY)
    embedding = Unit("embedding", ("model.embed_tokens",), *shape, read_share=float(config.tied_head))
    return embedding, embedding if config.tied_head else Unit("head", ("lm_head",), *shape)


def mtp_units(config: Config) -> list[Unit]:
    fc = Unit("mtp", ("mtp.fc",), (config.hidden_size,), 2 * config.hidden_size, 0)
    block = block_units(config, config.mtp, "mtp.layers.0")
    return [Unit("mtp", unit.paths, unit.rows, unit.columns, 0, read_share=0) for unit in (fc, *block)]


def all_units(config: Config, mtp: bool) -> list[Unit]:
    layers = [unit for i, spec in enumerate(config.layers) for unit in block_units(config, spec, f"model.layers.{i}")]
    return [*dict.fromkeys(table_units(config)), *layers, *(mtp_units(config) if mtp else [])]


def unquantized_bytes(config: Config, itemsize: int) -> int:
    """Routers, in float32, and norms."""
    routers = sum(spec.sparse for spec in config.layers) * config.experts * (config.hidden_size + 1) * 4
    return routers + (len(config.layers) + 3) * 2 * (config.hidden_size + config.head_dim) * itemsize


def resident_unquantized_bytes(config: Config, mtp: bool, itemsize: int) -> int:
    """The same once loaded, when each query and key head has its own copy of its norm's weights."""
    routers = sum(spec.sparse for spec in config.layers) * config.experts * (config.hidden_size + 1) * 4
    block_norms = 2 * config.hidden_size + (config.heads + config.kv_heads) * config.head_dim
    norms = len(config.layers) * block_norms + config.hidden_size
    if mtp:
        norms += block_norms + 3 * config.hidden_size
    return routers + norms * itemsize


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

    def is_open(self, unit: Unit) -> bool:
        return len(self.choices[unit]) > 1

    def decide(self, unit: Unit) -> Format | None:
        """Fix a unit's format, leaving for the rest what they are expected to need.

        The source is read once, so later layers are known only by how the earlier ones turned out.
        """
        if unit.name not in self.decided:
            self.decided[unit.name] = self.forecast()[unit.name] if self.is_open(unit) else self.choices[unit][0]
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
                gain = sensitivities[unit] * (relative_error(current) - relative_error(format))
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
        """Of one more byte in each unit."""
        stored = sum(unit.weights for unit in self.choices)
        read = sum(unit.weights * unit.read_share for unit in self.choices)
        return {unit: (1 - READ_WEIGHT) / stored + READ_WEIGHT * unit.read_share / read for unit in self.choices}

    def _sensitivities(self) -> dict[Unit, float]:
        """As measured; or else the usual one, corrected by how the latest units of the same role turned out."""
        sensitivities = {}
        corrections = self._corrections()
        for unit in self.choices:
            expected = unit.sensitivity * corrections.get(unit.role, 1)
            sensitivities[unit] = self.measured.get(unit.name, expected)
        return sensitivities

    def _corrections(self) -> dict[str, float]:
        """For each role that has been measured, the typical ratio of measured to usual sensitivity."""
        ratios: dict[str, list[float]] = defaultdict(list)
        for unit in self.choices:
            if unit.name in self.measured:
                ratios[unit.role].append(self.measured[unit.name] / unit.sensitivity)

        corrections = {}
        for role, measured in ratios.items():
            # The first layer is seldom typical, so it has to outvote two that turned out as usual.
            history = [1.0, 1.0, *measured]
            corrections[role] = statistics.median(history[-RECENT_LAYERS:])
        return corrections


def relative_error(format: Format) -> float:
    """Squared rounding error, relative to PROBE's."""
    return GROUP_ERROR[format.group_size] * ((2**PROBE.bits - 1) / (2**format.bits - 1)) ** 2


def fitted(unit: Unit, format: Format, ranks: int = 1) -> Format | None:
    """`format`, with a smaller group if the unit's columns need one, on each rank that shares them."""
    columns = unit.columns // ranks if unit.name.endswith(("o_proj", "down_proj")) else unit.columns
    group_size = math.gcd(format.group_size, columns)
    return Format(format.bits, group_size) if group_size >= 32 else None


def ladder(unit: Unit, group_size: int | None, ranks: int, fewest_bits: int = 0) -> list[Format | None]:
    """Group 64 is the best trodden path on Metal; only experts, which are most of the bytes, also try 128."""
    if unit.role == "mtp":
        return [fitted(unit, Format(max(DRAFTER.bits, fewest_bits), group_size or DRAFTER.group_size), ranks)]
    sizes = [group_size] if group_size else [128, 64] if unit.stack else [64]
    formats = [Format(bits, size) for bits in BITS if bits >= fewest_bits for size in sizes]
    return list(dict.fromkeys(fitted(unit, format, ranks) for format in formats))
