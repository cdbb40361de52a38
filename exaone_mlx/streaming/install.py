"""Puts streamed experts into a model, from outside."""

from ..checkpoint.files import Files
from ..checkpoint.layout import FP8, Layout
from ..model.moe import MoE
from ..model.network import Model
from .experts import Pool, StreamedExperts
from .plan import PoolPlan
from .reader import Reader, Traffic
from .slots import Slots


def obstacle(files: Files, is_sharded: bool) -> str | None:
    """Why a checkpoint's experts cannot be streamed, if they cannot."""
    if is_sharded:
        return "stream_experts cannot be used with several ranks, since a rank's share of an expert is not one piece"
    if not any(layer.sparse for layer in files.config.layers):
        return f"stream_experts cannot be used with {files.name}, which has no routed experts"
    if any(entry.dtype == FP8 for name, entry in files.entries.items() if ".experts." in name):
        return "stream_experts cannot be used with FP8 experts; run `exaone-mlx convert` first"
    return None


def stream_experts(model: Model, layout: Layout, reader: Reader, plan: PoolPlan) -> None:
    """`model` was built from `SlotWeights`."""
    sparse = {index: block for index, block in enumerate(model.blocks) if isinstance(block.mlp, MoE)}
    layers = [Slots(block["mlp"].experts, layout, f"model.layers.{i}.mlp.switch_mlp") for i, block in sparse.items()]
    pool = Pool(plan, layers, reader)
    for layer, block in enumerate(sparse.values()):
        block["mlp"].experts = StreamedExperts(pool, layer)
        block.reads_back = True


def pool_of(model: Model) -> Pool | None:
    return next((module.pool for module in model.modules() if isinstance(module, StreamedExperts)), None)


def reader_of(model: Model) -> Reader | None:
    """Unlike the pool, the reader holds no weights."""
    pool = pool_of(model)
    return pool.reader if pool else None


def traffic_of(model: Model) -> Traffic | None:
    """The live totals."""
    reader = reader_of(model)
    return reader.traffic if reader else None
