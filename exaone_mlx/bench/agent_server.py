"""Runs our server or mlx-lm's with dictated replies: python -m exaone_mlx.bench.agent_server ENGINE JOB FLAGS

Each pass is computed and sampled as usual, and the sampled tokens are then replaced. So the caches, the drafts and
the parsers all do their real work. JOB is a JSON file with the replies' tokens, in the order of the requests.
"""

import json
import random
import runpy
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import mlx.core as mx

from ..chat.prompter import Prepared
from ..config import Json
from ..engine import step, work
from ..engine.engine import Engine
from ..engine.request import Priority
from ..engine.sequence import Sequence
from ..engine.speculate import mtp
from ..engine.work import Pass, Samples, Work
from ..llm import LLM
from .projection import ACCEPTANCE, EVERY_KERNEL, Computed
from .timing import SERVE
from .workloads import OURS

WRONG_DRAFT = 0  # the padding token, which no reply has


class Dictation:
    """The model writes the given replies, and each draft of its MTP layer is right with a chance of `ACCEPTANCE`."""

    def __init__(self, replies: list[list[int]]) -> None:
        self._unasked = iter(replies)
        self._replies: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()
        self._rng = random.Random(0)

    def sample_rows(self, logits: mx.array, works: list[Work], counts: list[int], ahead: int) -> Samples:
        tokens = []
        for each, count in zip(works, counts, strict=True):
            sequence = each.sequence
            if sequence not in self._replies:
                self._replies[sequence] = next(self._unasked)
            reply, first = self._replies[sequence], each.end + ahead - len(sequence.request.prompt)
            for index in range(first, first + count):
                is_right = not ahead or self._rng.random() < ACCEPTANCE
                tokens.append(reply[min(index, len(reply) - 1)] if is_right else WRONG_DRAFT)
        sampled = work.sample_rows(logits, works, counts, ahead)
        dictated = mx.depends(mx.array(tokens, mx.uint32), list(sampled))
        return Samples(dictated, mx.full(len(tokens), ACCEPTANCE))


def dictate_to_ours(job: Json) -> None:
    """Each pass, and each pause of the user's, is appended to the file `job["log"]`."""
    log = open(job["log"], "a", buffering=1)
    launch, take_step, prepare = step.Stepper.launch, Engine.step, LLM.prepare
    projected_seconds = 0.0

    def launch_and_log(stepper: step.Stepper, works: list[Work]) -> Pass:
        nonlocal projected_seconds
        current = launch(stepper, works)
        (only,) = works  # an agent has one request at a time
        kind = "prefill" if only.is_prefill else "decode"
        if only.sequence.request.priority is Priority.BACKGROUND:
            kind = "prefetch"
        computed = Computed(kind, only.span.position, only.span.rows, len(current.drafter_rows))
        print(json.dumps({"pass": asdict(computed)}), file=log)
        projected_seconds += EVERY_KERNEL.seconds(computed)
        return current

    def pause_and_prepare(llm: LLM, prompt: list[Any], **options: Any) -> Prepared:
        """The user types for as long as the prefetching takes here. The projection limits that pause."""
        if isinstance(prompt[-1], dict) and prompt[-1]["role"] == "user":
            started = time.perf_counter()
            llm.wait_until_idle()
            print(json.dumps({"paused": time.perf_counter() - started}), file=log)
        return prepare(llm, prompt, **options)

    patch("exaone_mlx.cli.serve.recorded", nullcontext).start()  # or the user's chat would find it, and get dictation
    patch.object(LLM, "prepare", pause_and_prepare).start()
    sample_rows = Dictation(job["replies"]).sample_rows
    patch.object(step, "sample_rows", sample_rows).start()
    patch.object(mtp, "sample_rows", sample_rows).start()
    patch.object(step.Stepper, "launch", launch_and_log).start()
    # These drafts never err as a copy does, so their agreement with a copy would tell more than a real layer's.
    patch.object(mtp.MTPDrafter, "first_token", lambda *_: None).start()
    if job["projected_clock"]:  # so that the speculator chooses the drafts that it would choose on a Mac
        patch.object(Engine, "step", lambda engine, _: take_step(engine, projected_seconds)).start()


def dictate_to_mlx_lm(job: Json) -> None:
    from mlx_lm import server, tokenizer_utils

    replies, make_sampler = iter(job["replies"]), server._make_sampler

    def make_dictating_sampler(*arguments: Any) -> Callable[[mx.array], mx.array]:
        sample, reply = make_sampler(*arguments), next(replies)
        tokens = iter(reply)
        return lambda logprobs: mx.depends(mx.array([next(tokens, reply[-1])], mx.uint32), [sample(logprobs)])

    server._make_sampler = make_dictating_sampler
    # mlx-lm infers this parser from the real chat template, but not from the demo's.
    infer_parser = tokenizer_utils._infer_tool_parser
    tokenizer_utils._infer_tool_parser = lambda tokenizer: infer_parser(tokenizer) or "json_tools"


if __name__ == "__main__":
    _, engine, job_file, *flags = sys.argv
    dictate = dictate_to_ours if engine == OURS else dictate_to_mlx_lm
    dictate(json.loads(Path(job_file).read_bytes()))
    command = SERVE if engine == OURS else ["server"]
    sys.argv = [engine, *command, *flags]
    runpy.run_module(engine.replace("-", "_"), run_name="__main__")
