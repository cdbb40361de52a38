"""What the user asks of a conversion."""

from dataclasses import dataclass
from pathlib import Path

from ..checks import check_number
from ..errors import require
from ..units import parse_bytes
from .plan import BITS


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
