"""The protocol of `chat` and `generate`: the Python API's prompts, options and events, as they are."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from pydantic import Field

from ..chat.events import Done, Event, Progress, Result
from ..chat.options import checked
from ..chat.prompter import Prepared, Prompt
from ..config import Json
from ..llm import LLM
from .protocol import Exchange, Fields, new_id, sse, validated


class EventsFields(Fields):
    prompt: str | list[Any]
    options: Json = {}
    private: bool = False  # keeps the prompt and the reply out of the cache on disk


class CancelFields(Fields):
    id: str = Field(min_length=1)


class EventsExchange(Exchange):
    """Always a stream."""

    def __init__(self, body: Json, llm: LLM) -> None:
        super().__init__({"stream": True}, llm)
        fields = validated(EventsFields, body)
        self.id, self.prompts, self.options = new_id("reply_"), [fields.prompt], dict(checked(fields.options))
        self._is_private = fields.private

    def prepare_choices(self, defaults: Json) -> list[Prepared]:
        """Without the server's defaults, so that a command answers the same with a server as with none."""
        return super().prepare_choices({})

    def prepare(self, prompt: Prompt, options: Json) -> Prepared:
        prepared = super().prepare(prompt, options)
        if not self._is_private:
            return prepared
        # A prefetch of the next turn would be written to the disk too.
        return replace(prepared, request=replace(prepared.request, is_continued=False), next_turn=None)

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        yield {"type": "start", "id": self.id, "loaded": self.llm.is_running}

    def keep_alive(self, prefill: Progress | None) -> str:
        if self.llm.is_running:
            return super().keep_alive(prefill)
        return sse({"type": "loading", "processed": self.llm.progress.loaded, "total": self.llm.progress.total})

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        yield {"type": event.type} | (self.whole([result]) if isinstance(event, Done) else asdict(event))

    def whole(self, results: list[Result]) -> Json:
        return {"result": results[0].as_dict()}

    @staticmethod
    def error(error: BaseException) -> Json:
        return {"type": "error", "error": {"message": str(error)}}
