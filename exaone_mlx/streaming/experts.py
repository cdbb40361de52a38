"""`Experts` whose weights are on the disk.

The device runs behind the host, so two rules hold. A slot is written only after all work that reads it has finished,
unless that work's output is thrown away. Work is queued only after its slots have been written, because Metal kills
work that waits for seconds.
"""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..checkpoint.files import Files
from ..checkpoint.layout import FP8, Layout
from ..model.linear import Pairs
from ..model.moe import MoE, weighted_sum
from ..model.network import Model
from .eviction import NO_SLOT
from .plan import PoolPlan
from .pool import Pool
from .reader import Reader
from .slots import Slots
from .stand_ins import StandIns
from .warm_start import record_of

Numbers = list[int] | np.ndarray


class Call(NamedTuple):
    """The arguments of `Experts`."""

    x: mx.array
    chosen: mx.array
    scores: mx.array
    shared: mx.array | None


class StreamedExperts(nn.Module):
    def __init__(self, pool: Pool, layer: int) -> None:
        super().__init__()
        self.pool, self.layer = pool, layer
        self.stack: Any = pool.layers[layer].experts  # a child module, so that a fused kernel can take its place
        self.stand_ins: StandIns | None = None

    def __call__(self, x: mx.array, chosen: mx.array, scores: mx.array, shared: mx.array | None = None) -> mx.array:
        call, pool = Call(x, chosen, scores, shared), self.pool
        affinities = self.stand_ins.affinities(x) if self.stand_ins and not pool.is_prefill else None
        mx.async_eval(chosen, affinities)  # on their own, so that the host can read them before the experts have run
        check = partial(self._check, call, affinities, pool.take_unfinished())
        if pool.deferred_checks is not None:
            pool.deferred_checks.append(check)
            return self._from_slots(call)

        mx.async_eval(scores, shared)  # the shared expert runs while the host reads the routing
        corrected = check()
        return self._from_slots(call) if corrected is None else corrected

    def _from_slots(self, call: Call) -> mx.array:
        """The device looks up the slots itself. The output is right only if every chosen expert has one."""
        slots = mx.take(self.pool.residents[self.layer].table, call.chosen)
        # A row that misses takes the first slots instead: kernels need a row's slots to exist, and to differ.
        first_slots = np.arange(slots.shape[1], dtype=np.uint32) % self.pool.layers[self.layer].experts.held
        slots = mx.where(slots.max(axis=1, keepdims=True) == NO_SLOT, mx.array(first_slots), slots)
        return self.pool.submit(self.stack(*call, slots))

    def _check(self, call: Call, affinities: mx.array | None, earlier_work: list[mx.array]) -> mx.array | None:
        """Reads the routing back. Returns None if `_from_slots` serves the call, and otherwise the right output."""
        pool, residents = self.pool, self.pool.residents[self.layer]
        mx.eval(call.chosen, earlier_work)  # within a pass, the routing depends on all the earlier work anyway
        routing = np.array(call.chosen)
        has_missed = not residents.holds[routing].all()
        if not pool.is_prefill:
            residents.observe(routing)
            pool.missed[self.layer] = has_missed
        if has_missed and self.stand_ins and affinities is not None:
            routing = self.stand_ins.reroute(routing, np.array(affinities), residents.holds)

        (used,) = np.nonzero(np.bincount(routing.ravel()))
        absent = used[~residents.holds[used]]
        pool.reader.traffic.hits += len(used) - len(absent)
        pool.reader.traffic.misses += len(absent)
        has_next_layer_to_prefetch = pool.is_prefill and pool.waves
        if not has_missed and not has_next_layer_to_prefetch:
            return None
        outputs = self._as_they_arrive(call.x, routing, used, absent)
        return pool.submit(weighted_sum(outputs, call.scores, call.shared))

    def _as_they_arrive(self, x: mx.array, routing: np.ndarray, used: np.ndarray, absent: np.ndarray) -> mx.array:
        """Each (row, expert) pair's output, [rows, experts per token, hidden]."""
        pool, layer = self.pool, self.layer
        own, residents = pool.layers[layer], pool.residents[layer]
        reader, waves = pool.reader, pool.waves
        assert waves
        parts = Parts(pool, x, routing)
        present = used[residents.holds[used]]

        # 1. Start the reads: into slots that are given up, and for the rest, into waves. Prefill evicts no expert.
        admitted = {} if pool.is_prefill else residents.make_room(absent, used)
        reads = [read for expert, slot in admitted.items() for read in own.fill(reader, slot, expert)]
        try:
            passing = [expert for expert in absent.tolist() if expert not in admitted]
            waves.start(layer, passing, self._likely_next(len(passing)) if pool.is_prefill else [])

            # 2. Compute with the experts that are here, and then with the others as they come.
            parts.submit(own, present, residents.slot_of[present])
            if not pool.is_prefill:
                # The next layer may run again, and MLX would copy its KV buffers if its first run still held them.
                mx.synchronize()
            reader.finish(reads)
            residents.admit(admitted)
            parts.submit(own, list(admitted), list(admitted.values()))
            waves.compute(layer, lambda slots, experts: parts.submit(slots, experts, np.arange(len(experts))))
        except BaseException:
            reader.wait(reads)
            waves.abandon()
            raise
        return parts.joined()

    def _likely_next(self, count: int) -> list[int]:
        """A chunk needs most of a layer's experts, so the next layer's are prefetched before its routing is known."""
        if self.layer + 1 == len(self.pool.residents):
            return []
        return self.pool.residents[self.layer + 1].best_absent(count)


class Parts:
    """A layer's (row, expert) pairs, computed a few experts at a time."""

    def __init__(self, pool: Pool, x: mx.array, routing: np.ndarray) -> None:
        self._pool, self._routing = pool, routing
        self._vectors = x.reshape(len(x), 1, -1)
        self._is_done = np.zeros(routing.size, bool)
        self._pairs: list[np.ndarray] = []
        self._outputs: list[mx.array] = []

    def submit(self, stack: Slots, experts: Numbers, slots: Numbers) -> mx.array | None:
        """The pairs of `experts`, which are in these `slots` of `stack`. None if there are no such pairs."""
        if not len(experts):
            return None
        chosen = self._routing.ravel()
        slot_of = np.full(self._pool.plan.sizes.count, NO_SLOT, np.uint32)
        slot_of[experts] = slots
        # A prefetched wave can hold experts that were not chosen, or that have since been given a slot.
        (pairs,) = np.nonzero((slot_of[chosen] != NO_SLOT) & ~self._is_done)
        if not len(pairs):
            return None
        by_slot = slot_of[chosen[pairs]].argsort(kind="stable")
        pairs = pairs[by_slot].astype(np.uint32)
        rows = pairs // self._routing.shape[1]
        vectors = mx.take(self._vectors, mx.array(rows), axis=0)
        indices = Pairs(mx.array(chosen[pairs]), is_sorted=True, slots=mx.array(slot_of[chosen[pairs]]))
        output = self._pool.submit(stack.experts.outputs(vectors, indices))
        self._is_done[pairs] = True
        self._pairs.append(pairs)
        self._outputs.append(output)
        return output

    def joined(self) -> mx.array:
        assert self._is_done.all()
        places = mx.array(np.concatenate(self._pairs).argsort().astype(np.uint32))
        return mx.take(mx.concatenate(self._outputs), places, axis=0).reshape(*self._routing.shape, -1)


def obstacle(files: Files, is_sharded: bool) -> str | None:
    """Why a checkpoint's experts cannot be streamed, if they cannot."""
    if is_sharded:
        return "stream_experts cannot be used with several ranks, since a rank's share of an expert is not one piece"
    if not any(layer.sparse for layer in files.config.layers):
        return f"stream_experts cannot be used with {files.name}, which has no routed experts"
    if any(entry.dtype == FP8 for name, entry in files.entries.items() if ".experts." in name):
        return "stream_experts cannot be used with FP8 experts; run `exaone-mlx convert` first"
    return None


def stream_experts(model: Model, layout: Layout, reader: Reader, plan: PoolPlan, folder: Path) -> None:
    """`model` was built from `SlotWeights`, of the checkpoint in `folder`."""
    sparse = {index: block for index, block in enumerate(model.blocks) if isinstance(block.mlp, MoE)}
    layers = [Slots(block["mlp"].experts, layout, f"model.layers.{i}.mlp.switch_mlp") for i, block in sparse.items()]
    pool = Pool(plan, layers, reader, record_of(folder))
    for layer, block in enumerate(sparse.values()):
        block["mlp"].experts = StreamedExperts(pool, layer)
        block.reads_back = True


def allow_stand_ins(model: Model) -> None:
    """`model` has streamed experts."""
    for block in model.blocks:
        if isinstance(block.mlp, MoE):
            block["mlp"].experts.stand_ins = StandIns(block.mlp.router)


def pool_of(model: Model) -> Pool | None:
    return next((module.pool for module in model.modules() if isinstance(module, StreamedExperts)), None)


def reader_of(model: Model) -> Reader | None:
    """Unlike the pool, the reader holds no weights."""
    pool = pool_of(model)
    return pool.reader if pool else None
