"""What has been said in a chat, and the settings that are saved with it."""

from dataclasses import dataclass, field

from ...config import Json


@dataclass
class Transcript:
    system: str = ""
    turns: list[Json] = field(default_factory=list)  # the messages after the system prompt
    thinking: bool | None = None  # None leaves it to the chat template

    def with_system(self, turns: list[Json]) -> list[Json]:
        return [{"role": "system", "content": self.system}, *turns] if self.system else turns

    def last_question(self) -> int | None:
        """The index of the user's last message."""
        return max((index for index, turn in enumerate(self.turns) if turn["role"] == "user"), default=None)


def unanswered_calls(turns: list[Json]) -> list[Json]:
    """The tool calls at the end of a conversation that have no result yet."""
    for results, turn in enumerate(reversed(turns)):
        if turn["role"] != "tool":
            return turn.get("tool_calls", [])[results:]
    return []
