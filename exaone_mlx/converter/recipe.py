"""From what the user asked for to a plan, and what that plan means for a Mac."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ..config import Config
from ..errors import CapacityError, require
from ..machine import memory
from ..machine.plan import MemoryPlan, draft_head_bytes
from ..model.cache import CacheLayout
from ..model.linear import Format
from ..model.sharding import narrowed
from ..streaming.projection import SSD_RATE, Speed, project_speed
from ..support.units import GIB, format_bytes, parse_bytes
from .options import Options
from .plan import (
    BITS,
    Formats,
    Plan,
    Unit,
    all_units,
    fitted,
    floor_outside_experts,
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
CHECK_THE_REPORT = "Calibration should help, and the quality report at its end gives a verdict."
NO_REPORT = "Without calibration nothing lessens that, and no report measures it."
SMALLEST_SAFE_BPW = 4.5  # calibrated, it matched the KL of mlx-lm's 5 bits, at which this model ends its reasoning
SMALLEST_SAFE_BPW_FROM_6_BITS = 4.9  # projected: such a source's KL, a third of that, adds to ours
SHOULD_END = (
    "Reasoning should still end at this size, which should match mlx-lm's 5 bits, going by a smaller model. "
    "Nobody has tried that on K-EXAONE, so read the verdict in the quality report."
)
DEFAULT_CONTEXT = 65536  # a coding agent's first prompt alone is about 20K tokens
MAC_SIZES = (16, 24, 32, 48, 64, 96, 128, 192, 256, 512)  # in GB
SMALLEST_STREAMING_MAC = 64  # in GB. A summary gives no streamed speed for a smaller Mac.


@dataclass(frozen=True)
class Summary:
    """What a plan means for a Mac. Sizes are in bytes."""

    formats: dict[str, dict[str, int]]  # for each role, how many units have each format
    size: int
    expert_size: int  # of the routed experts, which a Mac may stream from its SSD
    bits_per_weight: float
    read_per_token: int
    memory: int
    context: int
    kv_bits: int | None  # what `load` must be given, for that context to fit
    macs: int
    mac: int | None  # the installed memory of the Mac that was asked for, or of the smallest that holds the model
    longest_context: int
    wired_limit: str | None
    streamed_speeds: dict[int, Speed]  # by the GB of a Mac too small to hold it
    risk: str  # what a small plan may cost; empty for other plans
    note: str = ""  # the choice to make, on a Mac that cannot hold the default

    @property
    def warnings(self) -> list[str]:
        return [text for text in (self.note, self.risk) if text]

    def lines(self) -> list[str]:
        """The model card has these lines too, so they give no `sysctl` command, whose limit suits only one Mac."""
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
                rows["longest context"] += ", after the sysctl that `exaone-mlx doctor --model` gives there"
        if self.streamed_speeds:
            speeds = ", ".join(f"{speed} with {gb} GB" for gb, speed in self.streamed_speeds.items())
            rows["streamed"] = f"projected tokens a second, with experts on a {SSD_RATE / 1e9:g} GB/s SSD: {speeds}"
        return [*(f"{name:<18}{value}" for name, value in rows.items()), *self.warnings]


def name_macs(count: int, installed: int) -> str:
    macs = f"{count} Macs" if count > 1 else "a Mac"
    return f"{macs} with {installed / GIB:g} GB"


class Recipe:
    """The plan for a model and some options. It never depends on the machine that converts."""

    def __init__(
        self,
        config: Config,
        mtp: bool,
        itemsize: int,
        options: Options,
        budget: int | None = None,
        stored: Formats | None = None,
    ) -> None:
        """`budget` is the size that an unfinished conversion began with. It holds even if we would now plan another.

        `stored` has the source's own formats, which matter if it is a conversion.
        """
        self.stored = stored or {}
        self.config, self.mtp, self.itemsize, self.options = config, mtp, itemsize, options
        self.units = all_units(config, mtp)
        self.fixed_bytes = unquantized_bytes(config, itemsize)
        self.weights = sum(unit.weights for unit in self.units)
        per_mac = narrowed(config, options.macs)
        layers = (*config.layers, config.mtp) if mtp else config.layers
        self.caches = CacheLayout(per_mac, layers, itemsize, options.kv_bits)
        self.context = min(options.context or DEFAULT_CONTEXT, config.context_length)
        self.mac = parse_bytes(options.fit) if options.fit else None
        self.fewest_bits = 0  # of any matrix. Only a plan of the default's size, or more, has such a floor.
        self.plan = self._plan(budget)

    def _plan(self, budget: int | None) -> Plan:
        options = self.options
        if not options.quantize:
            return Plan({unit: [None] for unit in self.units}, self.itemsize)
        uniform = self._uniform(options.q_bits)
        if options.q_bits:
            return uniform
        if options.default_size and not options.calibrated and budget in (None, uniform.budget):
            return uniform
        if budget:
            return self._within(budget)
        if options.bpw:
            return self._for_bits_per_weight(options.bpw)
        return self._for_mac(self.mac) if self.mac else self._within(uniform.budget)

    def _uniform(self, bits: int | None) -> Plan:
        """The same bits everywhere; without `bits`, the default's for experts and for the rest."""
        choices: dict[Unit, list[Format | None]] = {}
        for unit in self.units:
            default_bits = DEFAULT_EXPERT_BITS if unit.stack else DEFAULT_OTHER_BITS
            format = Format(bits or default_bits, self.options.q_group_size or 64)
            choices[unit] = self._up_to_stored(unit, [fitted(unit, format, self.options.macs)])
        return Plan(choices, self.itemsize)

    def _choices(self, fewest_bits: int = 0) -> dict[Unit, list[Format | None]]:
        floor = max(fewest_bits, floor_outside_experts(self.units))
        choices = {}
        for unit in self.units:
            fewest = fewest_bits if unit.stack or unit.role == "mtp" else floor
            choices[unit] = self._up_to_stored(unit, ladder(unit, self.options.q_group_size, self.options.macs, fewest))
        return choices

    def _up_to_stored(self, unit: Unit, formats: list[Format | None]) -> list[Format | None]:
        """More bits than a quantized source has would restore nothing, so its own format takes their place."""
        stored = self.stored.get(unit.name)
        if stored is None:
            return formats
        largest = fitted(unit, Format(stored.bits, self.options.q_group_size or stored.group_size), self.options.macs)
        return list(dict.fromkeys(format if format and format.bits < stored.bits else largest for format in formats))

    def _within(self, budget: int) -> Plan:
        if budget >= self._uniform(None).budget:
            self.fewest_bits = DEFAULT_EXPERT_BITS
        return Plan(self._choices(self.fewest_bits), self.itemsize, max(1, budget))

    def _for_bits_per_weight(self, bits: float) -> Plan:
        budget = int(bits * self.weights / 8) - self.fixed_bytes
        plan = self._within(budget)
        least = plan.nbytes(plan.forecast())
        require(least <= budget, f"this model needs at least {self._bits_per_weight(least):.3f} bits per weight")
        return plan

    def _for_mac(self, installed: int) -> Plan:
        choices = self._choices()
        smallest = {unit.name: formats[0] for unit, formats in choices.items()}
        # Calibration may yet give the tables, which every Mac holds whole, their largest format.
        cautious = smallest | {unit.name: choices[unit][-1] for unit in table_units(self.config)}
        spare = memory.usable_on_mac(installed) - self._memory(cautious)
        message = (
            f"{name_macs(self.options.macs, installed)} cannot hold this model: even with 2-bit experts it needs "
            f"{format_bytes(self._memory(cautious))} on each, beside macOS. Use --macs to plan for more."
        )
        require(spare >= 0, message, CapacityError)
        base = smallest if self.options.macs > 1 else cautious
        budget = Plan(choices, self.itemsize).nbytes(base) + spare * self.options.macs
        return self._within(budget)

    def _memory_plan(self, formats: Formats) -> MemoryPlan:
        """The memory plan of each Mac, with `load`'s default settings."""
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

    def _streamed_speeds(self, size: int, expert_size: int) -> dict[int, Speed]:
        macs = [gb for gb in MAC_SIZES if gb >= SMALLEST_STREAMING_MAC and self.options.macs == 1]
        speeds = {gb: project_speed(self.config, size, expert_size, memory.usable_on_mac(gb * GIB)) for gb in macs}
        return {gb: speed for gb, speed in speeds.items() if speed and speed.is_streamed}

    def _bits_per_weight(self, nbytes: int) -> float:
        return 8 * (nbytes + self.fixed_bytes) / self.weights

    def summary(self) -> Summary:
        formats = self.plan.forecast()
        size, needed = self.plan.nbytes(formats), self._memory(formats)
        expert_size = sum(unit.nbytes(formats[unit.name], self.itemsize) for unit in self.units if unit.stack)
        candidates = [gb * GIB for gb in MAC_SIZES]
        if self.mac:
            candidates.insert(0, self.mac)
        mac = next((installed for installed in candidates if needed <= memory.usable_on_mac(installed)), None)

        longest_context, sysctl = 0, None
        if mac:
            sysctl = sysctl_for(needed, mac)
            wired = memory.most_wired_on_mac(mac) if sysctl else memory.default_wired_on_mac(mac)
            longest_context = self._memory_plan(formats).context(memory.usable(wired))
        return Summary(
            formats=self._count_formats(formats),
            size=size + self.fixed_bytes,
            expert_size=expert_size,
            bits_per_weight=self._bits_per_weight(size),
            read_per_token=self.plan.nbytes(formats, read=True) + self.fixed_bytes,
            memory=needed,
            context=self.context,
            kv_bits=self.options.kv_bits,
            macs=self.options.macs,
            mac=mac,
            longest_context=longest_context,
            wired_limit=sysctl,
            streamed_speeds=self._streamed_speeds(size + self.fixed_bytes, expert_size),
            risk=self._risk(formats),
        )

    @property
    def has_coarse_source(self) -> bool:
        """Whether the source is a conversion whose own error matters. At 8 bits that is too small to."""
        formats = (self.stored.get(unit.name) for unit in self.units if unit.role != "mtp")
        return any(format and format.bits < max(BITS) for format in formats)

    @property
    def smallest_safe_bpw(self) -> float:
        return SMALLEST_SAFE_BPW_FROM_6_BITS if self.has_coarse_source else SMALLEST_SAFE_BPW

    def _risk(self, formats: Formats) -> str:
        """The warning for a plan that takes part of the trunk under the default's bits."""
        trunk = [formats[unit.name] for unit in self.units if unit.role != "mtp"]
        fewest = min((format.bits for format in trunk if format), default=DEFAULT_EXPERT_BITS)
        if fewest >= DEFAULT_EXPERT_BITS:
            return ""
        is_large_enough = round(self._bits_per_weight(self.plan.nbytes(formats)), 1) >= self.smallest_safe_bpw
        if is_large_enough and self.options.calibrated and not self.options.q_bits:
            return SHOULD_END
        check = CHECK_THE_REPORT if self.options.calibrated else NO_REPORT
        return RISK.format(bits=fewest, check=check)

    def _count_formats(self, formats: Formats) -> dict[str, dict[str, int]]:
        roles: dict[str, Counter[str]] = defaultdict(Counter)
        for unit in self.units:
            format = formats[unit.name]
            name = f"{format.bits}-bit/{format.group_size}" if format else "unquantized"
            roles[unit.role][name] += 1
        return {role: dict(sorted(counts.items())) for role, counts in roles.items()}


def sysctl_for(needed: int, installed: int) -> str | None:
    fits_as_it_is = needed <= memory.usable(memory.default_wired_on_mac(installed))
    return None if fits_as_it_is else memory.wired_limit_command(installed)


def sysctl_on_this_mac(summary: Summary) -> str | None:
    """The command that this Mac needs to hold the conversion, or to stream it faster. None if it would not help."""
    installed = memory.physical_memory()
    is_promised = summary.wired_limit and summary.mac == installed  # the longest context counts on the raised limit
    is_short = summary.memory > memory.device_memory()
    usable = memory.usable_on_mac(installed)
    can_run = summary.memory <= usable or _can_stream(summary, usable)
    return memory.command_to_raise_limit() if is_promised or (is_short and can_run) else None


def _can_stream(summary: Summary, usable: int) -> bool:
    return summary.macs == 1 and summary.memory - summary.expert_size < usable
