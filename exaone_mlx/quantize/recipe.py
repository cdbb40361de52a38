"""From what the user asked for to a plan, and what that plan means for a Mac."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from .. import memory
from ..checks import check_number
from ..config import Config
from ..errors import CapacityError, require
from ..memory_plan import MemoryPlan, draft_head_bytes
from ..model.cache import CacheLayout
from ..model.linear import Format
from ..model.sharding import narrowed
from ..units import GIB, format_bytes, parse_bytes
from .plan import (
    BITS,
    Formats,
    Plan,
    Unit,
    all_units,
    fitted,
    ladder,
    resident_unquantized_bytes,
    table_units,
    unquantized_bytes,
)

DEFAULT_EXPERT_BITS, DEFAULT_OTHER_BITS = 5, 6  # plain 4-bit breaks this model's reasoning
RISK = (
    "Reasoning is at risk at this size, which goes down to {bits} bits. At a plain 4 bits K-EXAONE rarely ends its "
    "reasoning, so replies run on and on. {check}"
)
CHECK_THE_REPORT = "Calibration should help: compare P(</think>) with the original's in the quality report."
NO_REPORT = "Without calibration nothing lessens that, and no report measures it."
DEFAULT_CONTEXT = 65536  # a coding agent's first prompt alone is about 20K tokens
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
    context: int | None = None
    kv_bits: int | None = None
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
        if self.context is not None:
            check_number("--context", self.context, 1, whole=True)
        require(self.kv_bits in (None, 4, 8), "--kv-bits must be 4 or 8")

    @property
    def calibrated(self) -> bool:
        return self.quantize and self.calibration

    @property
    def default_size(self) -> bool:
        return self.quantize and not (self.q_bits or self.bpw or self.fit)


class Recipe:
    """It depends on the model and the options, and never on the machine that converts."""

    def __init__(self, config: Config, mtp: bool, itemsize: int, options: Options, budget: int | None = None) -> None:
        """`budget` is the size that an unfinished conversion began with. It holds even if we would now plan another."""
        self.config, self.mtp, self.itemsize, self.options = config, mtp, itemsize, options
        self.units = all_units(config, mtp)
        self.fixed_bytes = unquantized_bytes(config, itemsize)
        self.weights = sum(unit.weights for unit in self.units)
        per_mac = narrowed(config, options.macs)
        self.caches = CacheLayout(per_mac, config.layers + (config.mtp,) * mtp, itemsize, options.kv_bits)
        self.context = min(options.context or DEFAULT_CONTEXT, config.context_length)
        self.mac = parse_bytes(options.fit) if options.fit else None
        self.plan = self._plan(budget)

    def _plan(self, budget: int | None) -> Plan:
        options = self.options
        if not options.quantize:
            return Plan({unit: [None] for unit in self.units}, self.itemsize)
        uniform = self._uniform(options.q_bits)
        if options.q_bits:
            return uniform
        if options.bpw:
            return self._within(budget or int(options.bpw * self.weights / 8) - self.fixed_bytes)
        if self.mac:
            return self._within(budget) if budget else self._for_mac(self.mac)
        budget = budget or uniform.budget
        if budget == uniform.budget and not options.calibrated:
            return uniform
        return self._within(budget)

    def _uniform(self, bits: int | None) -> Plan:
        """The same bits everywhere; without `bits`, the default's for experts and for the rest."""
        choices: dict[Unit, list[Format | None]] = {}
        for unit in self.units:
            default_bits = DEFAULT_EXPERT_BITS if unit.stack else DEFAULT_OTHER_BITS
            format = Format(bits or default_bits, self.options.q_group_size or 64)
            choices[unit] = [fitted(unit, format, self.options.macs)]
        return Plan(choices, self.itemsize)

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
        message = (
            f"{_macs(self.options.macs, installed)} cannot hold this model: even at 2 bits it needs "
            f"{format_bytes(self._memory(cautious))} on each, beside macOS. Use --macs to plan for more."
        )
        require(spare >= 0, message, CapacityError)
        base = smallest if self.options.macs > 1 else cautious
        return Plan(choices, self.itemsize, Plan(choices, self.itemsize).nbytes(base) + spare * self.options.macs)

    def _memory_plan(self, formats: Formats) -> MemoryPlan:
        """Of each Mac, with `load`'s default settings."""
        embedding, head = table_units(self.config)
        whole = {embedding.name, head.name, "mtp.fc"}  # the rest is split between the Macs
        weights = resident_unquantized_bytes(self.caches.config, self.mtp, self.itemsize)
        for unit in self.units:
            nbytes = unit.nbytes(formats[unit.name], self.itemsize)
            weights += nbytes if unit.name in whole else nbytes // self.options.macs
        if self.mtp:
            weights += draft_head_bytes(self.config, head.nbytes(formats[head.name], self.itemsize))
        return MemoryPlan(self.caches, weights)

    def _memory(self, formats: Formats) -> int:
        return self._memory_plan(formats).needed(self.context)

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
            sysctl = _sysctl(needed, mac)
            wired = memory.most_wired_on_mac(mac) if sysctl else memory.default_wired_on_mac(mac)
            longest_context = self._memory_plan(formats).context(memory.usable(wired))
        return Summary(
            formats=self._count_formats(formats),
            size=size + self.fixed_bytes,
            bits_per_weight=self.bits_per_weight(size),
            read_per_token=self.plan.nbytes(formats, read=True) + self.fixed_bytes,
            memory=needed,
            context=self.context,
            kv_bits=self.options.kv_bits,
            macs=self.options.macs,
            mac=mac,
            longest_context=longest_context,
            wired_limit=sysctl,
            risk=self._risk(formats),
        )

    def _risk(self, formats: Formats) -> str:
        """A plan is small if it is under the default's size, and takes part of the trunk under its bits."""
        trunk = [formats[unit.name] for unit in self.units if unit.role != "mtp"]
        fewest = min((format.bits for format in trunk if format), default=DEFAULT_EXPERT_BITS)
        if fewest >= DEFAULT_EXPERT_BITS or self.plan.budget >= self._uniform(None).budget:
            return ""
        check = CHECK_THE_REPORT if self.options.calibrated else NO_REPORT
        return RISK.format(bits=fewest, check=check)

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
    kv_bits: int | None  # what `load` must be given, for that context to fit
    macs: int
    mac: int | None
    longest_context: int
    wired_limit: str | None
    risk: str  # what a small plan may cost; empty for others
    note: str = ""  # the choice to make, on a Mac that cannot hold the default

    @property
    def warnings(self) -> list[str]:
        return [text for text in (self.note, self.risk) if text]

    def lines(self) -> list[str]:
        each = f" on each of {self.macs} Macs" if self.macs > 1 else ""
        rows = {
            role: ", ".join(f"{count} x {name}" for name, count in counts.items())
            for role, counts in self.formats.items()
        }
        rows["size"] = f"{format_bytes(self.size)}, {self.bits_per_weight:.2f} bits per weight"
        rows["read per token"] = format_bytes(self.read_per_token)
        rows["memory"] = f"{format_bytes(self.memory)}{each} with a {self.context}-token context"
        if self.kv_bits:
            rows["run with"] = f"--kv-bits {self.kv_bits}, or less context will fit"
        if self.mac:
            rows["longest context"] = f"{self.longest_context} tokens with {self.mac / GIB:g} GB{each}"
            if self.wired_limit:
                rows["run first"] = f"on {_macs(self.macs, self.mac)}: {self.wired_limit}"
        return [*(f"{name:<18}{value}" for name, value in rows.items()), *self.warnings]


@dataclass(frozen=True)
class MacAdvice:
    """How to convert a model for one size of Mac."""

    default_fits: bool
    fit: str | None  # the value for --fit, where the default does not fit and a smaller size does
    summary: Summary | None  # of whichever fits; None if nothing does
    sysctl: str | None  # to run first, if that size needs more than the default wired limit


def advise(
    config: Config, installed: int, mtp: bool = True, itemsize: int = 2, options: Options | None = None
) -> MacAdvice:
    """Plans from the config alone. `options` must leave the size at its default."""
    options = options or Options()
    summary, fit = Recipe(config, mtp, itemsize, options).summary(), None
    if summary.memory > memory.usable_on_mac(installed):
        fit = f"{installed / GIB:g}GB"
        try:
            summary = Recipe(config, mtp, itemsize, replace(options, fit=fit)).summary()
        except CapacityError:
            return MacAdvice(default_fits=False, fit=None, summary=None, sysctl=None)
    sysctl = _sysctl(summary.memory, installed)
    return MacAdvice(default_fits=fit is None, fit=fit, summary=summary, sysctl=sysctl)


def choice_on_mac(default: Summary, advice: MacAdvice, installed: int) -> str:
    """What someone whose Mac cannot hold the default size may do."""
    keep = f"It runs on {_macs(default.macs, default.mac)}." if default.mac else "It needs more Macs; see --macs."
    if advice.summary:
        size = f"{format_bytes(advice.summary.size)}, {advice.summary.bits_per_weight:.1f} bits per weight"
        shrink = f"Or convert with --fit {advice.fit} ({size}). {advice.summary.risk}".strip()
    else:
        shrink = "No smaller size fits here either, even at 2 bits."
    return (
        f"The default size does not fit this {installed / GIB:g} GB Mac: it needs {format_bytes(default.memory)}, "
        f"and the Mac can give it {format_bytes(memory.usable_on_mac(installed))}.\n"
        f"- Go on with the default, which keeps its quality. {keep}\n"
        f"- {shrink}"
    )


def _sysctl(needed: int, installed: int) -> str | None:
    fits_as_it_is = needed <= memory.usable(memory.default_wired_on_mac(installed))
    return None if fits_as_it_is else memory.wired_limit_command(installed)


def _macs(count: int, installed: int) -> str:
    macs = f"{count} Macs" if count > 1 else "a Mac"
    return f"{macs} with {installed / GIB:g} GB"
