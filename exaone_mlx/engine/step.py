"""One pass on the device: draft, run the trunk, sample, and let the drafters catch up."""

from typing import Protocol

import mlx.core as mx

from ..model.network import Model, pick
from ..model.runner import Runner, split_rows
from .sampling import log_probabilities
from .sequence import Sequence
from .speculate.speculator import Speculator
from .work import Pass, Work, sample_rows, token_array


class Observer(Protocol):
    """Reads the trunk's output for every row of some sequences."""

    def reusable_tokens(self, sequence: Sequence) -> int:
        """How many leading tokens of a sequence may come from the prefix cache, and so get no row."""

    def wants(self, work: Work) -> bool: ...

    def observe(self, works: list[Work], hidden: mx.array) -> None:
        """Called once the pass has finished, and before its sequences are told."""


class Stepper:
    def __init__(self, model: Model, runner: Runner, speculator: Speculator, observers: list[Observer]) -> None:
        self.model, self.runner, self.speculator, self.observers = model, runner, speculator, observers

    def launch(self, works: list[Work]) -> Pass:
        """Submit a pass without waiting for it. A cache's length covers the known tokens, and no draft yet."""
        current = Pass(works)

        # 1. Complete the drafts.
        self.speculator.propose(current)

        # 2. Run the trunk. Its last layer skips the rows that are not sampled, unless something reads them.
        tokens = token_array([piece for work in works for piece in work.inputs()])
        is_observed = any(observer.wants(work) for observer in self.observers for work in works)
        if is_observed or self.speculator.reads_hidden:
            hidden = self.runner.trunk(tokens, current.spans)
            sampled_hidden = pick(hidden, current.sampled_rows)
            current.hidden = hidden if is_observed else None
        else:
            hidden = sampled_hidden = self.runner.trunk(tokens, current.spans, current.sampled_rows)
        for work in works:
            work.sequence.cache.length = work.end
            work.sequence.pending = None

        # 3. Sample.
        if current.sampling:
            self._verify(current, sampled_hidden)

        # 4. Let the drafters catch up.
        self.speculator.commit(current, hidden)

        # 5. Submit. No result depends on the last layer's cache entries, whose graph would grow if left unevaluated.
        last_entries = [array for span in current.spans for array in span.caches[-1].arrays]
        finished = self.runner.submit([*current.results, *last_entries], current.spans)
        if not current.results:
            current.results = [finished]
        return current

    def _verify(self, current: Pass, hidden: mx.array) -> None:
        """Sample the model's own token after each work's last token and after each of its drafts."""
        works = current.sampling
        counts = [work.sampled for work in works]
        logits = self.model.head(hidden)
        current.samples = sample_rows(logits, works, counts, ahead=0)
        current.results += current.samples
        for work, (own_logits, tokens) in zip(works, split_rows([logits, current.samples.tokens], counts), strict=True):
            work.sequence.pending = tokens
            top = work.sequence.request.top_logprobs
            if top is not None:
                work.logprobs = log_probabilities(own_logits, tokens, top)
                current.results += work.logprobs
