"""From a checkpoint and settings to a running engine."""

import logging
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from . import memory
from .chat.tokenizer import Tokenizer
from .checkpoint.files import Folder
from .checkpoint.loader import (
    StoredWeights,
    build_model,
    compute_dtype,
    folder_layout,
    placeholder_layout,
    weight_bytes,
)
from .config import Config
from .engine.engine import Engine, Limits
from .engine.prefixes import InMemory, PrefixTree
from .engine.ranks import Ranks
from .engine.request import check_number
from .errors import ExaoneError, require
from .kernels import language, selection
from .kernels.verdicts import machine
from .model.network import Model
from .model.sharding import group_counts, sharded_model
from .units import parse_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `load`. docs/python.md describes them."""

    dtype: str | None = None
    kv_bits: int | None = None
    prefill_step_size: int = 2048
    decode_concurrency: int = 16
    prompt_cache_bytes: int | str = "16GB"
    prompt_cache_dir: str | Path | None = None
    prompt_cache_dir_bytes: int | str = "32GB"
    memory_limit: int | str | None = None
    read_ahead: bool = True
    mtp_window: int | None = None
    mtp_rope: bool = True
    kernels: str = "auto"

    def __post_init__(self) -> None:
        require(self.kv_bits in (None, 4, 8), f"kv_bits must be 4 or 8, not {self.kv_bits!r}")
        require(self.kernels in ("auto", "off"), f'kernels must be "auto" or "off", not {self.kernels!r}')
        check_number("prefill_step_size", self.prefill_step_size, 1, 8192, whole=True)
        check_number("decode_concurrency", self.decode_concurrency, 1, 256, whole=True)
        check_number("mtp_window", self.mtp_window or 0, 0, whole=True)
        for size in (self.prompt_cache_bytes, self.prompt_cache_dir_bytes, self.memory_limit or 0):
            parse_bytes(size)

    def configure(self, config: Config) -> Config:
        window = config.mtp.window if self.mtp_window is None else self.mtp_window or None
        return replace(config, mtp=replace(config.mtp, window=window, rope=self.mtp_rope))


def start_engine(folder: Folder, tokenizer: Tokenizer, settings: Settings, ranks: Ranks | None) -> Engine:
    if not settings.memory_limit:  # wide command buffers would take memory beyond a given limit
        stored = sum(folder.sizes.values()) // (ranks.size if ranks else 1)
        memory.widen_command_buffers(folder.config, stored, settings.prefill_step_size)
    config, headers = settings.configure(folder.config), placeholder_layout(folder)
    dtype = compute_dtype(headers, settings.dtype)
    build: Any = Model
    if ranks:
        require(not settings.prompt_cache_dir, "a prompt cache folder cannot be used with several ranks")
        ranks.require_same(int(folder.fingerprint()[:15], 16), "checkpoints")
        ranks.require_same(zlib.crc32(repr(replace(settings, read_ahead=True)).encode()), "settings")
        # Ranks stay in step only while they round alike, and so sample the same tokens.
        this = ", ".join(machine().values())
        ranks.require_same(zlib.crc32(this.encode()), f"chips, systems or MLX versions (this is {this})")

    # A model of placeholders finds what is missing or too large before anything is read.
    outline = build_model(config, StoredWeights(headers, dtype, lazy=True))
    if ranks:
        build = partial(sharded_model, group=ranks.group, groups=group_counts(outline))
        outline = build(config, StoredWeights(headers, dtype, lazy=True))
    draft_head = memory.draft_head_bytes(config, weight_bytes(outline.head)) if outline.mtp else 0
    layout = outline.cache_layout(settings.kv_bits)
    weights = weight_bytes(outline) + draft_head
    if settings.memory_limit:
        limit = parse_bytes(settings.memory_limit)
    else:
        limit = memory.load_limit(weights, layout, settings.prefill_step_size)
    if ranks:
        limit = min(ranks.gather(limit))
    cache_bytes = memory.room_for_caches(limit, weights, layout, settings.prefill_step_size)

    memory.limit_freed_buffers(memory.working_bytes(config, dtype.size, settings.prefill_step_size))
    model = build_model(config, StoredWeights(folder_layout(folder), dtype), build)
    mx.synchronize()  # the last module is still being fused, and `clear_cache` must find its parts freed
    if model.mtp and not (mx.any(model.mtp.norm.weight) and mx.any(model.mtp.fc.rows(slice(None)))):
        log.warning("The MTP weights of %s are all zero, so it will not draft with them.", folder.name)
        model.mtp = None
    elif not model.mtp:
        log.warning("%s has no MTP layer to draft with; `exaone-mlx convert --add-mtp` restores it.", folder.name)
    if settings.kernels == "auto" and language.backend():
        outcomes = selection.judge(model)
        selection.apply(model, outcomes, ranks.gather if ranks else None)
    mx.clear_cache()

    layout = model.cache_layout(settings.kv_bits)
    prefixes = [PrefixTree(InMemory(), layout, parse_bytes(settings.prompt_cache_bytes))]
    if settings.prompt_cache_dir:
        from .engine.disk import DiskTree

        directory, capacity = Path(settings.prompt_cache_dir).expanduser(), parse_bytes(settings.prompt_cache_dir_bytes)
        try:
            prefixes.append(DiskTree(directory, layout, capacity, f"{folder.version()}/{dtype}"))
        except OSError as error:
            raise ExaoneError(f"cannot use {directory} as a prompt cache: {error.strerror}") from None
    limits = Limits(cache_bytes, settings.decode_concurrency, settings.prefill_step_size)
    engine = Engine(model, layout, limits, prefixes, tokenizer.boundaries, lambda: tokenizer.grammar_vocabulary)
    memory.wire_loaded_model()
    return engine
