"""What a reply is made of: the events of a stream, and the result that ends it."""

import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from ..engine.request import Logprob


@dataclass(frozen=True)
class Progress:
    """How far the prefill has come: `read` of the prompt's `total` tokens."""

    type: ClassVar[Literal["progress"]] = "progress"
    read: int
    total: int
    cached: int


@dataclass(frozen=True)
class Reasoning:
    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str


@dataclass(frozen=True)
class Text:
    type: ClassVar[Literal["text"]] = "text"
    text: str


@dataclass(frozen=True)
class ToolCall:
    type: ClassVar[Literal["tool_call"]] = "tool_call"
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass
class Stats:
    prompt_tokens: int
    cached_tokens: int = 0
    generated_tokens: int = 0
    reasoning_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    drafted_by_position: list[int] = field(default_factory=list)
    accepted_by_position: list[int] = field(default_factory=list)
    time_to_first_token: float = 0.0
    total_time: float = 0.0
    prompt_tokens_per_second: float = 0.0
    tokens_per_second: float = 0.0
    peak_memory: int = 0
    # With streamed experts. These count all that the engine ran during this reply.
    expert_hit_rate: float | None = None
    expert_bytes_read: int = 0

    @property
    def acceptance(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        while len(self.drafted_by_position) < drafted:
            self.drafted_by_position.append(0)
            self.accepted_by_position.append(0)
        for position in range(drafted):
            self.drafted_by_position[position] += 1
        for position in range(accepted):
            self.accepted_by_position[position] += 1


@dataclass
class Result:
    stats: Stats
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # the token that ended the turn included
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str = ""  # "stop", "length", "tool_calls" or "cancelled"
    stop_string: str | None = None
    context_full: bool = False  # with "length": it was the context that cut the reply, not max_tokens
    loop_ended: bool = False  # the reasoning only repeated itself, so it was closed for the model

    def __post_init__(self) -> None:
        # Not fields, so that a result stays plain data for `asdict`.
        self.read_answer: Callable[[str], Any] | None = None
        self.prompt_logprobs: list[Logprob] = []  # of a prompt that is scored, from its second token on

    @property
    def parsed(self) -> Any:
        """The answer under `json_schema`: an instance of its pydantic model, or else plain data.

        None if the reply was cut short, or called a tool.
        """
        if self.read_answer is None or self.finish_reason != "stop":
            return None
        return self.read_answer(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text, "reasoning_content": self.reasoning}
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        if calls:
            message["tool_calls"] = calls
        return message

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"logprobs": [logprob._asdict() for logprob in self.logprobs]}


@dataclass(frozen=True)
class Done:
    type: ClassVar[Literal["done"]] = "done"
    result: Result


Event = Progress | Reasoning | Text | ToolCall | Done
