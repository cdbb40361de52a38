"""A model of placeholders, which finds what is missing or too large before anything is read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from .checkpoint.adapter import Adapter
from .checkpoint.files import Files
from .checkpoint.loader import (
    StoredWeights,
    build_model,
    compute_dtype,
    placeholder_layout,
    weight_bytes,
)
from .config import Config
from .engine.ranks import Ranks
from .kernels import language
from .memory_plan import MemoryPlan, draft_head_bytes
from .model.network import Model
from .model.sharding import group_counts, sharded_model
from .settings import Settings
from .streaming.plan import ExpertSizes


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

    plan = MemoryPlan(
        model.cache_layout(settings.kv_bits),
        _resident_bytes(model),
        settings.prefill_step_size,
        settings.decode_concurrency,
        on_gpu=language.backend() is not None,
        uses_disk=bool(settings.prompt_cache_dir),
        adapted_experts=adapter is not None and adapter.adapts_experts,
    )
    return Outline(config, dtype, build, plan, adapter, ExpertSizes.of(model))


def _resident_bytes(model: Model) -> int:
    draft_head = draft_head_bytes(model.config, weight_bytes(model.head)) if model.mtp else 0
    return weight_bytes(model) + draft_head
