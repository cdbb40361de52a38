"""What `load` can be told."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from .chat.options import require_known
from .checkpoint.adapter import drafter_file
from .config import Config
from .errors import check_number, require
from .machine import memory
from .machine.plan import CONCURRENCY, PREFILL_ROWS
from .support.units import parse_bytes


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `load`. docs/python.md describes them."""

    dtype: str | None = None
    kv_bits: int | None = None
    prefill_step_size: int = PREFILL_ROWS
    decode_concurrency: int = CONCURRENCY
    prompt_cache_bytes: int | str = "16GB"
    prompt_cache_dir: str | Path | None = None
    prompt_cache_dir_bytes: int | str = "32GB"
    memory_limit: int | str | None = None
    read_ahead: bool = True
    mtp_window: int | None = None
    mtp_rope: bool = True
    kernels: str = "auto"
    drafter: str | Path | None = None
    adapter_path: str | Path | None = None
    stream_experts: bool | str = "auto"
    revision: str | None = None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """A value of None stands for the default."""
        for name in keywords:
            require_known("setting", name, [field.name for field in fields(cls)])
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        require(self.kv_bits in (None, 4, 8), f"kv_bits must be 4 or 8, not {self.kv_bits!r}")
        require(self.kernels in ("auto", "off"), f'kernels must be "auto" or "off", not {self.kernels!r}')
        is_a_choice = isinstance(self.stream_experts, bool) or self.stream_experts == "auto"
        require(is_a_choice, f'stream_experts must be "auto", True or False, not {self.stream_experts!r}')
        for name in ("drafter", "adapter_path"):
            path = getattr(self, name)
            require(path is None or (isinstance(path, str | Path) and path), f"{name} must be a path, not {path!r}")
        is_a_name = self.revision is None or (isinstance(self.revision, str) and self.revision)
        require(is_a_name, f"revision must name a branch, tag or commit, not {self.revision!r}")
        check_number("prefill_step_size", self.prefill_step_size, 1, 8192, whole=True)
        check_number("decode_concurrency", self.decode_concurrency, 1, 256, whole=True)
        check_number("mtp_window", self.mtp_window or 0, 0, whole=True)
        for size in (self.prompt_cache_bytes, self.prompt_cache_dir_bytes, self.memory_limit or 0):
            parse_bytes(size)
        if self.memory_limit:
            has_unit = parse_bytes(self.memory_limit) >= memory.MIB
            require(has_unit, f"memory_limit {self.memory_limit} needs a unit, as in 128GB")

    @property
    def given_limit(self) -> int | None:
        """`memory_limit` in bytes, if the user set one."""
        return parse_bytes(self.memory_limit) if self.memory_limit else None

    def with_adapters_drafter(self) -> Self:
        """An adapter brings the drafter that was trained for it, unless `drafter` names another."""
        if self.drafter or not self.adapter_path:
            return self
        trained = drafter_file(self.adapter_path)
        return replace(self, drafter=trained) if trained.is_file() else self

    def configure(self, config: Config) -> Config:
        """With the MTP layer attending as these settings ask."""
        mtp = config.mtp
        if self.mtp_window is not None:
            mtp = replace(mtp, window=self.mtp_window or None)  # 0 is the whole context
        if not self.mtp_rope:
            mtp = replace(mtp, rope=False)
        return replace(config, mtp=mtp)
