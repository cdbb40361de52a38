"""Which conversion suits a Mac."""

from dataclasses import dataclass, replace

from ..config import Config
from ..errors import CapacityError
from ..machine import memory
from ..support.units import GIB, format_bytes
from .options import Options
from .recipe import Recipe, Summary, name_macs, sysctl_for


@dataclass(frozen=True)
class MacAdvice:
    """How to convert a model for one size of Mac."""

    default_fits: bool
    fit: str | None  # the value for --fit, where the default does not fit and a smaller size does
    summary: Summary | None  # of the size that fits; None if no size does
    sysctl: str | None  # the command to run first, if that size needs more than the default wired limit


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
    sysctl = sysctl_for(summary.memory, installed)
    return MacAdvice(default_fits=fit is None, fit=fit, summary=summary, sysctl=sysctl)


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


def choice_on_this_mac(recipe: Recipe, default: Summary) -> str:
    """What the user may do if this Mac cannot hold the default size. Empty if it can."""
    installed = memory.physical_memory()
    advice = advise(recipe.config, installed, recipe.mtp, recipe.itemsize, recipe.options)
    if advice.default_fits:
        return ""
    usable = memory.usable_on_mac(installed)

    keep = "For full speed it needs more Macs; see --macs."
    if default.mac:
        keep = f"At full speed it runs on {name_macs(default.macs, default.mac)}."
    if _can_stream(default, usable):
        keep = f"This Mac will stream its experts from the SSD, which needs no flag but is slower. {keep}"

    shrink = "No smaller size fits in memory here either, even at 2 bits."
    if smaller := advice.summary:
        size = f"{format_bytes(smaller.size)}, {smaller.bits_per_weight:.1f} bits per weight"
        shrink = f"Or, to hold it all in memory, convert with --fit {advice.fit} ({size}). {smaller.risk}".strip()
    return (
        f"The default size does not fit this {installed / GIB:g} GB Mac: it needs {format_bytes(default.memory)}, "
        f"and the Mac can give it {format_bytes(usable)}.\n"
        f"- Go on with the default, which keeps its quality. {keep}\n"
        f"- {shrink}"
    )
