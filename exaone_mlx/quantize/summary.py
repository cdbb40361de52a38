"""A plan, as it is shown to the user."""

from dataclasses import dataclass

from ..streaming.projection import SSD_RATE
from ..units import GIB, format_bytes


@dataclass(frozen=True)
class Summary:
    formats: dict[str, dict[str, int]]  # for each role, how many units have each format
    size: int
    expert_size: int  # of the routed experts, which a Mac may stream from its SSD
    bits_per_weight: float
    read_per_token: int
    memory: int
    context: int
    kv_bits: int | None  # what `load` must be given, for that context to fit
    macs: int
    mac: int | None
    longest_context: int
    wired_limit: str | None
    streamed_speeds: dict[int, float]  # projected tokens a second, by the GB of a Mac too small to hold it
    risk: str  # what a small plan may cost; empty for others
    note: str = ""  # the choice to make, on a Mac that cannot hold the default

    @property
    def warnings(self) -> list[str]:
        return [text for text in (self.note, self.risk) if text]

    def lines(self) -> list[str]:
        """They are read on any Mac, in the model card too. So they have no `sysctl`, whose limit suits only one."""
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
            speeds = ", ".join(f"{speed:.1f} with {gb} GB" for gb, speed in self.streamed_speeds.items())
            rows["streamed"] = f"projected tokens a second, with experts on a {SSD_RATE / 1e9:g} GB/s SSD: {speeds}"
        return [*(f"{name:<18}{value}" for name, value in rows.items()), *self.warnings]


def name_macs(count: int, installed: int) -> str:
    macs = f"{count} Macs" if count > 1 else "a Mac"
    return f"{macs} with {installed / GIB:g} GB"
