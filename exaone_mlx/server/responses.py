"""OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation, as Codex's do."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from ..chat.events import Progress, Reasoning, Result, Text, ToolCall
from ..chat.parser import Piece
from ..config import Json
from ..errors import ContextError, require
from ..llm import LLM
from .protocol import BlockExchange, new_id, openai_message, progress_field, sse
from .responses_history import Item, conversation, loaded_tools, qualified
from .validation import Fields, each_validated, validated

FREEFORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# The fields of a request that its response repeats, and their values when they are absent.
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "reasoning": None,
    "temperature": None,
    "text": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
MAX_ECHOED_BYTES = 2**20


class InputFormat(Fields):
    syntax: str = ""
    definition: str = ""


class ToolFields(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: InputFormat | None = None  # of a custom tool
    strict: bool | None = None
    tools: list[Any] = []  # of a namespace


class Offered(NamedTuple):
    namespace: str | None
    tool: ToolFields


class CallPayload(NamedTuple):
    stem: str  # of the names of the call's events
    field: str  # that holds its arguments
    arguments: str


class ResponseFields(Fields):
    input: str | list[Any]
    instructions: str | None = None
    tools: list[Any] = []
    parallel_tool_calls: bool = True


def _offered_tools(declared: list[Any]) -> dict[str, Offered]:
    """By the name that the model sees. Hosted tools, such as web search, have nobody to run them here."""
    offered = []
    for i, tool in enumerate(each_validated(ToolFields, declared, "tools")):
        offered.append(Offered(None, tool))
        offered += [Offered(tool.name, inner) for inner in each_validated(ToolFields, tool.tools, f"tools[{i}].tools")]
    return {
        qualified(entry.namespace, entry.tool.name): entry
        for entry in offered
        if entry.tool.type in ("function", "custom")
    }


def _as_function(name: str, tool: ToolFields) -> Json:
    """The model knows only functions, so a custom tool becomes one that takes a single string."""
    if tool.type != "custom":
        function = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return function | {"strict": True} if tool.strict else function
    paragraphs = [tool.description, 'Pass the whole text, as it is, in the argument "input".']
    if tool.format and tool.format.definition:
        paragraphs.append(f"It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return {"name": name, "description": "\n\n".join(filter(None, paragraphs)), "parameters": FREEFORM}


def _custom_input(arguments: Json) -> str:
    """The text for a custom tool, whatever the model called its argument."""
    if not arguments:
        return ""
    value: Any = arguments  # with no way to choose among several, the tool gets them all and can say what is wrong
    if "input" in arguments:
        value = arguments["input"]
    elif len(arguments) == 1:
        (value,) = arguments.values()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _echoed(body: Json) -> Json:
    """A huge field is left out: several events repeat it, and other streams would wait while each is written."""
    given = {name: body[name] for name in ECHOED if name in body}
    return ECHOED | {name: value for name, value in given.items() if len(json.dumps(value)) <= MAX_ECHOED_BYTES}


class Response(BlockExchange):
    def __init__(self, body: Json, llm: LLM) -> None:
        super().__init__(body, llm)
        request = validated(ResponseFields, body)
        for name in ("previous_response_id", "conversation", "background", "prompt"):
            require(not body.get(name), f"{name} is not supported: this server stores nothing, so send the whole input")
        given = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
        items = each_validated(Item, given, "input")
        self.prompts = [conversation(request.instructions, items)]
        self._tools = _offered_tools(request.tools + loaded_tools(items))
        self.prefer(
            max_tokens=body.get("max_output_tokens"),
            tools=[_as_function(name, entry.tool) for name, entry in self._tools.items()],
        )
        self._response: Json = _echoed(body) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": llm.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        self._numbers = count()

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        item = self.blocks[-1]
        place = {"item_id": item["id"], "output_index": len(self.blocks) - 1}
        if "content" in item:
            place["content_index"] = 0
        return self._event(name, **place, **fields)

    def _payload(self, call: ToolCall) -> CallPayload:
        if self.blocks[-1]["type"] == "custom_tool_call":
            return CallPayload("custom_tool_call_input", "input", _custom_input(call.arguments))
        return CallPayload("function_call_arguments", "arguments", json.dumps(call.arguments, ensure_ascii=False))

    @staticmethod
    def _part(event: Reasoning | Text, text: str) -> Json:
        if isinstance(event, Reasoning):
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        return (self._event(name, response=self._response) for name in ("created", "in_progress"))

    def keep_alive(self, prefill: Progress | None) -> str:
        """Codex does not count a comment as activity."""
        return sse(self._event("in_progress", response=self._response, **progress_field(prefill)))

    def _call_item(self, call: ToolCall) -> Json:
        namespace, tool = self._tools.get(call.name, Offered(None, ToolFields(type="function", name=call.name)))
        item = {"id": new_id("fc_"), "call_id": call.id, "name": tool.name}
        if namespace:
            item["namespace"] = namespace
        if tool.type == "custom":
            return item | {"type": "custom_tool_call", "input": ""}
        return item | {"type": "function_call", "arguments": ""}

    def begin(self, event: Piece) -> Iterator[Json]:
        item: Json
        if isinstance(event, ToolCall):
            item = self._call_item(event)
        elif isinstance(event, Reasoning):
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        else:
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        self.blocks.append(item | {"status": "in_progress"})
        yield self._item_event("output_item.added", item=self.blocks[-1])
        if not isinstance(event, ToolCall):
            yield self._item_event("content_part.added", part=self._part(event, ""))

    def delta(self, event: Piece) -> Json:
        if isinstance(event, ToolCall):
            payload = self._payload(event)
            return self._item_event(f"{payload.stem}.delta", delta=payload.arguments)
        kind = self._part(event, "")["type"]
        return self._item_event(f"{kind}.delta", delta=event.text, logprobs=[])

    def end(self, first: Piece, text: str) -> Iterator[Json]:
        content: Json
        if isinstance(first, ToolCall):
            payload = self._payload(first)
            content = {payload.field: payload.arguments}
            yield self._item_event(f"{payload.stem}.done", name=self.blocks[-1]["name"], **content)
        else:
            part = self._part(first, text)
            content = {"content": [part]}
            yield self._item_event(f"{part['type']}.done", text=text, logprobs=[])
            yield self._item_event("content_part.done", part=part)
        self.blocks[-1] = self.blocks[-1] | content | {"status": "completed"}
        yield self._item_event("output_item.done", item=self.blocks[-1])

    def finish(self, result: Result) -> Iterator[Json]:
        response = self.whole([result])
        yield self._event(response["status"], response=response)

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        stats = result.stats
        cut = result.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self.blocks,
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": stats.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
                "total_tokens": stats.prompt_tokens + stats.generated_tokens,
            },
        }

    def stream_error(self, error: BaseException) -> Json:
        code = "context_length_exceeded" if isinstance(error, ContextError) else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": openai_message(error)}}
        return self._event("failed", response=self._response | failure)

    def overflow_events(self, error: ContextError) -> list[Json]:
        """Codex compacts only after this event: it takes a 400 for a bad request."""
        if not self.stream:
            return []
        return [*self.opening(error.prompt_tokens), self.stream_error(error)]
