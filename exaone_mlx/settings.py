"""The settings of `load`, each declared once with its type, default and help. The flags follow from this."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Self

from .chat.options import require_known
from .checkpoint.adapter import drafter_file
from .config import Config
from .errors import check_number, require
from .machine import memory
from .machine.plan import CONCURRENCY
from .support.units import parse_bytes

KV_BITS = (4, 8)
KERNELS = ("auto", "off")


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `load`. docs/python.md describes them."""

    dtype: Annotated[str | None, "float32, bfloat16 or float16 (default: as stored)"] = None
    kv_bits: Annotated[int | None, "quantize the global layers' keys and values"] = None
    prefill_step_size: Annotated[int | None, "the most prompt tokens in a pass (default: 2048; streamed, 8192)"] = None
    decode_concurrency: Annotated[int, "the most replies generated at once"] = CONCURRENCY
    prompt_cache_bytes: Annotated[int | str, "memory for cached prompts, if it is free"] = "16GB"
    prompt_cache_dir: Annotated[str | Path | None, "also cache prompts in this folder, across restarts"] = None
    prompt_cache_dir_bytes: Annotated[int | str, "the most that the folder of cached prompts holds"] = "32GB"
    memory_limit: Annotated[int | str | None, "for weights and caches (default: what the GPU may wire)"] = None
    read_ahead: Annotated[bool, "prefetching of a conversation's next turn"] = True
    mtp_window: Annotated[int | None, "the MTP layer's attention span; 0 is all (default: as in config.json)"] = None
    mtp_rope: Annotated[bool, "RoPE in the MTP layer"] = True
    kernels: Annotated[str, "off uses only stock MLX operations"] = "auto"
    drafter: Annotated[str | Path | None, "take the MTP layer from this file, folder or Hugging Face id"] = None
    adapter_path: Annotated[str | Path | None, "a LoRA adapter: the folder of mlx_lm.lora, or a checkpoint"] = None
    stream_experts: Annotated[bool | str, "leave experts on the disk; auto does if the model does not fit"] = "auto"
    approximate_experts: Annotated[bool, "let an expert in memory stand in for a streamed one: faster, inexact"] = False
    revision: Annotated[str | None, "the Hub id's branch, tag or commit; main updates it (default: as cached)"] = None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """A value of None stands for the default."""
        for name in keywords:
            require_known("setting", name, [field.name for field in fields(cls)])
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        require(self.kv_bits in (None, *KV_BITS), f"kv_bits must be 4 or 8, not {self.kv_bits!r}")
        require(self.kernels in KERNELS, f'kernels must be "auto" or "off", not {self.kernels!r}')
        is_a_choice = isinstance(self.stream_experts, bool) or self.stream_experts == "auto"
        require(is_a_choice, f'stream_experts must be "auto", True or False, not {self.stream_experts!r}')
        is_a_switch = isinstance(self.approximate_experts, bool)
        require(is_a_switch, f"approximate_experts must be True or False, not {self.approximate_experts!r}")
        for name in ("drafter", "adapter_path"):
            path = getattr(self, name)
            require(path is None or (isinstance(path, str | Path) and path), f"{name} must be a path, not {path!r}")
        is_a_name = self.revision is None or (isinstance(self.revision, str) and self.revision)
        require(is_a_name, f"revision must name a branch, tag or commit, not {self.revision!r}")
        if self.prefill_step_size is not None:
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
        """The config, with the MTP layer attending as these settings ask."""
        mtp = config.mtp
        if self.mtp_window is not None:
            mtp = replace(mtp, window=self.mtp_window or None)  # 0 is the whole context
        if not self.mtp_rope:
            mtp = replace(mtp, rope=False)
        return replace(config, mtp=mtp)
