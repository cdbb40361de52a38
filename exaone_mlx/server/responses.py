"""OpenAI's Responses API."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from ..chat.events import Progress, Reasoning, Result, Text, ToolCall
from ..chat.messages import custom_as_function
from ..chat.parser import Piece
from ..chat.prompter import Prepared, Prompt
from ..config import Json
from ..errors import ContextError, require
from ..llm import LLM
from .client_tools import OPENAI_TOOLS, check_left_out, custom_input
from .fields import OFF, refuse_fields
from .protocol import (
    BlockExchange,
    Fields,
    each_validated,
    loop_field,
    new_id,
    openai_message,
    progress_field,
    sse,
    validated,
)
from .responses_history import Store, conversation, input_parts, item_name, loaded_tools, qualified, response_name

# The fields of a request that its response repeats, and their values when they are absent.
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
MAX_ECHOED_BYTES = 2**20
# For the calls whose arguments are text: the item's field that holds the text, and the stem of its events' names.
STREAMED_CALLS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class Environment(Fields):
    type: str = "local"
    skills: list[Any] = []


class ResponsesTool(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None  # of a custom tool
    strict: bool | None = None
    tools: list[Any] = []  # of a namespace
    execution: str | None = None  # of a tool search
    environment: Environment | None = None  # of a shell
    allowed_callers: list[str] | None = None

    @property
    def is_offered(self) -> bool:
        """Whether the model calls this tool itself, and the client runs it."""
        if self.allowed_callers and "direct" not in self.allowed_callers:
            return False
        if self.type == "tool_search":
            return self.execution == "client"
        if self.environment and self.environment.type != "local":
            return False
        return self.type in ("function", "custom", *OPENAI_TOOLS)


class Offered(NamedTuple):
    namespace: str | None
    tool: ResponsesTool


class ChosenTool(Fields):
    type: str = "function"
    name: str = ""
    namespace: str | None = None

    @property
    def shown_name(self) -> str:
        return qualified(self.namespace, self.name or self.type)


class AllowedTools(Fields):
    mode: str
    tools: list[Any]


class CacheOptions(Fields):
    prewarm: bool = False


class ResponseFields(Fields):
    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Any] = []
    parallel_tool_calls: bool = True
    include: list[Any] = []
    prompt_cache_options: CacheOptions = CacheOptions()


def _offered_tools(declared: list[Any]) -> dict[str, Offered]:
    """The tools that the model is offered, by the names that it sees."""
    entries = []
    for i, tool in enumerate(each_validated(ResponsesTool, declared, "tools")):
        members = each_validated(ResponsesTool, tool.tools, f"tools[{i}].tools")
        if members and tool.description:  # the model sees no namespaces, so the first member describes this one
            paragraphs = [members[0].description, f"About {tool.name}: {tool.description}"]
            members[0].description = "\n\n".join(filter(None, paragraphs))
        entries += [Offered(tool.name, member) for member in members] or [Offered(None, tool)]

    offered: dict[str, Offered] = {}
    for entry in entries:
        if entry.tool.is_offered:
            name = qualified(entry.namespace, entry.tool.type if entry.tool.type in OPENAI_TOOLS else entry.tool.name)
            require(offered.get(name, entry).tool.type == entry.tool.type, f"two kinds of tool are named {name}")
            offered[name] = entry
    check_left_out([tool.type for _, tool in entries if not tool.is_offered], bool(offered))
    return offered


def _as_function(name: str, tool: ResponsesTool) -> Json:
    """The model knows only functions, so it is shown every kind of tool as one."""
    if tool.type == "function":
        function: Json = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return function | {"strict": True} if tool.strict else function
    if tool.type == "custom":
        custom = {"name": name, "description": tool.description, "format": {"grammar": tool.format}}
        return custom_as_function(custom, "a custom tool")
    function = OPENAI_TOOLS[tool.type].as_function(name)
    if tool.type == "tool_search":
        function["description"] = tool.description or function["description"]
        function["parameters"] = tool.parameters or function["parameters"]
    if tool.environment and tool.environment.skills:
        skills = json.dumps(tool.environment.skills, ensure_ascii=False)
        function["description"] += f"\n\nTo use one of these skills, read SKILL.md under its path: {skills}"
    return function


def _tool_choice(choice: Json, offered: dict[str, Offered]) -> Json:
    """As chat completions spell it, with the names that the model sees."""
    if choice.get("type") != "allowed_tools":
        return {"name": validated(ChosenTool, choice, "tool_choice").shown_name}
    allowed = validated(AllowedTools, choice, "tool_choice")
    chosen = {tool.shown_name for tool in each_validated(ChosenTool, allowed.tools, "tool_choice.tools")}
    members = {name for name, entry in offered.items() if entry.namespace in chosen}  # a namespace allows them all
    namespaces = {entry.namespace for entry in offered.values()} - offered.keys()
    names = sorted(members | chosen - namespaces)
    return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": names}}


def _call_fields(tool: ResponsesTool, call: ToolCall) -> Json:
    """The item for a call, in its tool's own kind.

    A call that does not fit that kind stays a function call, as the model wrote it, for the client to turn down.
    """
    arguments = call.arguments
    if tool.type == "custom":
        return {"type": "custom_tool_call", "name": tool.name, "input": custom_input(arguments)}
    if tool.type == "tool_search":
        return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    if tool.type == "function" or not OPENAI_TOOLS[tool.type].accepts(arguments):
        name = tool.name if tool.type == "function" else tool.type
        return {"type": "function_call", "name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    given = {name: value for name, value in arguments.items() if value is not None}
    if tool.type == "shell":
        return {"type": "shell_call", "action": given}
    if tool.type == "local_shell":
        return {"type": "local_shell_call", "action": given | {"type": "exec", "env": given.get("env", {})}}
    return {"type": "apply_patch_call", "operation": given}


def _echoed(body: Json) -> Json:
    """A huge field is left out: several events repeat it, and other streams would wait while each is written."""
    given = {name: body[name] for name in ECHOED if name in body}
    return ECHOED | {name: value for name, value in given.items() if len(json.dumps(value)) <= MAX_ECHOED_BYTES}


class ResponsesExchange(BlockExchange):
    unsupported = BlockExchange.unsupported | {
        **dict.fromkeys(("background", "context_management", "conversation", "prompt"), OFF),
        "reasoning.mode": ("standard",),
        "reasoning.experimental": (),
    }

    def __init__(self, body: Json, llm: LLM, store: Store | None = None) -> None:
        super().__init__(body, llm)
        request = validated(ResponseFields, body)
        with_logprobs = "message.output_text.logprobs" in request.include
        require(not with_logprobs, "include: message.output_text.logprobs is not supported")
        self.prefill_only = request.prompt_cache_options.prewarm

        store = store or Store()
        given = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
        self._parts = input_parts(given, request.previous_response_id, store)
        self.prompts = [conversation(request.instructions, self._parts)]
        self._store = store if request.store else None
        self._input_key: str | None = None  # of the input's last part in the store

        self._tools = _offered_tools(request.tools + loaded_tools(self._parts))
        if any(tool.type in OPENAI_TOOLS for _, tool in self._tools.values()):
            refuse_fields(body, {"max_tool_calls": OFF}, " on this route")  # it limits no other kind of tool
        if isinstance(choice := body.get("tool_choice"), dict) and "function" not in choice:
            self.prefer(tool_choice=_tool_choice(choice, self._tools))
        self.prefer(
            max_tokens=body.get("max_output_tokens"),
            tools=[_as_function(name, entry.tool) for name, entry in self._tools.items()],
        )
        self.id = new_id("resp_")
        self._response: Json = _echoed(body) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": llm.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        self._numbers = count()

    def prepare(self, prompt: Prompt, options: Json) -> Prepared:
        """Also stores the input, which is now known to fit the context. This runs off the event loop's thread."""
        prepared = super().prepare(prompt, options)
        if self._store:
            self._input_key = self._store.extend(None, self._parts)
        return prepared

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        item = self.blocks[-1]
        place = {"item_id": item["id"], "output_index": len(self.blocks) - 1}
        if "content" in item:
            place["content_index"] = 0
        return self._event(name, **place, **fields)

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
        namespace, tool = self._tools.get(call.name, Offered(None, ResponsesTool(type="function", name=call.name)))
        item = {"id": new_id("fc_"), "call_id": call.id} | _call_fields(tool, call)
        return item | {"namespace": namespace} if namespace else item

    def begin(self, event: Piece) -> Iterator[Json]:
        item: Json
        if isinstance(event, ToolCall):
            item = self._call_item(event)
        elif isinstance(event, Reasoning):
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        else:
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        self.blocks.append(item | {"status": "in_progress"})
        added = self.blocks[-1]
        if added["type"] in STREAMED_CALLS:
            field, _ = STREAMED_CALLS[added["type"]]
            added = added | {field: ""}
        yield self._item_event("output_item.added", item=added)
        if not isinstance(event, ToolCall):
            yield self._item_event("content_part.added", part=self._part(event, ""))

    def delta(self, event: Piece) -> Iterator[Json]:
        item = self.blocks[-1]
        if not isinstance(event, ToolCall):
            kind = self._part(event, "")["type"]
            yield self._item_event(f"{kind}.delta", delta=event.text, logprobs=[])
        elif item["type"] in STREAMED_CALLS:
            field, stem = STREAMED_CALLS[item["type"]]
            yield self._item_event(f"{stem}.delta", delta=item[field])
            yield self._item_event(f"{stem}.done", name=item["name"], **{field: item[field]})

    def end(self, first: Piece, text: str) -> Iterator[Json]:
        item = self.blocks[-1] | {"status": "completed"}
        if not isinstance(first, ToolCall):
            part = self._part(first, text)
            item["content"] = [part]
            yield self._item_event(f"{part['type']}.done", text=text, logprobs=[])
            yield self._item_event("content_part.done", part=part)
        self.blocks[-1] = item
        if self._store:
            self._store.keep(item_name(item["id"]), None, [item])
        yield self._item_event("output_item.done", item=item)

    def finish(self, result: Result) -> Iterator[Json]:
        response = self.whole([result])
        if self._store:
            self._store.keep(response_name(response["id"]), self._input_key, self.blocks)
        yield self._event(response["status"], response=response)

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        stats = result.stats
        cut = result.finish_reason == "length" and not self.prefill_only
        return self._response | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self.blocks,
            **loop_field(result),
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
