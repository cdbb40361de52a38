"""The real engine around a toy network, so that a test can run thousands of passes and look at each.

A cache entry is its token's id, and the next token is a function of the entries. So a wrong entry changes the reply.
"""

import zlib
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

from exaone_mlx.config import Config
from exaone_mlx.engine.cache.disk import DiskTier, DiskTree
from exaone_mlx.engine.cache.manager import CacheManager
from exaone_mlx.engine.engine import Engine
from exaone_mlx.engine.request import Request, Sampling
from exaone_mlx.engine.scheduler import Scheduler
from exaone_mlx.engine.speculate.copying import CopyDrafter
from exaone_mlx.engine.speculate.mtp import MTPDrafter
from exaone_mlx.engine.speculate.speculator import Speculator
from exaone_mlx.engine.step import Stepper
from exaone_mlx.machine.plan import MemoryPlan
from exaone_mlx.model.cache import CacheLayout
from tools.models.checkpoints import TINY, WINDOW

CONFIG = replace(Config.parse(TINY), kv_heads=1, head_dim=1, context_length=2**16)
LAYOUT = CacheLayout(CONFIG, (CONFIG.layers[0], CONFIG.layers[-1], CONFIG.mtp), itemsize=4)  # window, global, MTP
MESSAGE = 7  # the token that begins a message
SURE = 30.0  # a logit that leaves the other tokens no probability


def checksum(text):
    """The MTP layer never sees the first token, so nothing depends on it."""
    return 110 + zlib.crc32(np.array(text[1:], np.uint32)) % 1900


def reply_to(prompt, count, next_token=checksum):
    text = list(prompt)
    for _ in range(count):
        text.append(next_token(text))
    return text[len(prompt) :]


def store(cache, tokens, position):
    """Returns all that the tokens can see."""
    entries = tokens.reshape(1, 1, -1, 1)
    keys, values = (np.array(array).ravel() for array in cache.extend([entries, entries + 1], position))
    assert np.array_equal(keys + 1, values)
    return keys


class Network:
    """The model and its runner. A hidden state is a token, its logit (the others' are 0) and a draft's depth."""

    config, outputs = CONFIG, CONFIG.vocab_size

    def __init__(self, next_token, draft):
        self.next_token, self.draft = next_token, draft

    def __call__(self, hidden):
        return (mx.arange(self.outputs) == hidden[:, :1]) * hidden[:, 1:2]

    def trunk(self, tokens, spans):
        states = []
        for span, own in self._split(tokens, spans):
            window, text = (store(cache, own, span.position) for cache in span.caches[:2])
            assert np.array_equal(window, text[max(0, span.position - WINDOW + 1) :])
            states += [(self.next_token(text[: end + 1]), SURE, 0) for end in range(span.position, len(text))]
        return mx.array(states)

    def mtp(self, following, hidden, spans):
        states = []
        for span, own in self._split(following, spans):
            text = np.append(0, store(span.caches[-1], own, span.position))
            for end in range(span.position + 1, len(text)):
                depth = hidden[len(states), 2].item() + 1
                states.append((*self.draft(text[: end + 1], depth), depth))
        return mx.array(states)

    def fill_mtp_cache(self, following, hidden, spans):
        for span, own in self._split(following, spans):
            store(span.caches[-1], own, span.position)

    def submit(self, arrays, spans):
        return mx.array(0)

    submit_draft = submit

    def _split(self, tokens, spans):
        ends = np.cumsum([span.rows for span in spans]).tolist()
        return [(span, tokens[end - span.rows : end]) for span, end in zip(spans, ends)]


@dataclass
class Job:
    id: int
    prompt: list
    updates: list = field(default_factory=list)

    @property
    def tokens(self):
        return [token for update in self.updates for token in update.tokens]

    @property
    def cached(self):
        return self.updates[-1].cached


class Toy:
    """`room` and `prefixes` are in tokens. `draft` gives the MTP layer's token and logit for a text and a depth."""

    def __init__(
        self,
        slots=4,
        room=2**15,
        prefixes=2**15,
        chunk=2048,
        attention=2**26,
        folder=None,
        next_token=checksum,
        draft=None,
        row_cost=0.3,
        drafter_row_cost=0.0,
        fused_attention=False,
    ):
        network = Network(next_token, draft or (lambda text, depth: (next_token(text), SURE)))
        plan = MemoryPlan(LAYOUT, 0, chunk, slots, uses_disk=bool(folder))
        disk = folder and DiskTier(DiskTree(folder, LAYOUT, 2**30, "toy"), plan)
        self.caches = CacheManager(plan, 0, LAYOUT.bytes_for(prefixes), frozenset([MESSAGE]), disk)
        self.caches.budget = LAYOUT.bytes_for(room)
        self.scheduler = Scheduler(plan, attention, self.caches)
        self.scheduler.attention_is_fused = fused_attention
        mtp = MTPDrafter(network, network)
        speculator = Speculator([mtp, CopyDrafter(encode=lambda _: [], opinion_of=mtp.first_token)])
        stepper = Stepper(SimpleNamespace(head=network, config=CONFIG), network, speculator, [])
        self._launch, stepper.launch = stepper.launch, self._record
        self.engine = Engine(stepper, self.scheduler, room, None)
        self.row_cost, self.drafter_row_cost, self.clock = row_cost, drafter_row_cost, 0.0  # in plain steps
        self.jobs, self.passes = [], []  # a pass is the rows of each job, by id

    def submit(self, prompt, max_tokens=1, **fields):
        job = Job(len(self.jobs), prompt)
        self.jobs.append(job)
        fields = {"sampling": Sampling(0), "depth": 0, "client": job.id} | fields
        self.engine.submit(job.id, Request(prompt, max_tokens, **fields), job.updates.append)
        return job

    def step(self, count=1):
        for _ in range(count):
            self.engine.step(self.clock)
            assert self.caches.reserved + self.caches.tree.size <= self.caches.budget

    def finish(self):
        for _ in range(5000):
            if not self.engine.busy:
                return
            self.step()
        raise AssertionError("the engine never became idle")

    def run(self, prompt, max_tokens=1, **fields):
        job = self.submit(prompt, max_tokens, **fields)
        self.finish()
        return job

    def _record(self, works):
        self.passes.append({work.sequence.id: work.span.rows for work in works})
        assert len(self.passes[-1]) == len(works)
        current = self._launch(works)
        self.clock += 1 + self.row_cost * (sum(self.passes[-1].values()) - 1) + 0.04 * len(current.drafter_rows)
        self.clock += self.drafter_row_cost * sum(current.drafter_rows)
        return current
