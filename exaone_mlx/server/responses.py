"""OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation, as Codex's do."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from ..chat.events import Reasoning, Result, Text, ToolCall
from ..chat.messages import flatten
from ..config import Json
from ..errors import InputError, require
from ..llm import LLM
from .fields import Fields, format_schema, validated
from .protocol import BlockExchange, new_id

FREEFORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Item(Fields):
    type: str = "message"
    role: str | None = None
    content: Any = None
    summary: list[Json] | None = None
    name: str = ""
    namespace: str | None = None
    call_id: str | None = None
    arguments: str = ""
    input: str = ""
    output: Any = None


class InputFormat(Fields):
    syntax: str = ""
    definition: str = ""


class Tool(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: list["Tool"] = []


class TextOptions(Fields):
    format: Json | None = None


class Request(Fields):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Tool] = []
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _as_function(name: str, tool: Tool) -> Json:
    """The model knows only functions, so a custom tool becomes one that takes a single string."""
    if tool.type != "custom":
        return {"name": name, "description": tool.description, "parameters": tool.parameters}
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


def _messages(items: list[Item]) -> list[Json]:
    messages: list[Json] = []

    def assistant() -> Json:
        """Reasoning, text and calls are separate items here, but one turn for the model."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        return messages[-1]

    for i, item in enumerate(items):
        if item.type == "message" and item.role == "assistant":
            assistant()["content"] += flatten(item.content, f"input[{i}].content")
        elif item.type == "message":
            messages.append({"role": item.role, "content": item.content})
        elif item.type == "reasoning":
            assistant()["reasoning_content"] += flatten(item.content or item.summary, f"input[{i}].content")
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            name = _qualified(item.namespace, item.name)
            assistant()["tool_calls"].append({"id": item.call_id, "name": name, "arguments": arguments})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        else:
            raise InputError(f"input[{i}] has type {item.type!r}, which is not supported")
    return messages


class Response(BlockExchange):
    def __init__(self, body: Json, llm: LLM) -> None:
        super().__init__(body, llm)
        request = validated(Request, body)
        for name in ("previous_response_id", "conversation", "background", "prompt"):
            require(not body.get(name), f"{name} is not supported: this server stores nothing, so send the whole input")
        items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
        messages = _messages([validated(Item, item, f"input[{i}]") for i, item in enumerate(items)])
        require(messages, "input is empty")
        self.prompts = [
            ([{"role": "system", "content": request.instructions}] if request.instructions else []) + messages
        ]
        nested = [(None, tool) for tool in request.tools] + [
            (t.name, inner) for t in request.tools for inner in t.tools
        ]
        # Hosted tools, such as web search, have nobody to run them here; the model is not told of them.
        self._tools = {_qualified(space, t.name): (space, t) for space, t in nested if t.type in ("function", "custom")}
        self.options |= {
            "max_tokens": body.get("max_output_tokens"),
            "tools": [_as_function(name, tool) for name, (_, tool) in self._tools.items()],
            "tool_choice": body.get("tool_choice"),
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        self.set_schema("text.format", format_schema(request.text.format))
        echoed = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
        self._response: Json = {name: body.get(name) for name in echoed} | {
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
            "tools": body.get("tools", []),
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        self._numbers = count()

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        place = {"item_id": self.blocks[-1]["id"], "output_index": len(self.blocks) - 1}
        return self._event(name, **place, **({"content_index": 0} if "content" in self.blocks[-1] else {}), **fields)

    def _payload(self, call: ToolCall) -> tuple[str, str, str]:
        """The stem of a call's event names, the field that holds its arguments, and those."""
        if self.blocks[-1]["type"] == "custom_tool_call":
            return "custom_tool_call_input", "input", _custom_input(call.arguments)
        return "function_call_arguments", "arguments", json.dumps(call.arguments, ensure_ascii=False)

    @staticmethod
    def _part(event: Reasoning | Text, text: str) -> Json:
        if isinstance(event, Reasoning):
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        return (self._event(name, response=self._response) for name in ("created", "in_progress"))

    def begin(self, event: Reasoning | Text | ToolCall) -> Iterator[Json]:
        item: Json
        if isinstance(event, ToolCall):
            namespace, tool = self._tools.get(event.name, (None, Tool(type="function", name=event.name)))
            item = (
                {"type": "custom_tool_call", "input": ""}
                if tool.type == "custom"
                else {"type": "function_call", "arguments": ""}
            )
            item |= {"id": new_id("fc_"), "call_id": event.id, "name": tool.name} | (
                {"namespace": namespace} if namespace else {}
            )
        elif isinstance(event, Reasoning):
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        else:
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        self.blocks.append(item | {"status": "in_progress"})
        yield self._item_event("output_item.added", item=self.blocks[-1])
        if not isinstance(event, ToolCall):
            yield self._item_event("content_part.added", part=self._part(event, ""))

    def delta(self, event: Reasoning | Text | ToolCall) -> Json:
        if isinstance(event, ToolCall):
            stem, _, arguments = self._payload(event)
            return self._item_event(f"{stem}.delta", delta=arguments)
        return self._item_event(f"{self._part(event, '')['type']}.delta", delta=event.text, logprobs=[])

    def end(self, first: Reasoning | Text | ToolCall, text: str) -> Iterator[Json]:
        content: Json
        if isinstance(first, ToolCall):
            stem, field, arguments = self._payload(first)
            content = {field: arguments}
            yield self._item_event(f"{stem}.done", name=self.blocks[-1]["name"], **content)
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
        stats, cut = results[0].stats, results[0].finish_reason == "length"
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
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response | failure)
