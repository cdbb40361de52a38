"""How close a conversion is to its original, on text that it was not calibrated on."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..model.linear import Linear
from .corpus import Documents
from .tensors import pieces, restored

ROWS_AT_ONCE = 512
Pair = tuple[float, float]  # original, converted


@dataclass(frozen=True)
class Report:
    tokens: int
    kl: float
    top1_agreement: float
    end_of_thinking: Pair | None  # mean P(</think>) where the text's reasoning ends
    mtp_agreement: Pair | None  # how often the MTP layer's first choice is its own trunk's

    def lines(self) -> list[str]:
        rows = {
            "KL from original": f"{self.kl:.4f} nats a token, over {self.tokens} held-out tokens",
            "top-1 agreement": f"{self.top1_agreement:.1%}",
        }
        if self.end_of_thinking:
            rows["P(</think>)"] = "{1:.3f} where reasoning ends (original {0:.3f})".format(*self.end_of_thinking)
        if self.mtp_agreement:
            rows["MTP agreement"] = "{1:.1%} (original {0:.1%})".format(*self.mtp_agreement)
        return [f"{name:<18}{value}" for name, value in rows.items()]


def _logits(states: mx.array, head: Linear) -> mx.array:
    """In float32 a real head takes 3.8 GB, so it is unpacked a band at a time."""
    bands = []
    for band in pieces(len(head.arrays[0]), states.shape[1]):
        bands.append(states @ restored(head, band).T)
        mx.eval(bands[-1])
    return mx.concatenate(bands, axis=1)


def compare(
    documents: Documents,
    heads: tuple[Linear, Linear],
    hidden: list[tuple[list[mx.array], list[mx.array]]],
    end_of_thinking: int | None,
) -> Report:
    """Each pair is (original, converted). `hidden` has the trunk's states, then perhaps the MTP layer's."""
    trunk, *mtp = ([mx.concatenate(side) for side in pair] for pair in hidden)
    measured = []
    for start in range(0, len(trunk[0]), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        logits = [_logits(states[rows], head) for states, head in zip(trunk, heads, strict=True)]
        p, q = (side - mx.logsumexp(side, axis=-1, keepdims=True) for side in logits)
        columns = [(mx.exp(p) * (p - q)).sum(-1), *(side.argmax(-1) for side in (p, q))]
        columns += [mx.exp(side[:, end_of_thinking or 0]) for side in (p, q)]
        columns += [
            _logits(states[rows], head).argmax(-1) for pair in mtp for states, head in zip(pair, heads, strict=True)
        ]
        measured.append(np.array([np.array(column) for column in columns], np.float64))
    kl, best, best_converted, ending, ending_converted, *drafts = np.concatenate(measured, axis=1)

    following = np.concatenate([[*document[1:], -1] for document in documents])
    ends, inner = following == end_of_thinking, following[:-1] >= 0
    agreement = [float((d[:-1] == t[1:])[inner].mean()) for d, t in zip(drafts, (best, best_converted), strict=False)]
    return Report(
        tokens=len(kl),
        kl=float(kl.mean()),
        top1_agreement=float((best == best_converted).mean()),
        end_of_thinking=(float(ending[ends].mean()), float(ending_converted[ends].mean())) if ends.any() else None,
        mtp_agreement=(agreement[0], agreement[1]) if agreement else None,
    )
