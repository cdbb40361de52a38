"""What the user asks of a conversion."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from ..errors import check_number, require
from ..support.units import parse_bytes, parse_tokens
from .plan import BITS

MLX_LM_KEYWORDS = ("q_mode", "quant_predicate", "dequantize", "trust_remote_code")
ONLY_AFFINE = (
    "--q-mode can only be affine, which is what calibration rounds to. For the size of mxfp4, nvfp4 or mxfp8, use "
    "--bpw 4.25, --bpw 4.5 or --bpw 8.25. A model that mlx_lm.convert made in those modes also loads"
)
NO_PREDICATE = "--quant-predicate is not used here: give a size with --bpw or --fit, and bits go where they help most"
NO_DEQUANTIZING = (
    "--dequantize cannot restore what rounding lost: convert the original with --no-quantize, "
    "or use mlx_lm.convert --dequantize"
)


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

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """None stands for the default. mlx-lm's other keywords are known too."""
        given = {name: value for name, value in keywords.items() if value is not None}
        given.pop("trust_remote_code", None)  # no code of a source is ever run
        require(given.pop("q_mode", "affine") == "affine", ONLY_AFFINE)
        require(not given.pop("quant_predicate", None), NO_PREDICATE)
        require(not given.pop("dequantize", False), NO_DEQUANTIZING)
        unknown = keywords.keys() - {field.name for field in fields(cls)} - set(MLX_LM_KEYWORDS)
        require(not unknown, f"unknown option: {', '.join(sorted(unknown))}")
        if isinstance(given.get("context"), str):
            given["context"] = parse_tokens(given["context"])
        return cls(**given)

    def __post_init__(self) -> None:
        sizes = {
            "--no-quantize": not self.quantize,
            "--q-bits": self.q_bits is not None,
            "--bpw": self.bpw is not None,
            "--fit": self.fit is not None,
        }
        given = [flag for flag, is_given in sizes.items() if is_given]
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
