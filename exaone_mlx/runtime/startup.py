"""From a checkpoint and settings to a running engine. A model of placeholders finds any problem first."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ..chat.tokenizer import Tokenizer
from ..checkpoint.adapter import Adapter
from ..checkpoint.files import Files, Folder
from ..checkpoint.loader import (
    StoredWeights,
    build_model,
    compute_dtype,
    folder_layout,
    placeholder_layout,
    weight_bytes,
)
from ..config import Config
from ..engine.cache.disk import DiskTier, DiskTree
from ..engine.cache.manager import CacheManager
from ..engine.engine import Engine
from ..engine.scheduler import Scheduler
from ..engine.scoring import Scorer
from ..engine.speculate.copying import CopyDrafter
from ..engine.speculate.mtp import MTPDrafter
from ..engine.speculate.speculator import Drafter, Speculator
from ..engine.step import Observer, Stepper
from ..errors import CapacityError, ExaoneError, require
from ..kernels import language, selection
from ..kernels.selection import machine
from ..machine import memory
from ..machine.holders import Claim
from ..machine.plan import PREFILL_ROWS, MemoryPlan, draft_head_bytes
from ..model.network import MTP, Model
from ..model.runner import Runner
from ..model.sharding import group_counts, sharded_model
from ..settings import Settings
from ..streaming.experts import allow_stand_ins, obstacle, pool_of, reader_of, stream_experts
from ..streaming.plan import ExpertSizes, PoolPlan, notice
from ..streaming.reader import Reader
from ..streaming.runner import StreamedRunner
from ..streaming.slots import SlotWeights
from ..support.units import format_bytes, parse_bytes
from .drafter import attach_drafter, how_to_get_one
from .ranks import Ranks

log = logging.getLogger(__name__)
OLDER_PREFIX_BYTES = 2**28


class Outline(NamedTuple):
    """How a model will be built, and what it will need."""

    config: Config
    dtype: mx.Dtype
    build: Callable[..., Model]
    plan: MemoryPlan  # with every expert in memory
    adapter: Adapter | None
    experts: ExpertSizes

    @property
    def adapter_fingerprint(self) -> str | None:
        return self.adapter.fingerprint if self.adapter else None


def outline_model(files: Files, settings: Settings, ranks: Ranks | None = None) -> Outline:
    config, headers = settings.configure(files.config), placeholder_layout(files)
    dtype = compute_dtype(headers, settings.dtype)
    placeholders = partial(StoredWeights, headers, dtype, lazy=True)

    # The checkpoint is checked as it is stored. Sharding and an adapter then each wrap the way that it is built.
    build: Callable[..., Model] = Model
    model = build_model(config, placeholders())
    if ranks:
        build = partial(sharded_model, group=ranks.group, groups=group_counts(model))
        model = build(config, placeholders())
    adapter = None if settings.adapter_path is None else Adapter(settings.adapter_path)
    if adapter:
        build = partial(adapter.build, build)
        model = build(config, placeholders())

    draft_head = draft_head_bytes(model.config, weight_bytes(model.head)) if model.mtp else 0
    plan = MemoryPlan(
        model.cache_layout(settings.kv_bits),
        weight_bytes(model) + draft_head,
        settings.prefill_step_size or PREFILL_ROWS,
        settings.decode_concurrency,
        on_gpu=language.backend() is not None,
        uses_disk=bool(settings.prompt_cache_dir),
        adapted_experts=adapter is not None and adapter.adapts_experts,
    )
    return Outline(config, dtype, build, plan, adapter, ExpertSizes.of(model))


class LoadProgress:
    """In bytes of weights, for other threads to watch."""

    total = 0  # until a load has been planned
    _held_before = 0

    def begin(self, total: int) -> None:
        self.total, self._held_before = total, mx.get_active_memory()

    @property
    def loaded(self) -> int:
        return max(0, min(mx.get_active_memory() - self._held_before, self.total))


def start_engine(
    folder: Folder, tokenizer: Tokenizer, settings: Settings, progress: LoadProgress, ranks: Ranks | None, claim: Claim
) -> Engine:
    # 1. Plan, from the headers alone.
    folder = attach_drafter(folder, settings.drafter)
    if ranks:
        _require_alike(ranks, folder, settings)
    outline = outline_model(folder, settings, ranks)
    if ranks:
        ranks.require_same(outline.adapter_fingerprint or "", "adapters")
    pool, limit = _plan_memory(claim, folder, outline, settings, ranks)
    plan = pool.memory if pool else outline.plan

    # 2. Load.
    progress.begin((pool.memory_at_start if pool else plan).weights)
    memory.limit_freed_buffers(outline.plan.working_bytes)
    model = _load_model(folder, outline, pool)
    if pool and settings.approximate_experts:
        allow_stand_ins(model)
    memory.wire_loaded_model(claim)  # before the trials, which unwired weights would slow
    if settings.kernels == "auto" and language.backend():
        selection.apply(model, selection.judge(model), ranks.gather if ranks else None)
    mx.clear_cache()

    # 3. Give the rest of the memory to the caches.
    plan = replace(plan, layout=model.cache_layout(settings.kv_bits))  # a blank MTP layer has been dropped
    disk = _open_disk(folder, settings, plan, outline)
    experts = pool_of(model)
    on_use = experts.leave_room_for_caches if experts else lambda _: None
    # A prefix in memory displaces streamed experts, which slows every token. Reading it back from the disk is quick.
    older_capacity = OLDER_PREFIX_BYTES if experts and disk else None
    prefix_capacity = parse_bytes(settings.prompt_cache_bytes)
    caches = CacheManager(plan, limit, prefix_capacity, tokenizer.boundaries, disk, on_use, older_capacity)
    scheduler = Scheduler(plan, plan.attention_budget(limit), caches)
    stepper = make_stepper(model, tokenizer.encode_text, [Scorer(model.head, caches.tree)])
    return Engine(stepper, scheduler, plan.context(limit), lambda: tokenizer.grammar_vocabulary)


def make_stepper(model: Model, encode: Callable[[str], list[int]], observers: list[Observer]) -> Stepper:
    pool = pool_of(model)
    runner = StreamedRunner(model, pool) if pool else Runner(model)
    drafters: list[Drafter] = [CopyDrafter(encode)]
    if model.mtp:
        mtp = MTPDrafter(runner, model.head)
        drafters = [mtp, CopyDrafter(encode, opinion_of=mtp.first_token)]
    reader = reader_of(model)
    speculator = Speculator(drafters, lambda: reader.traffic.seconds_waited if reader else 0.0)
    return Stepper(model, runner, speculator, observers)


def memory_limit(plan: MemoryPlan, settings: Settings, ranks: Ranks | None = None) -> int:
    limit = settings.given_limit or memory.load_limit(plan)
    return min(ranks.gather(limit)) if ranks else limit


def must_stream(folder: Folder, settings: Settings) -> bool:
    """Whether the model is too large for this machine's memory."""
    plan = outline_model(attach_drafter(folder, settings.drafter), settings).plan
    return not memory.fits(plan, memory_limit(plan, settings))


def _plan_memory(
    claim: Claim, folder: Folder, outline: Outline, settings: Settings, ranks: Ranks | None
) -> tuple[PoolPlan | None, int]:
    """The pool, if experts are to be streamed, and the model's memory limit. Raises if the model does not fit."""
    resident, is_given = outline.plan, bool(settings.memory_limit)
    cannot_stream = obstacle(folder, is_sharded=ranks is not None)
    pool_within = partial(PoolPlan.within, resident, outline.experts, may_lengthen=not settings.prefill_step_size)

    # 1. Plan for the whole machine. Only its size, and never another program, decides whether experts are streamed.
    if settings.stream_experts is True:
        require(not cannot_stream, str(cannot_stream))
        is_streamed = True
    else:
        limit = memory_limit(resident, settings, ranks)
        is_streamed = settings.stream_experts == "auto" and not cannot_stream and not memory.fits(resident, limit)
    if is_streamed:
        limit = settings.given_limit or memory.device_memory()
        largest = pool_within(limit)
        alone, claimed = largest.memory, largest.memory_at_start
        hint = "That is with its experts left on the disk"
    else:
        alone = claimed = resident
        hint = "" if cannot_stream else "Or leave --stream-experts at auto"
    memory.require_room(alone, limit, is_given, hint)

    # 2. Shrink the pool and the context to what other programs leave now.
    room = claim.take(folder.name, claimed, limit, is_given)
    left = min(ranks.gather(room.limit)) if ranks else room.limit
    pool = pool_within(left) if is_streamed else None
    plan = pool.memory if pool else resident
    needed = memory.least_needed(plan)
    if pool and settings.stream_experts == "auto":  # or a second copy would crawl along in the last few gigabytes
        needed = max(needed, limit // 2)
    message = (
        f"the model needs {format_bytes(needed)}, but only {format_bytes(left)} is free now: {room.reason()}. "
        "Stop that program or close its model first. If it is your server, use it, or run `exaone-mlx unload`."
    )
    require(needed <= left, message, CapacityError)
    if plan.weights < alone.weights or plan.context(left) < alone.context(limit):
        log.warning("The model gets only %s of memory, because %s.", format_bytes(left), room.reason())
    if pool:
        log.warning("%s", notice(pool, resident, left, is_given))
    return pool, left


def _require_alike(ranks: Ranks, folder: Folder, settings: Settings) -> None:
    require(not settings.prompt_cache_dir, "a prompt cache folder cannot be used with several ranks")
    ranks.require_same(folder.fingerprint(), "checkpoints")
    # Only rank 0 decides to prefetch. Drafters and adapters are compared by content, so their paths may differ.
    shared = replace(settings, read_ahead=True, drafter=None, adapter_path=None)
    ranks.require_same(repr(shared), "settings")
    # Ranks stay in step only while they round alike, and so sample the same tokens.
    this = ", ".join(machine().values())
    ranks.require_same(this, f"chips, systems or MLX versions (this is {this})")


def _load_model(folder: Folder, outline: Outline, pool: PoolPlan | None) -> Model:
    layout = folder_layout(folder)
    if pool:
        reader = Reader(folder.path, folder.shards)  # before the load, to notice a file that changes during it
        model = build_model(outline.config, SlotWeights(layout, outline.dtype, pool.slots), outline.build)
        stream_experts(model, layout, reader, pool, folder.path)
    else:
        model = build_model(outline.config, StoredWeights(layout, outline.dtype), outline.build)
    mx.synchronize()  # the last module is still being fused, and `clear_cache` must find its parts freed
    if model.mtp is None:
        log.warning(
            "%s has no MTP layer to draft with, so it drafts only by copying. %s", folder.name, how_to_get_one(folder)
        )
    elif _is_blank(model.mtp):
        log.warning("The MTP weights of %s are all zero, so it will not draft with them.", folder.name)
        model.mtp = None
    return model


def _is_blank(mtp: MTP) -> bool:
    """A zero final norm or a zero input projection makes the layer's output zero."""
    return not mx.any(mtp.norm.weight) or not mx.any(mtp.fc.rows(slice(None)))


def _open_disk(folder: Folder, settings: Settings, plan: MemoryPlan, outline: Outline) -> DiskTier | None:
    if not settings.prompt_cache_dir:
        return None
    directory = Path(expanduser(settings.prompt_cache_dir))
    capacity = parse_bytes(settings.prompt_cache_dir_bytes)
    require(not directory.is_file(), f"cannot use {directory} as a prompt cache: it is not a folder", ExaoneError)
    identity = f"{folder.version()}/{outline.dtype}"
    if outline.adapter:
        identity += f"/{outline.adapter.fingerprint}"
    if settings.approximate_experts:
        identity += "/approximate experts"
    try:
        return DiskTier(DiskTree(directory, plan.layout, capacity, identity), plan)
    except OSError as error:
        raise ExaoneError(f"cannot use {directory} as a prompt cache: {error.strerror}") from None
