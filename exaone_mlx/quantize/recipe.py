"""From what the user asked for to a plan, and what that plan means for a Mac."""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from .. import memory
from ..config import Config
from ..engine.request import check_number
from ..engine.step import DRAFT_HEAD
from ..errors import CapacityError, require
from ..model.cache import CacheLayout
from ..model.linear import Format
from ..model.sharding import narrowed
from ..units import GIB, format_bytes, parse_bytes
from .plan import BITS, Formats, Plan, Unit, all_units, fitted, ladder, table_units, unquantized_bytes

DEFAULT_EXPERT_BITS, DEFAULT_OTHER_BITS = 5, 6  # plain 4-bit breaks this model's reasoning
MAC_SIZES = (16, 24, 32, 48, 64, 96, 128, 192, 256, 512)


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `convert`. docs/converting.md describes them."""

    quantize: bool = True
    q_bits: int | None = None
    q_group_size: int | None = None
    bpw: float | None = None
    fit: str | int | None = None
    macs: int = 1
    context: int = 32768
    dtype: str | None = None
    calibration: bool = True
    calibration_data: str | Path | None = None

    def __post_init__(self) -> None:
        sizes = {
            "--no-quantize": not self.quantize or None,
            "--q-bits": self.q_bits,
            "--bpw": self.bpw,
            "--fit": self.fit,
        }
        given = [flag for flag, value in sizes.items() if value is not None]
        require(len(given) < 2, f"{' and '.join(given)} each set the size; give only one")
        require(self.q_bits in (None, *BITS), f"--q-bits must be one of {', '.join(map(str, BITS))}")
        require(self.q_group_size in (None, 32, 64, 128), "--q-group-size must be 32, 64 or 128")
        require(not self.calibration_data or self.calibrated, "--calibration-data needs a calibrated conversion")
        if self.bpw is not None:
            check_number("--bpw", self.bpw, 2, 16)
        if self.fit is not None:
            require(parse_bytes(self.fit) >= 2**20, f"--fit {self.fit} needs a unit, as in 128GB")
        check_number("--macs", self.macs, 1, whole=True)
        check_number("--context", self.context, 1, whole=True)

    @property
    def calibrated(self) -> bool:
        return self.quantize and self.calibration


class Recipe:
    def __init__(self, config: Config, mtp: bool, itemsize: int, options: Options) -> None:
        self.config, self.itemsize, self.options = config, itemsize, options
        self.units = all_units(config, mtp)
        self.fixed_bytes = unquantized_bytes(config, itemsize)
        self.weights = sum(unit.weights for unit in self.units)
        per_mac = narrowed(config, options.macs)
        self.caches = CacheLayout(per_mac, config.layers + (config.mtp,) * mtp, itemsize)
        self.context = min(options.context, config.context_length)
        self.mac = parse_bytes(options.fit) if options.fit else None
        self.note = ""
        self.plan = self._plan()

    def _plan(self) -> Plan:
        options = self.options
        if not options.quantize:
            return Plan({unit: [None] for unit in self.units}, self.itemsize)
        if options.bpw:
            return self._within(int(options.bpw * self.weights / 8) - self.fixed_bytes)
        if self.mac:
            return self._for_mac(self.mac)

        def usual(unit: Unit) -> Format | None:
            bits = options.q_bits or (DEFAULT_EXPERT_BITS if unit.stack else DEFAULT_OTHER_BITS)
            return fitted(unit, Format(bits, options.q_group_size or 64), options.macs)

        plan = Plan({unit: [usual(unit)] for unit in self.units}, self.itemsize)
        if options.q_bits:
            return plan
        installed = memory.physical_memory()
        if sys.platform == "darwin" and self._memory(plan.forecast()) > memory.usable_on_mac(installed):
            self.mac = installed
            self.note = (
                f"The default size does not fit this {installed // GIB} GB Mac, so this is the best model that does."
            )
            return self._for_mac(installed)
        return self._within(plan.budget) if options.calibrated else plan

    def _choices(self) -> dict[Unit, list[Format | None]]:
        return {unit: ladder(unit, self.options.q_group_size, self.options.macs) for unit in self.units}

    def _within(self, budget: int) -> Plan:
        plan = Plan(self._choices(), self.itemsize, max(1, budget))
        least = plan.nbytes(plan.forecast())
        require(least <= budget, f"this model needs at least {self.bits_per_weight(least):.3f} bits per weight")
        return plan

    def _for_mac(self, installed: int) -> Plan:
        choices = self._choices()
        smallest = {unit.name: options[0] for unit, options in choices.items()}
        # Calibration may yet give the tables, which every Mac holds whole, their largest format.
        cautious = smallest | {unit.name: choices[unit][-1] for unit in table_units(self.config)}
        spare = memory.usable_on_mac(installed) - self._memory(cautious)
        macs = f"{self.options.macs} Macs" if self.options.macs > 1 else "a Mac"
        message = (
            f"{macs} with {format_bytes(installed)} cannot hold this model: even at 2 bits it needs "
            f"{format_bytes(self._memory(cautious))} on each, beside macOS. Use --macs to plan for more."
        )
        require(spare >= 0, message, CapacityError)
        base = smallest if self.options.macs > 1 else cautious
        return Plan(choices, self.itemsize, Plan(choices, self.itemsize).nbytes(base) + spare * self.options.macs)

    def _memory(self, formats: Formats, context: int | None = None) -> int:
        """What each Mac needs while it runs the model."""
        tables = table_units(self.config)
        shared = {unit.name for unit in tables} | {"mtp.fc"}
        weights = sum(
            u.nbytes(formats[u.name], self.itemsize) // (1 if u.name in shared else self.options.macs)
            for u in self.units
        )
        draft_head = tables[1].nbytes(DRAFT_HEAD, self.itemsize)
        caches = self.caches.bytes_for(self.context if context is None else context)
        return (
            weights + self.fixed_bytes + draft_head + caches + memory.working_bytes(self.caches.config, self.itemsize)
        )

    def bits_per_weight(self, nbytes: int) -> float:
        return 8 * (nbytes + self.fixed_bytes) / self.weights

    def summary(self) -> "Summary":
        formats = self.plan.forecast()
        size, needed = self.plan.nbytes(formats), self._memory(formats)
        candidates = [gb * GIB for gb in MAC_SIZES]
        if self.mac:
            candidates.insert(0, self.mac)
        mac = next((installed for installed in candidates if needed <= memory.usable_on_mac(installed)), None)

        longest_context, sysctl = 0, None
        if mac:
            limit = memory.usable(memory.default_wired_on_mac(mac))
            if needed > limit:
                limit, sysctl = memory.usable_on_mac(mac), memory.wired_limit_command(mac)
            longest_context = self.caches.tokens_in(limit - needed + self.caches.bytes_for(self.context))
        return Summary(
            formats=self._count_formats(formats),
            size=size + self.fixed_bytes,
            bits_per_weight=self.bits_per_weight(size),
            read_per_token=self.plan.nbytes(formats, read=True) + self.fixed_bytes,
            memory=needed,
            context=self.context,
            macs=self.options.macs,
            mac=mac,
            longest_context=longest_context,
            wired_limit=sysctl,
            note=self.note,
        )

    def _count_formats(self, formats: Formats) -> dict[str, dict[str, int]]:
        roles: dict[str, Counter[str]] = defaultdict(Counter)
        for unit in self.units:
            format = formats[unit.name]
            name = f"{format.bits}-bit/{format.group_size}" if format else "unquantized"
            roles[unit.role][name] += 1
        return {role: dict(sorted(counts.items())) for role, counts in roles.items()}


@dataclass(frozen=True)
class Summary:
    formats: dict[str, dict[str, int]]  # for each role, how many units have each format
    size: int
    bits_per_weight: float
    read_per_token: int
    memory: int
    context: int
    macs: int
    mac: int | None
    longest_context: int
    wired_limit: str | None
    note: str

    def lines(self) -> list[str]:
        each = f" on each of {self.macs} Macs" if self.macs > 1 else ""
        rows = {
            role: ", ".join(f"{count} x {name}" for name, count in counts.items())
            for role, counts in self.formats.items()
        }
        rows["size"] = f"{format_bytes(self.size)}, {self.bits_per_weight:.2f} bits per weight"
        rows["read per token"] = format_bytes(self.read_per_token)
        rows["memory"] = f"{format_bytes(self.memory)}{each} with a {self.context}-token context"
        if self.mac:
            rows["longest context"] = f"{self.longest_context} tokens with {self.mac / GIB:g} GB{each}"
        if self.wired_limit:
            rows["run first"] = self.wired_limit
        return [*filter(None, [self.note]), *(f"{name:<18}{value}" for name, value in rows.items())]
