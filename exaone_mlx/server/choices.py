"""What OpenAI's chat completions and text completions share: a list of choices, whole or in chunks."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from ..chat.events import Done, Event, Result
from ..config import Json
from ..engine.request import Logprob
from ..llm import LLM
from .access import MAX_CHOICES
from .protocol import Exchange, new_id, sse
from .validation import Fields


class StreamOptions(Fields):
    include_usage: bool | None = None


class CommonFields(Fields):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()


class Choices(Exchange):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Json, llm: LLM, fields: CommonFields) -> None:
        super().__init__(body, llm)
        self.id, self.copies = new_id(self.id_prefix), fields.n
        self.include_usage = fields.stream_options.include_usage
        self._logprobs_sent: Counter[int] = Counter()

    @abstractmethod
    def delta(self, index: int, event: Event) -> Json | None: ...

    @abstractmethod
    def choice(self, index: int, result: Result) -> Json: ...

    @abstractmethod
    def spell_logprobs(self, index: int, logprobs: list[Logprob]) -> Json: ...

    def envelope(self, choices: list[Json], **more: Any) -> Json:
        return {
            "id": self.id,
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": self.created,
            "model": self.llm.name,
            "choices": choices,
            **more,
        }

    def chunk(self, index: int, content: Json, finish_reason: str | None = None) -> Json:
        return self.envelope([{"index": index, **content, "finish_reason": finish_reason}])

    @property
    def wants_logprobs(self) -> bool:
        return self.options["logprobs"] is not False  # 0 asks for them with no alternatives

    def logprobs(self, index: int, result: Result) -> Json | None:
        """Those of the answer's tokens that have not been sent yet."""
        if not self.wants_logprobs:
            return None
        first = max(self._logprobs_sent[index], result.stats.reasoning_tokens)
        self._logprobs_sent[index] = len(result.logprobs)
        return self.spell_logprobs(index, result.logprobs[first:])

    def without_stop_tokens(self, logprobs: list[Logprob]) -> list[Logprob]:
        return [entry for entry in logprobs if entry.token not in self.llm.tokenizer.stop_tokens]

    def chunks(self, index: int, event: Event, result: Result) -> Iterator[Json]:
        if self.stream and (delta := self.delta(index, event)) is not None:
            reason = result.finish_reason if isinstance(event, Done) else None
            yield self.chunk(index, delta | {"logprobs": self.logprobs(index, result)}, reason)

    def whole(self, results: list[Result]) -> Json:
        choices = [
            {"index": i, **self.choice(i, result), "finish_reason": result.finish_reason}
            for i, result in enumerate(results)
        ]
        return self.envelope(choices, usage=self.usage(results))

    def closing(self, results: list[Result]) -> str:
        usage = sse(self.envelope([], usage=self.usage(results))) if self.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def usage(self, results: list[Result]) -> Json:
        firsts = [result.stats for result in results[:: self.copies]]  # a prompt counts once, however large n is
        prompt = sum(stats.prompt_tokens for stats in firsts)
        completion = sum(len(result.tokens) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(result.stats.reasoning_tokens for result in results)},
        }
