"""From a checkpoint and settings to a running engine."""

import logging
import weakref
from dataclasses import replace
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Self

import mlx.core as mx

from . import memory
from .chat.prompter import Prompter
from .chat.tokenizer import Tokenizer
from .checkpoint.files import DEMO, Files, Folder
from .checkpoint.hub import download, local_path
from .checkpoint.loader import (
    StoredWeights,
    build_model,
    folder_layout,
)
from .drafter.attach import attach_drafter, how_to_get_one
from .engine.cache.manager import CacheManager
from .engine.disk.tier import DiskTier
from .engine.disk.tree import DiskTree
from .engine.engine import Engine
from .engine.ranks import Ranks
from .engine.scheduler import Scheduler
from .engine.scoring import Scorer
from .engine.speculate.copying import CopyDrafter
from .engine.speculate.mtp import MTPDrafter
from .engine.speculate.speculator import Drafter, Speculator
from .engine.step import Observer, Stepper
from .errors import CapacityError, ExaoneError, require
from .holders import Claim
from .kernels import language, selection
from .kernels.verdicts import machine
from .memory_plan import MemoryPlan
from .model.network import MTP, Model
from .model.runner import Runner
from .outline import Outline, outline_model
from .process import launched_rank
from .settings import Settings
from .streaming.install import obstacle, stream_experts, traffic_of
from .streaming.plan import PoolPlan, notice
from .streaming.reader import Reader
from .streaming.slots import SlotWeights
from .units import format_bytes, parse_bytes
from .worker import Worker

log = logging.getLogger(__name__)


class LoadedModel:
    """A checkpoint whose engine is running. The engine stops when this is closed, or is no longer referred to."""

    def __init__(self, model: str | Path | None, settings: Settings) -> None:
        must_fit = launched_rank() is None  # several Macs may hold what one cannot
        folder = download(model, settings.revision, must_fit)
        self.is_demo = folder.path == DEMO
        self.name = _name_of(model, folder.path)
        self.config, self.settings = folder.config, settings
        self.prompter = Prompter(folder)
        self.tokenizer = self.prompter.tokenizer
        self.worker = Worker(partial(start_engine, folder, self.tokenizer, settings.with_adapters_drafter()))
        if self.worker.ranks and self.worker.ranks.rank:
            # Only rank 0 runs the caller's program; the others serve it until it ends.
            self.worker.thread.join()
            raise SystemExit(0)
        # What this machine can hold: the model's context, or less if memory is short.
        self.context_length = self.worker.engine.context_length
        self.prompter.context = self.context_length
        self.expert_traffic = traffic_of(self.worker.engine.model)  # None unless experts are streamed
        self.close = weakref.finalize(self, self.worker.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def running_sequences(self) -> int:
        return len(self.worker.engine.running)

    def wait_until_idle(self) -> None:
        """Block until every request, and all prefetching, has finished."""
        self.worker.wait_until_idle()


def _name_of(model: str | Path | None, path: Path) -> str:
    if path == DEMO:
        return "demo"
    if local_path(model):
        return path.resolve().name
    return str(model)  # a Hugging Face id


def start_engine(folder: Folder, tokenizer: Tokenizer, settings: Settings, ranks: Ranks | None, claim: Claim) -> Engine:
    # 1. Plan, from the headers alone.
    folder = attach_drafter(folder, settings.drafter)
    if ranks:
        _require_alike(ranks, folder, settings)
    outline = outline_model(folder, settings, ranks)
    if ranks:
        ranks.require_same(outline.adapter_fingerprint or "", "adapters")
    pool, limit = _share_memory(claim, folder, outline, settings, ranks)
    plan = pool.memory if pool else outline.plan

    # 2. Load.
    memory.limit_freed_buffers(plan.working_bytes)
    model = _load_model(folder, outline, pool)
    memory.wire_loaded_model(claim)  # before the trials, which unwired weights would slow
    if settings.kernels == "auto" and language.backend():
        selection.apply(model, selection.judge(model), ranks.gather if ranks else None)
    mx.clear_cache()

    # 3. Give the rest of the memory to the caches.
    plan = replace(plan, layout=model.cache_layout(settings.kv_bits))  # it may have lost its MTP layer
    disk = _open_disk(folder, settings, plan, outline)
    caches = CacheManager(plan, limit, parse_bytes(settings.prompt_cache_bytes), tokenizer.boundaries, disk)
    scheduler = Scheduler(plan, plan.attention_budget(limit), caches)
    stepper = make_stepper(model, [Scorer(model.head, caches.tree)])
    return Engine(stepper, scheduler, plan.context(limit), lambda: tokenizer.grammar_vocabulary)


def make_stepper(model: Model, observers: list[Observer]) -> Stepper:
    runner = Runner(model)
    drafters: list[Drafter] = [MTPDrafter(runner, model.head)] if model.mtp else []
    traffic = traffic_of(model)
    speculator = Speculator([*drafters, CopyDrafter()], lambda: traffic.seconds_waited if traffic else 0.0)
    return Stepper(model, runner, speculator, observers)


def memory_limit(plan: MemoryPlan, settings: Settings, ranks: Ranks | None = None) -> int:
    limit = settings.given_limit or memory.load_limit(plan)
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

    limit = settings.given_limit or memory.device_memory()
    pool = PoolPlan.within(resident, outline.experts, limit)
    memory.require_room(pool.memory, limit, is_given, hint="That is with its experts left on the disk")
    return pool, limit


def _share_memory(
    claim: Claim, folder: Folder, outline: Outline, settings: Settings, ranks: Ranks | None
) -> tuple[PoolPlan | None, int]:
    """`_plan_memory`, within what others leave of the memory now. Raises if that is too little."""
    pool, limit = _plan_memory(folder, outline, settings, ranks)
    alone, is_given = pool.memory if pool else outline.plan, bool(settings.memory_limit)
    room = claim.take(folder.name, alone, limit, is_given)
    left = min(ranks.gather(room.limit)) if ranks else room.limit
    if pool:
        pool = PoolPlan.within(outline.plan, outline.experts, left)
    plan = pool.memory if pool else outline.plan

    needed = memory.least_needed(plan)
    if pool and settings.stream_experts == "auto":  # or a second copy would crawl along in the last few gigabytes
        needed = max(needed, limit // 2)
    message = (
        f"the model needs {format_bytes(needed)}, but only {format_bytes(left)} is free now: {room.reason()}. "
        "Stop that program or close its model first. If it is a server, send your requests to it instead."
    )
    require(needed <= left, message, CapacityError)
    if plan.weights < alone.weights or plan.context(left) < alone.context(limit):
        log.warning("The model gets only %s of memory, because %s.", format_bytes(left), room.reason())
    if pool:
        log.warning("%s", notice(pool, outline.plan, left, is_given))
    return pool, left


def _require_alike(ranks: Ranks, folder: Folder, settings: Settings) -> None:
    require(not settings.prompt_cache_dir, "a prompt cache folder cannot be used with several ranks")
    ranks.require_same(folder.fingerprint(), "checkpoints")
    # Only rank 0 decides to read ahead. Drafters and adapters are compared by content, so their paths may differ.
    shared = replace(settings, read_ahead=True, drafter=None, adapter_path=None)
    ranks.require_same(repr(shared), "settings")
    # Ranks stay in step only while they round alike, and so sample the same tokens.
    this = ", ".join(machine().values())
    ranks.require_same(this, f"chips, systems or MLX versions (this is {this})")


def _load_model(folder: Folder, outline: Outline, pool: PoolPlan | None) -> Model:
    layout = folder_layout(folder)
    if pool:
        reader = Reader(folder.path, folder.shards)  # first, so that it notices a file that changes during the load
        model = build_model(outline.config, SlotWeights(layout, outline.dtype, pool.slots), outline.build)
        stream_experts(model, layout, reader, pool)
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
    """Either of these at zero makes the layer's output zero."""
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
    try:
        return DiskTier(DiskTree(directory, plan.layout, capacity, identity), plan)
    except OSError as error:
        raise ExaoneError(f"cannot use {directory} as a prompt cache: {error.strerror}") from None
