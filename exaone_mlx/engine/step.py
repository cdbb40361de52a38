"""One pass on the device: draft, run the trunk, sample, and let the drafter catch up."""

from collections.abc import Callable

import mlx.core as mx

from ..model.network import Model, pick
from ..model.runner import Runner
from ..model.spans import split_rows
from .sampling import log_probabilities
from .speculate.mtp import MTPDrafter
from .work import Pass, Work, sample_rows, token_array


class Stepper:
    def __init__(self, model: Model) -> None:
        self.model, self.runner = model, Runner(model)
        self.drafter = MTPDrafter(self.runner, model.head) if model.mtp else None
        self.observer: Callable[[Pass, mx.array], None] | None = None  # is shown the trunk's output for every row

    def launch(self, works: list[Work], guess: bool) -> Pass:
        """Submit a pass without waiting for it. Caches commit the known tokens; drafts wait for the verdict."""
        current = Pass(works)

        # 1. Extend the last pass's guesses to full drafts.
        if self.drafter:
            self.drafter.propose(works)

        # 2. Run the trunk. Only the MTP layer and scoring need the last layer's output for rows that are not sampled.
        tokens = token_array([piece for work in works for piece in work.inputs()])
        scores = any(work.scored for work in works)
        if self.drafter or scores or self.observer:
            hidden = self.runner.trunk(tokens, current.spans)
            sampled_hidden = pick(hidden, current.sampled_rows)
            current.hidden = hidden if scores else None
            if self.observer:
                self.observer(current, hidden)
        else:
            sampled_hidden = self.runner.trunk(tokens, current.spans, current.sampled_rows)
        for work in works:
            work.sequence.cache.length = work.end
            work.sequence.pending = None

        # 3. Sample.
        if current.sampling:
            self._verify(current, sampled_hidden)

        # 4. Bring the MTP layer level, and with `guess` have it draft the next token.
        if self.drafter:
            self.drafter.observe(current.sampling, sampled_hidden)
            self.drafter.commit(current, hidden, guess)

        # 5. Nothing else depends on the last layer's entries, and an unevaluated graph would grow.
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
