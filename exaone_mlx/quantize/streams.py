"""The hidden states that calibration carries from layer to layer."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass

import mlx.core as mx
import numpy as np


@dataclass
class Streams:
    """One array of hidden states for each document. The journal stores these fields by name.

    At real width they take 1.7 GB, so a layer replaces each document in place.
    """

    original: list[mx.array]  # through the original weights: the calibration text, then the held-out text
    quantized: list[mx.array]  # through the quantized weights: the held-out text

    @property
    def calibration(self) -> list[mx.array]:
        return self.original[: self.calibration_count]

    @property
    def held_out(self) -> list[mx.array]:
        """What `quantized` would be with no rounding."""
        return self.original[self.calibration_count :]

    @property
    def calibration_count(self) -> int:
        return len(self.original) - len(self.quantized)

    def map(self, change: Callable[[mx.array], mx.array]) -> "Streams":
        original = [evaluated(change(x)) for x in self.original]
        quantized = [evaluated(change(x)) for x in self.quantized]
        return Streams(original, quantized)


def evaluated(array: mx.array) -> mx.array:
    """Compute it now, so that what it was made from can be freed."""
    mx.eval(array)
    return array


def split_by_document(rows: mx.array, documents: Sequence[Sized]) -> list[mx.array]:
    ends = np.cumsum([len(document) for document in documents])
    return list(mx.split(rows, ends[:-1].tolist()))
