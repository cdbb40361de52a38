"""The drafter's head: the model's own, cut down to the tokens that suit the conversation.

The head is half of what a draft reads, and a draft need only be probably right. A fixed list of common
tokens would miss Korean, so the list is taken from what the model itself has lately found likely.
"""

from collections import deque
from collections.abc import Iterable
from typing import Protocol
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from ...model.linear import Matrix

STATES_KEPT = 64
STATES_NEEDED = 16  # with fewer, the whole head is used
PASSES_BETWEEN_LISTS = 16  # making a list costs about as much as it saves in three drafts
RARITY_PENALTY = 0.5  # times the log of a token's id: BPE numbers common tokens first


class HasTokens(Protocol):
    tokens: list[int]


class Topic:
    """What is known of one conversation's vocabulary."""

    def __init__(self, vocab_size: int) -> None:
        self.states: deque[mx.array] = deque(maxlen=STATES_KEPT)
        self.listed = False
        self._used = np.zeros(vocab_size, np.bool_)
        self._tokens_counted = 0

    def mean_state(self) -> mx.array:
        """The head is linear, so this state's logits are the mean of the recent logits."""
        states = mx.concatenate(list(self.states))
        return states.astype(mx.float32).mean(axis=0).astype(states.dtype)

    def used(self, tokens: list[int]) -> np.ndarray:
        self._used[tokens[self._tokens_counted :]] = True
        self._tokens_counted = len(tokens)
        return self._used


class DraftHead:
    def __init__(self, head: Matrix, size: int) -> None:
        self._head, self._size = head, size
        self._vocab_size = head.outputs
        self._topics: WeakKeyDictionary[HasTokens, Topic] = WeakKeyDictionary()
        self._shortlist: tuple[mx.array, Matrix] | None = None  # token ids, and their rows of the head
        self._passes_since_list = 0

    def observe(self, conversation: HasTokens, states: mx.array, row: int) -> None:
        """`states[row]` is a final hidden state of the trunk's."""
        if self._vocab_size <= self._size:
            return
        if conversation not in self._topics:
            self._topics[conversation] = Topic(self._vocab_size)
        self._topics[conversation].states.append(states[row : row + 1])

    def follow(self, conversations: Iterable[HasTokens]) -> None:
        """Call once in each pass that drafts, with the conversations that it drafts for."""
        topics = {conversation: self._topics.get(conversation) for conversation in conversations}
        known = {each: topic for each, topic in topics.items() if topic and len(topic.states) >= STATES_NEEDED}
        if len(known) < len(topics):
            self._shortlist = None
            return
        self._passes_since_list += 1
        is_stale = self._passes_since_list >= PASSES_BETWEEN_LISTS
        if self._shortlist is None or is_stale or not all(topic.listed for topic in known.values()):
            self._make_shortlist(known)

    def __call__(self, states: mx.array) -> mx.array:
        """Logits over the whole vocabulary, so that a draft meets the noise that the model's own sample will."""
        if self._shortlist is None:
            return self._head(states)
        ids, rows = self._shortlist
        logits = mx.full((states.shape[0], self._vocab_size), -mx.inf, states.dtype)
        return mx.put_along_axis(logits, ids[None], rows(states), axis=1)

    def _make_shortlist(self, topics: dict[HasTokens, Topic]) -> None:
        """Every token that a conversation has used, and then those with the highest mean logits in any of them."""
        logits = self._head(mx.stack([topic.mean_state() for topic in topics.values()])).astype(mx.float32)
        merit = (logits - mx.logsumexp(logits, axis=1, keepdims=True)).max(axis=0)
        merit -= RARITY_PENALTY * mx.log1p(mx.arange(self._vocab_size))
        used = np.any([topic.used(conversation.tokens) for conversation, topic in topics.items()], axis=0)
        merit = mx.where(mx.array(used), mx.inf, merit)
        ids = mx.argpartition(merit, -self._size)[-self._size :]
        self._shortlist = (ids, self._head.select(ids))
        self._passes_since_list = 0
        for topic in topics.values():
            topic.listed = True
