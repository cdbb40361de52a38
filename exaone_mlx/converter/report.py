"""How close a conversion is to its source, on text that it was not calibrated on."""

from dataclasses import dataclass
from itertools import compress
from statistics import fmean

import mlx.core as mx
import numpy as np

from ..checkpoint.files import MTP_PREFIX
from ..model.linear import Format, Linear
from .corpus import Documents
from .tensors import pieces, restored

ROWS_AT_ONCE = 512
Pair = tuple[float, float]  # original, converted
ORIGINAL = "the original weights"

# One published probe of K-EXAONE-236B (mlx-lm pull request 719) found P(</think>) to be 0.75 at 8 bits. It was 0.60 at
# 5 bits, where reasoning ends, and 0.04 at 4 bits, where it rarely does. Nothing is known between those two.
STILL_ENDS, RARELY_ENDS = 0.60 / 0.75, 0.04 / 0.75  # as shares of the source's probability
MAY_END = 0.5  # our own line, between those two
UNEXPECTED_ENDING = 0.1  # a source's P(</think>) under this shows that the text does not end where the model would
VERDICT_BASIS = (
    "That is judged from P(</think>) in written conversations, and no reply was generated. In one published probe "
    f"of K-EXAONE, reasoning ended with {STILL_ENDS:.0%} kept, and rarely ended with {RARELY_ENDS:.0%}."
)


@dataclass(frozen=True)
class QualityReport:
    tokens: int
    kl: float
    top1_agreement: float
    end_of_thinking: Pair | None  # mean P(</think>) where the text's reasoning ends
    mtp_agreement: Pair | None  # how often the MTP layer's first choice is its own trunk's
    # An earlier release's journal has a report without these.
    assistant_tokens: int = 0
    assistant_kl: float | None = None
    compared_with: str = ORIGINAL

    @property
    def verdict(self) -> str:
        """Whether reasoning still ends."""
        if not self.end_of_thinking:
            return "Unknown: no reasoning ends with </think> under this model's tokenizer and template."
        original, converted = self.end_of_thinking
        if original < UNEXPECTED_ENDING:
            return "Unknown: the source itself would seldom end its reasoning where the held-out text does."
        kept = converted / original
        if kept >= STILL_ENDS:
            answer = "Should still end"
        elif kept >= MAY_END:
            answer = "May run on, so try it before you rely on it"
        else:
            answer = "Will probably run on, so choose a larger size"
        return f"{answer}: it keeps {kept:.0%} of the source's P(</think>). {VERDICT_BASIS}"

    def lines(self) -> list[str]:
        rows = {"compared with": self.compared_with}
        if self.assistant_kl is not None:
            rows["KL, assistant"] = (
                f"{self.assistant_kl:.4f} nats a token, over {self.assistant_tokens} held-out tokens"
            )
        rows["KL, all"] = f"{self.kl:.4f} nats a token, over {self.tokens} held-out tokens"
        rows["top-1 agreement"] = f"{self.top1_agreement:.1%}"
        if self.end_of_thinking:
            original, converted = self.end_of_thinking
            rows["P(</think>)"] = f"{converted:.3f} where reasoning ends (source {original:.3f})"
        if self.mtp_agreement:
            original, converted = self.mtp_agreement
            rows["MTP agreement"] = f"{converted:.1%} (source {original:.1%})"
        rows["reasoning"] = self.verdict
        return [f"{name:<18}{value}" for name, value in rows.items()]


def describe_source(formats: dict[str, Format]) -> str:
    """`formats` are those of the source's quantized matrices."""
    bits = sorted({format.bits for path, format in formats.items() if not path.startswith(MTP_PREFIX)})
    if not bits:
        return ORIGINAL
    return f"the source, a conversion at {' and '.join(map(str, bits))} bits, whose own error is not counted"


def _logits(states: mx.array, head: Linear) -> mx.array:
    """In float32 a real head takes 3.8 GB, so it is unpacked a band at a time."""
    bands = []
    for band in pieces(len(head.arrays[0]), states.shape[1]):
        bands.append(states @ restored(head, band).T)
        mx.eval(bands[-1])
    return mx.concatenate(bands, axis=1)


class Predictions:
    """What the original or the converted model predicts at each position of the text. Its logits are never all held."""

    def __init__(self, head: Linear, trunk: list[mx.array], mtp: list[mx.array], ending: int | None) -> None:
        """`trunk` and `mtp` have the hidden states of each document. `ending` is the token that ends reasoning."""
        self._head = head
        self._trunk = mx.concatenate(trunk)
        self._mtp = mx.concatenate(mtp) if mtp else None
        self.ending = ending
        self.best: list[int] = []
        self.drafts: list[int] = []
        self.ending_probabilities: list[float] = []

    def predict(self, rows: slice) -> mx.array:
        """Records the next `rows`, and returns their log-probabilities."""
        if self._mtp is not None:
            self.drafts += _logits(self._mtp[rows], self._head).argmax(-1).tolist()
        logits = _logits(self._trunk[rows], self._head)
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        self.best += logprobs.argmax(-1).tolist()
        if self.ending is not None:
            self.ending_probabilities += mx.exp(logprobs[:, self.ending]).tolist()
        return logprobs

    def ending_probability(self, positions: list[int]) -> float:
        return fmean(self.ending_probabilities[position] for position in positions)

    def mtp_agreement(self, positions: list[int]) -> float:
        """A draft is for the token that the trunk predicts one position later."""
        return _share_equal([self.drafts[i] for i in positions], [self.best[i + 1] for i in positions])


def compare(
    documents: Documents, in_replies: list[bool], original: Predictions, converted: Predictions
) -> QualityReport:
    tokens = sum(map(len, documents))
    divergences: list[float] = []
    for start in range(0, tokens, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        p, q = original.predict(rows), converted.predict(rows)
        divergences += (mx.exp(p) * (p - q)).sum(-1).tolist()

    # With the documents laid end to end, the token that follows each position. A document's last has none.
    following = [token for document in documents for token in [*document[1:], None]]
    positions = [position for position, token in enumerate(following) if token is not None]
    ending = mtp_agreement = None
    if ends := [position for position in positions if following[position] == original.ending]:
        ending = (original.ending_probability(ends), converted.ending_probability(ends))
    if original.drafts:
        mtp_agreement = (original.mtp_agreement(positions), converted.mtp_agreement(positions))
    assistant = list(compress(divergences, in_replies))
    return QualityReport(
        tokens=tokens,
        kl=fmean(divergences),
        top1_agreement=_share_equal(original.best, converted.best),
        end_of_thinking=ending,
        mtp_agreement=mtp_agreement,
        assistant_tokens=len(assistant),
        assistant_kl=fmean(assistant) if assistant else None,
    )


def _share_equal(first: list[int], second: list[int]) -> float:
    return float(np.equal(first, second).mean())
