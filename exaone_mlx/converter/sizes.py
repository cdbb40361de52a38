"""The sizes that are worth having on this Mac, and the one that we recommend: for a dry run, `doctor` and `setup`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..checkpoint.drafter import ORIGINALS
from ..config import Config
from ..errors import CapacityError, InputError
from ..machine import memory
from ..model.synthetic import REAL_WIDTH, raw_config
from ..streaming.projection import MAX_RATE, SSD_RATE, ULTRA_RATE, Speed, project_speed
from ..support.units import GIB, format_bytes, table
from .options import Options
from .recipe import Recipe, Summary

Keywords = dict[str, Any]
ORIGINAL = ORIGINALS[48, 128]
READY_MADE, READY_MADE_BITS = "mlx-community/K-EXAONE-236B-A23B-6bit", 6
WORKING_ROOM = 22 * GIB  # of disk, for the 236B model: two downloaded layers, the embedding, and the journal
SHORTEST_CONTEXT = 16384  # tokens: a size that leaves less has no room to reason, and is not offered
SMALLEST_ULTRA = 192 * GIB  # no Max chip has this much memory

# By KL on a trained 1.3B MoE, which docs/performance.md has. K-EXAONE is known to end its reasoning at mlx-lm's 5 bits.
LIKE_6_BITS, LIKE_5_BITS, AT_RISK = "like mlx-lm's 6 bits", "like mlx-lm's 5 bits", "reasoning at risk"


@dataclass(frozen=True)
class Choice:
    """One size on this Mac. Sizes are in bytes."""

    keywords: Keywords | None  # for `convert`; None for READY_MADE, which is only downloaded
    summary: Summary
    quality: str
    speed: Speed  # once the wired limit is raised
    sysctl: str | None  # the command that raises it, if that would give more speed or context
    download: int
    disk: int

    @property
    def flags(self) -> str:
        if self.keywords is None:
            return "mlx-lm's, ready-made"
        return " ".join(f"--{name} {value}" for name, value in self.keywords.items()) or "the default"


@dataclass(frozen=True)
class Advice:
    installed: int
    is_ultra: bool
    disk_rate: float
    choices: list[Choice]  # the one that we recommend comes first; empty if no size runs

    def lines(self) -> list[str]:
        mac = f"this {self.installed / GIB:.0f} GB Mac"
        if not self.choices:
            return [f"No size of this model runs on {mac} with a useful context, even with its experts on the disk."]
        header = ["", "Size", "Bits", "Quality", "Tokens a second", "Experts", "Context", "Download", "Disk"]
        rows = [[number, *_cells(choice)] for number, choice in enumerate(self.choices, 1)]
        assumed = "an Ultra chip" if self.is_ultra else "a Max chip"
        if any(choice.speed.is_streamed for choice in self.choices):
            assumed += f" and a {self.disk_rate / 1e9:.1f} GB/s disk"
        raised = ", after the sysctl" if any(choice.sysctl for choice in self.choices) else ""
        lines = [
            f"For {mac} we recommend size 1: {self.choices[0].flags}.",
            "",
            table(header, rows),
            "",
            f"Speeds are projected for {assumed}, with no drafts{raised}. Quality was compared on a smaller model.",
        ]
        if self.choices[-1].keywords is None:
            lines.append(f"The ready-made one runs with `--model {READY_MADE} --drafter {ORIGINAL}`.")
        return lines

    def note_on_default(self) -> str:
        """For someone who is converting to the default size. Empty if we would too."""
        if not self.choices:
            return self.lines()[0]
        best = self.choices[0]
        if not best.keywords:
            return ""
        default = next((choice for choice in self.choices if choice.keywords == {}), None)
        fate = "and cannot run on it"
        if default:
            fate = f"which will stream its experts from the SSD at a projected {default.speed} tokens a second"
        return (
            f"The default size does not fit this {self.installed / GIB:.0f} GB Mac, {fate}. "
            f"We recommend {best.flags}, which is projected to give {best.speed}."
        )


def _cells(choice: Choice) -> list[object]:
    speed = choice.speed
    return [
        choice.flags,
        f"{choice.summary.bits_per_weight:.1f}",
        choice.quality,
        speed,
        "from the SSD" if speed.is_streamed else "in memory",
        f"{speed.longest_context // 1024}K",
        format_bytes(choice.download) if choice.download else "none",
        format_bytes(choice.disk),
    ]


def advise(name: str, source: Recipe, download: int, working_room: int, disk_rate: float = SSD_RATE) -> Advice:
    """For the checkpoint of that name, whatever size the recipe for it has. Nothing is read.

    We recommend the default size where it stays in memory, and elsewhere the smallest size that is safe for reasoning.
    """
    installed = memory.physical_memory()
    is_ultra = installed >= SMALLEST_ULTRA or "Ultra" in str(mx.device_info().get("device_name"))
    memory_rate = ULTRA_RATE if is_ultra else MAX_RATE
    command, limit_now = memory.command_to_raise_limit(), memory.device_memory()
    limit = memory.usable_on_mac(installed) if command else limit_now

    def speed_within(summary: Summary, limit: int) -> Speed | None:
        sizes = (summary.size, summary.expert_size)
        return project_speed(source.config, *sizes, limit, disk_rate=disk_rate, memory_rate=memory_rate)

    choices = []
    for keywords, summary, quality in _candidates(name, source, installed, limit):
        speed = speed_within(summary, limit)
        if speed and speed.longest_context >= min(SHORTEST_CONTEXT, source.config.context_length):
            sysctl = command if speed != speed_within(summary, limit_now) else None
            costs = (summary.size, summary.size) if keywords is None else (download, summary.size + working_room)
            choices.append(Choice(keywords, summary, quality, speed, sysctl, *costs))
    return Advice(installed, is_ultra, disk_rate, choices)


def advise_on_236b(disk_rate: float = SSD_RATE) -> Advice:
    """For LG's original on the Hub, with no network."""
    recipe = Recipe(Config.parse(raw_config(REAL_WIDTH)), mtp=True, itemsize=mx.bfloat16.size, options=Options())
    return advise(ORIGINAL, recipe, recipe.weights * mx.bfloat16.size + recipe.fixed_bytes, WORKING_ROOM, disk_rate)


def _candidates(
    name: str, source: Recipe, installed: int, limit: int
) -> Iterator[tuple[Keywords | None, Summary, str]]:
    """The keywords, plan and quality of each size, best first."""

    def plan(**keywords: Any) -> Summary:
        return Recipe(source.config, source.mtp, source.itemsize, Options(**keywords), stored=source.stored).summary()

    default, safe = plan(), {"bpw": source.smallest_safe_bpw}
    default_quality = LIKE_5_BITS if source.has_coarse_source else LIKE_6_BITS
    default_fits = default.memory <= limit
    if default_fits:
        yield {}, default, default_quality
    with suppress(InputError):  # a toy's tables alone may be larger than that
        yield safe, plan(**safe), LIKE_5_BITS
    if not default_fits:
        yield {}, default, default_quality
        fit = {"fit": f"{installed / GIB:g}GB"}
        with suppress(CapacityError):
            if (in_memory := plan(**fit)).bits_per_weight < source.smallest_safe_bpw:
                yield fit, in_memory, AT_RISK
    elif name == ORIGINAL and (ready_made := plan(q_bits=READY_MADE_BITS)).memory <= limit:
        yield None, ready_made, "mlx-lm's 6 bits"
