"""Sizes, counts, durations and tables, as people write them."""

import re
from collections.abc import Sequence

from ..errors import InputError

GIB = 2**30
SUFFIXES = {"": 1, "K": 2**10, "M": 2**20, "G": GIB, "T": 2**40}


def parse_bytes(size: str | int) -> int:
    """A GB is 2**30 bytes, as Apple counts memory."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", str(size).strip().upper())
    if not match:
        raise InputError(f"{size!r} is not a size; write it like 128GB or 512MB")
    return int(float(match[1]) * SUFFIXES[match[2]])


def format_bytes(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if abs(count) >= GIB else f"{count / 2**20:.1f} MiB"


def parse_tokens(count: str) -> int:
    """A K is 1024 tokens, as model cards count context."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?= *[KM])|\d+) *([KM]?)", count.strip().upper())
    if not match:
        raise InputError(f"{count!r} is not a number of tokens; write it like 65536 or 128K")
    return int(float(match[1]) * SUFFIXES[match[2]])


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
