"""From a checkpoint and settings to a running engine."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Any, NamedTuple, Self

import mlx.core as mx

from . import memory
from .chat.options import require_known
from .chat.tokenizer import Tokenizer
from .checkpoint.adapter import Adapter
from .checkpoint.files import Files, Folder
from .checkpoint.loader import (
    StoredWeights,
    build_model,
    compute_dtype,
    folder_layout,
    placeholder_layout,
    weight_bytes,
)
from .checks import check_number
from .config import Config
from .drafter.attach import attach_drafter, how_to_get_one
from .engine.caches import CacheManager
from .engine.disk.tier import DiskTier
from .engine.disk.tree import DiskTree
from .engine.engine import Engine
from .engine.policy import DraftPolicy
from .engine.ranks import Ranks
from .engine.scheduler import Scheduler
from .errors import ExaoneError, require
from .kernels import language, selection
from .kernels.verdicts import machine
from .memory_plan import CONCURRENCY, PREFILL_ROWS, MemoryPlan, draft_head_bytes
from .model.network import Model
from .model.sharding import group_counts, sharded_model
from .streaming.install import obstacle, stream_experts, traffic_of
from .streaming.plan import ExpertSizes, PoolPlan, notice
from .streaming.reader import Reader
from .streaming.slots import SlotWeights
from .units import parse_bytes

log = logging.getLogger(__name__)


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
        check_number("prefill_step_size", self.prefill_step_size, 1, 8192, whole=True)
        check_number("decode_concurrency", self.decode_concurrency, 1, 256, whole=True)
        check_number("mtp_window", self.mtp_window or 0, 0, whole=True)
        for size in (self.prompt_cache_bytes, self.prompt_cache_dir_bytes, self.memory_limit or 0):
            parse_bytes(size)
        if self.memory_limit:
            has_unit = parse_bytes(self.memory_limit) >= memory.MIB
            require(has_unit, f"memory_limit {self.memory_limit} needs a unit, as in 128GB")

    def configure(self, config: Config) -> Config:
        window = config.mtp.window if self.mtp_window is None else self.mtp_window or None
        return replace(config, mtp=replace(config.mtp, window=window, rope=config.mtp.rope and self.mtp_rope))


def start_engine(folder: Folder, tokenizer: Tokenizer, settings: Settings, ranks: Ranks | None) -> Engine:
    # 1. Plan, from the headers alone.
    if not settings.memory_limit:  # wide command buffers would take memory beyond a given limit
        stored = sum(folder.sizes.values()) // (ranks.size if ranks else 1)
        memory.widen_command_buffers(folder.config, stored, settings.prefill_step_size)
    folder = attach_drafter(folder, settings.drafter)
    if ranks:
        _require_alike(ranks, folder, settings)
    outline = outline_model(folder, settings, ranks)
    if ranks:
        ranks.require_same(int(outline.adapter.fingerprint[:15], 16) if outline.adapter else 0, "adapters")
    pool, limit = _plan_memory(folder, outline, settings, ranks)
    plan = pool.memory if pool else outline.plan

    # 2. Load.
    memory.limit_freed_buffers(plan.working_bytes)
    model = _load_model(folder, outline, pool)
    memory.wire_loaded_model()  # before the trials, which unwired weights would slow
    if settings.kernels == "auto" and language.backend():
        selection.apply(model, selection.judge(model), ranks.gather if ranks else None)
    mx.clear_cache()

    # 3. Give the rest of the memory to the caches.
    plan = replace(plan, layout=model.cache_layout(settings.kv_bits))  # it may have lost its MTP layer
    disk = _open_disk(folder, settings, plan, outline)
    caches = CacheManager(plan, limit, parse_bytes(settings.prompt_cache_bytes), tokenizer.boundaries, disk)
    scheduler = Scheduler(plan, plan.attention_budget(limit), caches)
    if traffic := traffic_of(model):
        scheduler.policy = DraftPolicy(disk_clock=lambda: traffic.seconds_waited)
    return Engine(model, scheduler, plan.context(limit), lambda: tokenizer.grammar_vocabulary)


class Outline(NamedTuple):
    """How a model will be built, and what it will need."""

    config: Config
    dtype: mx.Dtype
    build: Callable[..., Model]
    plan: MemoryPlan  # with every expert in memory
    adapter: Adapter | None
    experts: ExpertSizes


def outline_model(files: Files, settings: Settings, ranks: Ranks | None = None) -> Outline:
    """A model of placeholders finds what is missing or too large before anything is read."""
    config, headers = settings.configure(files.config), placeholder_layout(files)
    dtype = compute_dtype(headers, settings.dtype)
    build: Callable[..., Model] = Model
    model = build_model(config, StoredWeights(headers, dtype, lazy=True))
    if ranks:
        build = partial(sharded_model, group=ranks.group, groups=group_counts(model))
        model = build(config, StoredWeights(headers, dtype, lazy=True))
    adapter = None if settings.adapter_path is None else Adapter(settings.adapter_path)
    if adapter:
        build = partial(adapter.build, build)
        model = build(config, StoredWeights(headers, dtype, lazy=True))
    plan = MemoryPlan(
        model.cache_layout(settings.kv_bits),
        resident_bytes(model),
        settings.prefill_step_size,
        settings.decode_concurrency,
        on_gpu=language.backend() is not None,
        uses_disk=bool(settings.prompt_cache_dir),
        adapted_experts=adapter is not None and adapter.adapts_experts,
    )
    return Outline(config, dtype, build, plan, adapter, ExpertSizes.of(model))


def memory_limit(plan: MemoryPlan, settings: Settings, ranks: Ranks | None = None) -> int:
    limit = parse_bytes(settings.memory_limit) if settings.memory_limit else memory.load_limit(plan)
    return min(ranks.gather(limit)) if ranks else limit


def must_stream(folder: Folder, settings: Settings) -> bool:
    """Whether the model is too large for this machine's memory."""
    plan = outline_model(attach_drafter(folder, settings.drafter), settings).plan
    return not memory.fits(plan, memory_limit(plan, settings))


def _plan_memory(
    files: Files, outline: Outline, settings: Settings, ranks: Ranks | None
) -> tuple[PoolPlan | None, int]:
    """The pool, if experts are to be streamed, and the memory limit. Raises if the model fits neither way."""
    resident, is_given = outline.plan, bool(settings.memory_limit)
    cannot_stream = obstacle(files, is_sharded=ranks is not None)
    if settings.stream_experts is True:
        require(not cannot_stream, str(cannot_stream))
    else:
        limit = memory_limit(resident, settings, ranks)
        if settings.stream_experts is False or cannot_stream or memory.fits(resident, limit):
            hint = "Or leave --stream-experts at auto" if cannot_stream is None else ""
            memory.require_room(resident, limit, is_given, hint)
            return None, limit

    # No reserve for wide command buffers: each streamed layer ends one.
    limit = parse_bytes(settings.memory_limit) if settings.memory_limit else memory.device_memory()
    pool = PoolPlan.within(resident, outline.experts, limit)
    memory.require_room(pool.memory, limit, is_given, hint="That is with its experts left on the disk")
    log.warning("%s", notice(pool, resident, limit, is_given))
    return pool, limit


def resident_bytes(model: Model) -> int:
    draft_head = draft_head_bytes(model.config, weight_bytes(model.head)) if model.mtp else 0
    return weight_bytes(model) + draft_head


def _require_alike(ranks: Ranks, folder: Folder, settings: Settings) -> None:
    require(not settings.prompt_cache_dir, "a prompt cache folder cannot be used with several ranks")
    ranks.require_same(int(folder.fingerprint()[:15], 16), "checkpoints")
    shared = replace(settings, read_ahead=True, drafter=None, adapter_path=None)  # these two are compared by content
    ranks.require_same(zlib.crc32(repr(shared).encode()), "settings")
    # Ranks stay in step only while they round alike, and so sample the same tokens.
    this = ", ".join(machine().values())
    ranks.require_same(zlib.crc32(this.encode()), f"chips, systems or MLX versions (this is {this})")


def _load_model(folder: Folder, outline: Outline, pool: PoolPlan | None) -> Model:
    layout = folder_layout(folder)
    if pool:
        reader = Reader(folder.path, folder.shards)  # first, so that it notices a file that changes during the load
        model = build_model(outline.config, SlotWeights(layout, outline.dtype, pool.slots), outline.build)
        stream_experts(model, layout, reader, pool)
    else:
        model = build_model(outline.config, StoredWeights(layout, outline.dtype), outline.build)
    mx.synchronize()  # the last module is still being fused, and `clear_cache` must find its parts freed
    if model.mtp and not (mx.any(model.mtp.norm.weight) and mx.any(model.mtp.fc.rows(slice(None)))):
        log.warning("The MTP weights of %s are all zero, so it will not draft with them.", folder.name)
        model.mtp = None
    elif not model.mtp:
        log.warning("%s has no MTP layer to draft with. %s", folder.name, how_to_get_one(folder))
    return model


def _open_disk(folder: Folder, settings: Settings, plan: MemoryPlan, outline: Outline) -> DiskTier | None:
    if not settings.prompt_cache_dir:
        return None
    directory = Path(expanduser(settings.prompt_cache_dir))
    capacity = parse_bytes(settings.prompt_cache_dir_bytes)
    require(not directory.is_file(), f"cannot use {directory} as a prompt cache: it is not a folder", ExaoneError)
    identity = f"{folder.version()}/{outline.dtype}"
    if outline.adapter:
        identity += f"/{outline.adapter.fingerprint}"
    try:
        return DiskTier(DiskTree(directory, plan.layout, capacity, identity), plan)
    except OSError as error:
        raise ExaoneError(f"cannot use {directory} as a prompt cache: {error.strerror}") from None
