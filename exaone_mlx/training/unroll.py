"""The MTP layer run as the engine runs it when it drafts, but from every row of some text at once.

A chain is a run of drafts. One that starts at row p is fed the trunk's state there, and then its own output. Each
draft attends to the first-depth entries of rows up to p, and to the chain's own. FastMTP and EAGLE-3 train this way.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from ..model.cache import Arrays
from ..model.network import MTP
from ..model.runner import split_rows

DEPTH = 3  # drafts in a chain
PIECE_ROWS = 256  # the most chains in a piece
CONTEXT_ROWS = 768  # the most rows before a piece that its chains attend to
MASKED = -1e30


class PieceTensors(NamedTuple):
    """Consecutive rows of an example: `context` of them, `chains` that drafts start from, and `DEPTH` more."""

    embedded: mx.array
    states: mx.array
    position: int  # of the first row
    context: int
    chains: int

    @property
    def starting_states(self) -> mx.array:
        """The trunk's state that each chain starts from."""
        return self.states[self.context : self.context + self.chains]

    @property
    def predicted_states(self) -> mx.array:
        """At depth d, chain i should predict row i + d of these."""
        return self.states[self.context + 1 :]

    def embedded_at(self, depth: int) -> mx.array:
        """The token that each chain is fed at `depth`."""
        first = self.context + 1 + depth
        return self.embedded[first : first + self.chains]


class ChainAttention:
    """The keys and values that one piece's chains have seen, each [KV heads, 1, rows, width]."""

    def __init__(self, context: Arrays | None, window: int | None) -> None:
        self._shared: Arrays = []  # the first-depth entries, which later chains see too
        if context:
            self._shared = [_by_kv_head(array, kv_heads=array.shape[1]) for array in context]
        self._own: list[Arrays] = []  # for each further depth, an entry that only its own chain sees
        self._window = window
        self._depth = 0

    def __call__(self, qkv: Arrays) -> mx.array:
        queries, new_keys, new_values = qkv
        output_shape, kv_heads = queries.shape, new_keys.shape[1]
        queries = _by_kv_head(queries, kv_heads) * queries.shape[-1] ** -0.5
        new = [_by_kv_head(new_keys, kv_heads), _by_kv_head(new_values, kv_heads)]

        # 1. Store this depth's entries.
        if self._depth:
            self._own.append(new)
        elif self._shared:
            self._shared = [mx.concatenate(pair, axis=2) for pair in zip(self._shared, new, strict=True)]
        else:
            self._shared = new

        # 2. One softmax, over a chain's own entries and the shared ones that it can see.
        keys, values = self._shared
        own = self._own[-self._window :] if self._window else self._own
        visible = self._visible(chains=queries.shape[2], rows=keys.shape[2])
        shared_scores = mx.where(visible, queries @ keys.swapaxes(2, 3), MASKED)
        own_scores = [(queries * key).sum(axis=-1, keepdims=True) for key, _ in own]
        weights = mx.softmax(mx.concatenate([*own_scores, shared_scores], axis=-1), axis=-1)

        # 3. Sum the values.
        output = weights[..., len(own) :] @ values
        for index, (_, value) in enumerate(own):
            output = output + weights[..., index : index + 1] * value
        self._depth += 1
        return output.transpose(2, 0, 1, 3).reshape(output_shape)

    def _visible(self, chains: int, rows: int) -> mx.array:
        distance = mx.arange(rows - chains, rows)[:, None] - mx.arange(rows)
        if self._window is None:
            return distance >= 0
        return (distance >= 0) & (distance + self._depth < self._window)


def unroll(mtp: MTP, pieces: Sequence[PieceTensors], window: int | None, depth: int = DEPTH) -> list[mx.array]:
    """The layer's output at each depth, with a row for each chain of each piece.

    A chain is fed the text's own tokens, since the engine drops a chain at its first wrong draft.
    """
    attentions = [ChainAttention(_context_entries(mtp, piece), window) for piece in pieces]
    attend = partial(_attend_each, attentions, [piece.chains for piece in pieces])
    starts = mx.concatenate([piece.position + piece.context + mx.arange(piece.chains) for piece in pieces])
    hidden = mx.concatenate([piece.starting_states for piece in pieces])
    outputs = []
    for step in range(depth):
        embedded = mx.concatenate([piece.embedded_at(step) for piece in pieces])
        # Gradients through the chain would trade the first draft, which counts most, for the deeper ones.
        hidden = mtp(embedded, mx.stop_gradient(hidden), starts + step, attend)
        outputs.append(hidden)
    return outputs


def _context_entries(mtp: MTP, piece: PieceTensors) -> Arrays | None:
    rows = piece.context
    if not rows:
        return None
    return mtp.keys_and_values(piece.embedded[1 : rows + 1], piece.states[:rows], piece.position + mx.arange(rows))


def _attend_each(attentions: list[ChainAttention], counts: list[int], qkv: Arrays) -> mx.array:
    parts = split_rows(qkv, counts)
    return mx.concatenate([attention(part) for attention, part in zip(attentions, parts, strict=True)])


def _by_kv_head(array: mx.array, kv_heads: int) -> mx.array:
    """[rows, heads, 1, width] to [KV heads, heads for each, rows, width]."""
    rows, _, _, width = array.shape
    return array.reshape(rows, kv_heads, -1, width).transpose(1, 2, 0, 3)
