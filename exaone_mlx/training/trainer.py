"""Trains the MTP layer to follow the trunk: the teacher, the loss and the optimiser's loop."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np

from ..config import Config
from ..engine.sampling import largest
from ..model.linear import Matrix
from .layer import Parameters, build
from .unroll import CONTEXT_ROWS, DEPTH, PIECE_ROWS, PieceTensors, unroll
from .workspace import Example, Examples

LIKELY_TOKENS = 12  # of each row, that go on a batch's shortlist
SAMPLED_TOKENS = 512  # of the other tokens, that go on it too

DEPTH_DECAY = 0.5  # a deeper draft counts only if those before it were right
STATE_WEIGHT = 2.0  # the next draft is fed this state, which teaches much more per token than the distribution

BATCH_CHAINS = 384  # at least; the last piece may add 255
WARMUP_STEPS = 20
MAX_GRADIENT_NORM = 1.0
BETAS = [0.9, 0.95]
MOMENTS = ("m", "v")  # what Adam keeps for each parameter


class Part(NamedTuple):
    """The rows of an example from which one piece's chains start."""

    example: Example
    first: int
    chains: int

    def is_within_text(self, depth: int) -> np.ndarray:
        """Whether each chain's draft has a state to be compared with. Near the example's end, deep drafts do not."""
        return self.first + 1 + depth + np.arange(self.chains) < self.example.rows


def parts_of(examples: list[Example]) -> Iterator[Part]:
    for example in examples:
        count = math.ceil(example.drafted_rows / PIECE_ROWS)
        for rows in np.array_split(np.arange(example.first, example.rows - 1), count):
            yield Part(example, int(rows[0]), len(rows))


class Teacher:
    """Stands in for the trunk, with the states that were collected from it, its embedding and its head."""

    def __init__(self, embedding: Matrix, head: Matrix, examples: Examples) -> None:
        self._embedding, self._head, self._examples = embedding, head, examples
        self.vocab_size = head.outputs
        self._likely: dict[Part, np.ndarray] = {}

    def piece(self, part: Part) -> PieceTensors:
        start = max(0, part.first - CONTEXT_ROWS)
        end = part.first + part.chains + DEPTH
        tokens, states = self._examples.read(part.example, slice(start, min(end, part.example.rows)))
        # Past the example's end its last row is repeated, and `is_within_text` leaves those drafts out.
        padded = np.minimum(np.arange(end - start), len(tokens) - 1)
        return PieceTensors(
            embedded=self._embedding.rows(mx.array(tokens[padded])).astype(mx.float32),
            states=mx.array(states[padded]).astype(mx.float32),
            position=part.example.position + start,
            context=part.first - start,
            chains=part.chains,
        )

    def logits(self, states: mx.array) -> mx.array:
        return self._head(states).astype(mx.float32)

    def head_rows(self, tokens: np.ndarray) -> mx.array:
        return self._head.rows(mx.array(tokens)).astype(mx.float32)

    def likely_tokens(self, part: Part, piece: PieceTensors) -> np.ndarray:
        """The tokens that the trunk ranks among its first few, at any row that the part's chains predict."""
        if part not in self._likely:
            logits = self.logits(piece.predicted_states)
            self._likely[part] = np.unique(np.array(largest(logits, LIKELY_TOKENS)))
        return self._likely[part]


class TrunkOutput(NamedTuple):
    """What the trunk gives at one depth, with a row for each chain."""

    states: mx.array
    probabilities: mx.array  # over the shortlist
    weights: mx.array


class Batch(NamedTuple):
    """The whole head would cost more than the layer, so distributions are compared over a shortlist.

    The shortlist has every token that is likely somewhere in the batch, and a sample that stands for all the others.
    """

    pieces: list[PieceTensors]
    head: mx.array  # the shortlist's rows
    log_counts: mx.array  # the log of how many tokens each shortlisted token stands for
    weights: list[mx.array]  # of each chain at each depth. They sum to 1.

    def log_probabilities(self, states: mx.array) -> mx.array:
        logits = mx.addmm(self.log_counts, states, self.head.T)
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)

    def targets(self) -> list[TrunkOutput]:
        """One target for each depth."""
        states = [piece.predicted_states for piece in self.pieces]
        probabilities = [mx.exp(self.log_probabilities(rows)) for rows in states]
        return [
            TrunkOutput(self._by_chain(states, depth), self._by_chain(probabilities, depth), weights)
            for depth, weights in enumerate(self.weights)
        ]

    def _by_chain(self, arrays: list[mx.array], depth: int) -> mx.array:
        """From each piece's array, the row that each of its chains predicts at `depth`."""
        rows = [array[depth : depth + piece.chains] for array, piece in zip(arrays, self.pieces, strict=True)]
        return mx.concatenate(rows)


def _make_batch(teacher: Teacher, parts: Sequence[Part], rng: np.random.Generator, depth: int = DEPTH) -> Batch:
    pieces = [teacher.piece(part) for part in parts]

    # 1. The shortlist.
    likely_by_part = [teacher.likely_tokens(part, piece) for part, piece in zip(parts, pieces, strict=True)]
    likely = np.unique(np.concatenate(likely_by_part))
    others = np.setdiff1d(np.arange(teacher.vocab_size), likely, assume_unique=True)
    sampled = rng.choice(others, min(SAMPLED_TOKENS, len(others)), replace=False)
    log_counts = np.zeros(len(likely) + len(sampled), np.float32)
    if len(sampled):
        log_counts[len(likely) :] = math.log(len(others) / len(sampled))

    # 2. How much each draft counts.
    weights = []
    for step in range(depth):
        has_target = np.concatenate([part.is_within_text(step) for part in parts])
        weights.append(np.where(has_target, DEPTH_DECAY**step, 0.0))
    total = np.sum(weights)
    return Batch(
        pieces,
        teacher.head_rows(np.concatenate([likely, sampled])),
        mx.array(log_counts),
        [mx.array(weight / total, mx.float32) for weight in weights],
    )


def _loss(parameters: Parameters, config: Config, batch: Batch) -> mx.array:
    total = mx.array(0.0)
    for output, target in _outputs_and_targets(parameters, config, batch):
        cross_entropy = -(target.probabilities * batch.log_probabilities(output)).sum(axis=-1)
        state_error = mx.abs(output - target.states).mean(axis=-1) / mx.abs(target.states).mean()
        total = total + (target.weights * (cross_entropy + STATE_WEIGHT * state_error)).sum()
    return total


def _overlap(parameters: Parameters, config: Config, batch: Batch) -> mx.array:
    """The probability mass that the two distributions share: close to the acceptance rate, and much cheaper."""
    total = mx.array(0.0)
    for output, target in _outputs_and_targets(parameters, config, batch):
        shared = mx.minimum(target.probabilities, mx.exp(batch.log_probabilities(output))).sum(axis=-1)
        total = total + (target.weights * shared).sum()
    return total


def _outputs_and_targets(
    parameters: Parameters, config: Config, batch: Batch
) -> Iterator[tuple[mx.array, TrunkOutput]]:
    """The layer's output and its target, at each depth."""
    targets = batch.targets()
    outputs = unroll(build(config, parameters), batch.pieces, config.mtp.window, depth=len(targets))
    return zip(outputs, targets, strict=True)


@dataclass(frozen=True)
class Hyperparameters:
    rate_times_width: float  # Adam's best learning rate falls with the layer's width
    epochs: int
    depth: int = DEPTH


FINE_TUNING = Hyperparameters(rate_times_width=0.3, epochs=4)  # 5e-5 at K-EXAONE's width
FROM_SCRATCH = Hyperparameters(rate_times_width=1.0, epochs=4)


def _batches_of(parts: list[Part]) -> Iterator[list[Part]]:
    batch: list[Part] = []
    for part in parts:
        batch.append(part)
        if sum(each.chains for each in batch) >= BATCH_CHAINS:
            yield batch
            batch = []
    if batch:
        yield batch


class Trainer:
    def __init__(
        self, config: Config, parameters: Parameters, teacher: Teacher, parts: list[Part], hyper: Hyperparameters
    ) -> None:
        self._config, self._teacher, self._recipe = config, teacher, hyper
        self.parameters = parameters
        self._optimizer = optim.Adam(0.0, BETAS, bias_correction=True)
        self._optimizer.init(parameters)
        rng = np.random.default_rng(0)
        orders = [rng.permutation(len(parts)) for _ in range(hyper.epochs)]
        self.schedule = list(_batches_of([parts[index] for order in orders for index in order]))

    @property
    def steps(self) -> int:
        return int(self._optimizer.step)

    @property
    def share_done(self) -> float:
        return self.steps / len(self.schedule)

    def step(self, progress: float) -> None:
        """The learning rate falls to 0 as `progress` reaches 1."""
        steps, hyper = self.steps, self._recipe
        batch = _make_batch(self._teacher, self.schedule[steps], np.random.default_rng(steps), hyper.depth)
        gradients = mx.grad(_loss)(self.parameters, self._config, batch)
        gradients, _ = optim.clip_grad_norm(gradients, MAX_GRADIENT_NORM)
        mx.eval(gradients)  # so that the activations are freed before the update

        warmup = min(1.0, (steps + 1) / WARMUP_STEPS)
        peak_rate = hyper.rate_times_width / self._config.hidden_size
        self._optimizer.learning_rate = peak_rate * warmup * (1 - progress)
        self.parameters = self._optimizer.apply_gradients(gradients, self.parameters)
        del gradients  # with no other reference, MLX updates in place
        for array in self.parameters.values():  # one at a time, so that there are few temporary copies
            mx.eval(array)
        mx.eval(self._optimizer.state)

    def validate(self, parts: list[Part]) -> float:
        """The mean `_overlap` on held-out parts. Higher is better."""
        rng = np.random.default_rng(0)
        batches = (_make_batch(self._teacher, batch, rng) for batch in _batches_of(parts))
        return float(np.mean([_overlap(self.parameters, self._config, batch).item() for batch in batches]))

    def state(self) -> dict[str, mx.array]:
        adam = self._optimizer.state
        moments = {f"{name}.{moment}": adam[name][moment] for name in self.parameters for moment in MOMENTS}
        return self.parameters | moments | {"step": adam["step"]}

    def restore(self, state: dict[str, mx.array]) -> None:
        if not state:
            return
        adam = self._optimizer.state
        adam["step"] = state["step"]
        for name in self.parameters:
            self.parameters[name] = state[name]
            adam[name] = {moment: state[f"{name}.{moment}"] for moment in MOMENTS}
