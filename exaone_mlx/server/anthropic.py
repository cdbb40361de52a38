"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from ..chat.events import Progress, Reasoning, Result, ToolCall
from ..chat.parser import Piece
from ..config import Json
from ..errors import ContextError, require
from ..llm import LLM
from .anthropic_history import OutputConfig, conversation, hiding_signature, read_turns
from .client_tools import ANTHROPIC_TOOLS, check_left_out
from .protocol import BlockExchange, new_id, progress_field, refuse_fields, sse, status_of
from .thinking import effort_budget
from .validation import Fields, each_validated, validated

SIGNATURE = "unsigned"  # clients drop thinking blocks that have none
# The first text editors took the text to insert in `new_str`.
OLD_EDITORS = ("text_editor_20241022", "text_editor_20250124", "text_editor_20250429")
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ToolFields(Fields):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None

    @property
    def family(self) -> str:
        """The type, without its date."""
        return (self.type or "").rpartition("_")[0]

    @property
    def is_offered(self) -> bool:
        """Whether the model calls this tool itself, and the client runs it."""
        if self.allowed_callers and "direct" not in self.allowed_callers:
            return False
        return self.input_schema is not None or self.type in (None, "custom") or self.family in ANTHROPIC_TOOLS


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    display: str | None = None


class ContextEdit(Fields):
    type: str


class ContextManagement(Fields):
    edits: list[Any] = []


class Resumption(Fields):
    type: Literal["disabled"] = "disabled"


class MessageFields(Fields):
    messages: list[Any] = Field(min_length=1)
    system: str | list[Any] = ""
    tools: list[Any] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    thinking: Thinking | bool = False
    context_management: ContextManagement = ContextManagement()
    resumption: Resumption = Resumption()


def _as_function(tool: ToolFields) -> Json:
    function: Json = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    if tool.input_schema is None and tool.family in ANTHROPIC_TOOLS:
        function = ANTHROPIC_TOOLS[tool.family].as_function(tool.name)
    if tool.type in OLD_EDITORS and tool.input_schema is None:
        function["description"] = function["description"].replace("insert_text", "new_str")
        del function["parameters"]["properties"]["insert_text"]
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        function["description"] = f"{function['description'] or ''}\n\nExamples of arguments: {examples}".lstrip()
    return function | {"strict": True} if tool.strict else function


def _tool_choice(choice: ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"name": choice.name}
    return "required" if choice.type == "any" else choice.type


def _stop_reason(result: Result) -> str:
    if result.finish_reason == "length":
        return "model_context_window_exceeded" if result.context_full else "max_tokens"
    if result.finish_reason == "tool_calls":
        return "tool_use"
    return "stop_sequence" if result.stop_string else "end_turn"


class Message(BlockExchange):
    def __init__(self, body: Json, llm: LLM) -> None:
        super().__init__(body, llm)
        request = validated(MessageFields, body)
        refuse_fields(body, "compaction", "container", "mcp_servers", "thread")
        for edit in each_validated(ContextEdit, request.context_management.edits, "context_management.edits"):
            # The chat template decides which earlier reasoning the model sees.
            require(edit.type.startswith("clear_thinking"), f"context_management: {edit.type} is not supported")
        turns = read_turns(request.messages)
        messages = conversation(request.system, turns)
        self.id, self.prompts = new_id("msg_"), [messages]
        tools = each_validated(ToolFields, request.tools, "tools")
        functions = [_as_function(tool) for tool in tools if tool.is_offered]
        check_left_out([tool.type or tool.name for tool in tools if not tool.is_offered], bool(functions))
        self.prefer(stop=body.get("stop_sequences"), tools=functions, tool_choice=_tool_choice(request.tool_choice))
        if body.get("max_tokens") == 0:
            self.prefill_only, self.options["max_tokens"] = True, None
        display = request.thinking.display if isinstance(request.thinking, Thinking) else None
        self._shows_reasoning = display in (None, "summarized")
        if request.tool_choice.disable_parallel_tool_use:
            self.options["parallel_tool_calls"] = False
        if messages[-1]["role"] == "assistant":
            self.options["continue_final_message"] = True

        # On this protocol thinking is off unless the request asks for it, and an effort only bounds it.
        template_args = self.options["template_args"]
        template_decides = isinstance(template_args, dict) and "enable_thinking" in template_args
        if self.options["thinking"] is None and not template_decides:
            self.options["thinking"] = False
        configs = [request.output_config, *(turn.output_config for turn in turns)]
        efforts = [config.effort for config in configs if config and config.effort]
        if self.options["thinking_budget"] is None and efforts:
            self.options["thinking_budget"] = effort_budget(efforts[-1])

    def _message(self, **fields: Any) -> Json:
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return {"id": self.id, "type": "message", "role": "assistant", "model": self.llm.name, **blank, **fields}

    def _block_event(self, name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self.blocks) - 1, **fields}

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        yield {
            "type": "message_start",
            "message": self._message(usage={"input_tokens": prompt_tokens, "output_tokens": 0}),
        }

    def keep_alive(self, prefill: Progress | None) -> str:
        return sse({"type": "ping"} | progress_field(prefill))

    def begin(self, event: Piece) -> Iterator[Json]:
        if isinstance(event, ToolCall):
            self.blocks.append({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
        elif isinstance(event, Reasoning):
            self.blocks.append({"type": "thinking", "thinking": "", "signature": ""})
        else:
            self.blocks.append({"type": "text", "text": ""})
        yield self._block_event("start", content_block=self.blocks[-1])

    def delta(self, event: Piece) -> Iterator[Json]:
        if isinstance(event, ToolCall):
            delta = {"type": "input_json_delta", "partial_json": json.dumps(event.arguments)}
        elif isinstance(event, Reasoning):
            delta = {"type": "thinking_delta", "thinking": event.text}
        else:
            delta = {"type": "text_delta", "text": event.text}
        if self._shows_reasoning or not isinstance(event, Reasoning):
            yield self._block_event("delta", delta=delta)

    def end(self, first: Piece, text: str) -> Iterator[Json]:
        content: Json
        if isinstance(first, ToolCall):
            content = {"input": first.arguments}
        elif isinstance(first, Reasoning):
            shown, signature = (text, SIGNATURE) if self._shows_reasoning else ("", hiding_signature(text))
            content = {"thinking": shown, "signature": signature}
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": signature})
        else:
            content = {"text": text}
        self.blocks[-1] = self.blocks[-1] | content  # a copy, since the "start" event may not have been sent yet
        yield self._block_event("stop")

    def finish(self, result: Result) -> Iterator[Json]:
        whole = self.whole([result])
        yield {
            "type": "message_delta",
            "delta": {k: whole[k] for k in ("stop_reason", "stop_sequence")},
            "usage": whole["usage"],
        }
        yield {"type": "message_stop"}

    def whole(self, results: list[Result]) -> Json:
        result, stats = results[0], results[0].stats
        return self._message(
            content=self.blocks,
            stop_reason=_stop_reason(result),
            stop_sequence=result.stop_string,
            usage={
                "input_tokens": stats.prompt_tokens - stats.cached_tokens,
                "cache_read_input_tokens": stats.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": stats.generated_tokens,
            },
        )

    @staticmethod
    def error(error: BaseException) -> Json:
        message = str(error)
        if isinstance(error, ContextError):
            # Claude Code compacts when it sees these words, and reads from the numbers how much must go.
            longest = error.context_length - 1  # a reply needs one token
            message = f"prompt is too long: {error.prompt_tokens} tokens > {longest} maximum ({error})"
        return {"type": "error", "error": {"type": ERROR_TYPES.get(status_of(error), "api_error"), "message": message}}
