"""What the engine is asked, and what it answers. Requests are plain data, so that ranks can share them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from time import perf_counter
from typing import Any, NamedTuple

from ..errors import check_number

MAX_DRAFTS = 31
MAX_TOP_LOGPROBS = 20
NOT_A_NUMBER = "the model produced NaN: its weights are damaged, or too large for float16"


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_number("top_p", self.top_p, 0, 1)
        check_number("top_k", self.top_k, -1, whole=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class OpenReasoning(NamedTuple):
    """A reply starts inside its reasoning, which the engine may close for the model.

    It does so at the budget, in a loop, when the caller asks, and if the turn would end inside the reasoning.
    """

    budget: int | None  # in tokens
    end: int  # the token that ends reasoning
    closing: list[int]  # the tokens that the engine writes to close the reasoning
    call_end: int | None  # the token that ends a tool call, after which the turn may end without an answer
    end_loops: bool = True


class Priority(IntEnum):
    NORMAL = 0
    BACKGROUND = 1  # runs in short passes, never beside a normal request, which preempts it


class Fork(NamedTuple):
    """Where a prompt parts from an earlier one, its leader. It waits until the leader has been computed that far."""

    leader: int  # the request's id
    position: int


class Quotable(NamedTuple):
    """Texts that a reply may repeat with other tokens than its prompt has. They can change only the reply's speed."""

    documents: Sequence[str] = ()  # the users' messages and the tools' results
    as_json: bool = False  # whether the reply may quote a document inside a JSON string
    prediction: str = ""  # what the caller expects the answer to be


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # with 0, the request ends with its prefill
    sampling: Sampling = Sampling()
    seed: int = 0
    depth: int | None = None  # of drafts; with None, the speculator chooses at each step
    stop_tokens: frozenset[int] = frozenset()
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    scores_prompt: bool = False  # whether the prompt's tokens get log-probabilities too
    thinking: OpenReasoning | None = None
    grammar: str | None = None
    quotable: Quotable = Quotable()
    priority: Priority = Priority.NORMAL
    client: int = 0  # requests that were submitted together have the same client, and share its turn

    # What the caller knows of the prompts that will follow, for the prefix cache.
    fork: Fork | None = None
    snapshots: tuple[int, ...] = ()  # the positions at which later prompts will resume
    rewind: int = 0  # later prompts may also resume at any of this many last positions
    is_continued: bool = True  # if not, the reply is not kept as a prefix, and nothing is written to disk

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"sampling": asdict(self.sampling), "stop_tokens": sorted(self.stop_tokens)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Request":
        typed: dict[str, Any] = {
            "sampling": Sampling(**data["sampling"]),
            "quotable": Quotable(*data["quotable"]),
            "priority": Priority(data["priority"]),
            "fork": data["fork"] and Fork(*data["fork"]),
            "snapshots": tuple(data["snapshots"]),
            "stop_tokens": frozenset(data["stop_tokens"]),
            "logit_bias": {int(token): bias for token, bias in data["logit_bias"].items()},
            "thinking": data["thinking"] and OpenReasoning(*data["thinking"]),
        }
        return cls(**data | typed)


class Logprob(NamedTuple):
    """A token's log-probability in the model's own distribution, before temperature, penalties and filters."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Update:
    """What one step did for one request."""

    prefilled: int  # prompt tokens
    cached: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # those that are new; a prompt's first token has none
    drafted: int = 0
    accepted: int = 0
    finish_reason: str | None = None  # "stop", "length" or "cancelled"
    loop_ended: bool = False  # whether the reasoning has been closed because it only repeated itself
    time: float = field(default_factory=perf_counter)  # of the step, since the update may be read much later
