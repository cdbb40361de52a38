"""The optimiser's loop, and its state."""

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np

from ..config import Config
from .layer import Parameters
from .objective import loss, make_batch, overlap
from .teacher import Part, Teacher
from .unroll import DEPTH

BATCH_CHAINS = 384  # at least; the last piece may add 255
WARMUP_STEPS = 20
MAX_GRADIENT_NORM = 1.0
BETAS = [0.9, 0.95]
MOMENTS = ("m", "v")  # what Adam keeps for each parameter


@dataclass(frozen=True)
class Recipe:
    rate_times_width: float  # Adam's best learning rate falls with the layer's width
    epochs: int
    depth: int = DEPTH


FINE_TUNING = Recipe(rate_times_width=0.3, epochs=4)  # 5e-5 at K-EXAONE's width
FROM_SCRATCH = Recipe(rate_times_width=1.0, epochs=4)


def batches_of(parts: list[Part]) -> Iterator[list[Part]]:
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
        self, config: Config, parameters: Parameters, teacher: Teacher, parts: list[Part], recipe: Recipe
    ) -> None:
        self._config, self._teacher, self._recipe = config, teacher, recipe
        self.parameters = parameters
        self._optimizer = optim.Adam(0.0, BETAS, bias_correction=True)
        self._optimizer.init(parameters)
        rng = np.random.default_rng(0)
        orders = [rng.permutation(len(parts)) for _ in range(recipe.epochs)]
        self.schedule = list(batches_of([parts[index] for order in orders for index in order]))

    @property
    def steps(self) -> int:
        return int(self._optimizer.step)

    @property
    def share_done(self) -> float:
        return self.steps / len(self.schedule)

    def step(self, progress: float) -> None:
        """The learning rate falls to 0 as `progress` reaches 1."""
        steps, recipe = self.steps, self._recipe
        batch = make_batch(self._teacher, self.schedule[steps], np.random.default_rng(steps), recipe.depth)
        gradients = mx.grad(loss)(self.parameters, self._config, batch)
        gradients, _ = optim.clip_grad_norm(gradients, MAX_GRADIENT_NORM)
        mx.eval(gradients)  # so that the activations are freed before the update

        warmup = min(1.0, (steps + 1) / WARMUP_STEPS)
        peak_rate = recipe.rate_times_width / self._config.hidden_size
        self._optimizer.learning_rate = peak_rate * warmup * (1 - progress)
        self.parameters = self._optimizer.apply_gradients(gradients, self.parameters)
        del gradients  # with no other reference, MLX updates in place
        for array in self.parameters.values():  # one at a time, so that there are few temporary copies
            mx.eval(array)
        mx.eval(self._optimizer.state)

    def score(self, parts: list[Part]) -> float:
        """Higher is better."""
        rng = np.random.default_rng(0)
        batches = (make_batch(self._teacher, batch, rng) for batch in batches_of(parts))
        return float(np.mean([overlap(self.parameters, self._config, batch).item() for batch in batches]))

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
