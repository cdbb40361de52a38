"""Anthropic's Messages API."""

import base64
import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from ..chat.events import Progress, Reasoning, Result, ToolCall
from ..chat.messages import flatten, left_out
from ..chat.parser import Piece
from ..config import Json
from ..errors import ContextError, InputError, require
from ..llm import LLM
from .access import status_of
from .client_tools import ANTHROPIC_TOOLS, check_left_out
from .fields import OFF, effort_budget, value_at
from .protocol import (
    BlockExchange,
    Fields,
    each_validated,
    loop_field,
    new_id,
    progress_field,
    sse,
    tool_result,
    validated,
)

# A client sends a thinking block back with its signature, so the signature carries reasoning that it is not shown.
OMITTED = "omitted:"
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


class OutputConfig(Fields):
    effort: str | None = None
    task_budget: None = None


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]
    clear_at: str | None = None
    output_config: OutputConfig | None = None


class ContentBlock(Fields):
    type: str
    text: str | None = None
    thinking: str = ""
    signature: str | None = None
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str = ""
    source: Any = None
    title: str | None = None
    context: str | None = None


def _hiding_signature(reasoning: str) -> str:
    return OMITTED + base64.b64encode(reasoning.encode()).decode()


def _reasoning(block: ContentBlock, where: str) -> str:
    if not block.signature or not block.signature.startswith(OMITTED):
        return block.thinking
    try:
        return base64.b64decode(block.signature.removeprefix(OMITTED), validate=True).decode()
    except ValueError:
        raise InputError(f"a thinking block in {where} has a damaged signature") from None


def _read_turns(given: list[Any]) -> list[Turn]:
    """A system turn that only sets `output_config` has no content."""
    blank: Json = {"content": []}
    turns = [blank | turn if isinstance(turn, dict) and turn.get("output_config") else turn for turn in given]
    return each_validated(Turn, turns, "messages")


def _conversation(system: str | list[Any], turns: list[Turn]) -> list[Json]:
    messages = list(_messages(Turn(role="system", content=system or []), "system"))
    last_user_turn = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    for i, turn in enumerate(turns):
        if not (turn.clear_at == "next_user_message" and i < last_user_turn):
            messages += _messages(turn, f"messages[{i}].content")
    require(messages, "messages has no content")
    return messages


def _messages(turn: Turn, where: str) -> Iterator[Json]:
    given = [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content
    texts, reasoning, calls = [], [], []
    for block in each_validated(ContentBlock, given, where):
        changes_tools = block.type in ("tool_addition", "tool_removal")
        require(not changes_tools, f"{where}: {block.type} is not supported: change the request's tools")
        if block.type in ("thinking", "redacted_thinking"):
            reasoning.append(_reasoning(block, where))
        elif block.type == "tool_use":
            calls.append({"id": block.id, "name": block.name, "arguments": block.input})
        elif block.type == "tool_result":
            status = "failed" if block.is_error else block.status
            yield tool_result(block.tool_use_id, _result(block.content, where), status)
        else:
            texts.append(_text(block, where))
    if texts or turn.role == "assistant":
        yield {
            "role": turn.role,
            "content": "\n".join(texts),
            "reasoning_content": "".join(reasoning),
            "tool_calls": calls,
        }


def _result(content: Any, where: str) -> Any:
    """Blocks become text. Anything else is data, which the model is shown as it is."""
    if not content or not isinstance(content, list):
        return content
    if not all(isinstance(block, dict) and "type" in block for block in content):
        return content
    blocks = each_validated(ContentBlock, content, f"a tool result in {where}")
    return "\n".join(_text(block, where) for block in blocks)


def _text(block: ContentBlock, where: str) -> str:
    if block.type == "text":
        require(block.text is not None, f'a text block in {where} has no "text"')
        return block.text or ""
    if block.type == "compaction" and isinstance(block.content, str):
        return block.content  # a summary of the turns before it
    if block.type == "tool_reference":  # from a tool search; every declared tool is in the prompt already
        return f"The tool {block.tool_name} can be called."
    if block.type == "search_result":
        return _lines(block.title, flatten(block.source, where), flatten(block.content, where))
    if block.type == "document":
        return _lines(block.title, block.context, _document_text(block.source, where))
    return left_out(block.type)


def _document_text(source: Any, where: str) -> str:
    """Only text that came in the request: a URL or a file's id is never followed."""
    require(isinstance(source, dict), f"a document in {where} has no source")
    if source.get("type") == "text":
        return flatten(source.get("data"), f"a document's data in {where}")
    if source.get("type") == "content":
        return flatten(source.get("content"), f"a document's content in {where}")
    return left_out("document")


def _lines(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))


class AnthropicTool(Fields):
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


class ChoiceFields(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ContextEdit(Fields):
    type: str


class ContextManagement(Fields):
    edits: list[Any] = []


class MessageFields(Fields):
    messages: list[Any] = Field(min_length=1)
    system: str | list[Any] = ""
    tools: list[Any] = []
    tool_choice: ChoiceFields = ChoiceFields()
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()


def _as_function(tool: AnthropicTool) -> Json:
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


def _tool_choice(choice: ChoiceFields) -> str | Json:
    if choice.type == "tool":
        return {"name": choice.name}
    return "required" if choice.type == "any" else choice.type


def _stop_reason(result: Result) -> str:
    if result.finish_reason == "length":
        return "model_context_window_exceeded" if result.context_full else "max_tokens"
    if result.finish_reason == "tool_calls":
        return "tool_use"
    return "stop_sequence" if result.stop_string else "end_turn"


class MessagesExchange(BlockExchange):
    unsupported = BlockExchange.unsupported | {
        **dict.fromkeys(("compaction", "container", "mcp_servers", "thread"), OFF),
        "resumption": ({}, {"type": "disabled"}),
    }

    def __init__(self, body: Json, llm: LLM) -> None:
        super().__init__(body, llm)
        request = validated(MessageFields, body)
        for edit in each_validated(ContextEdit, request.context_management.edits, "context_management.edits"):
            # The chat template decides which earlier reasoning the model sees.
            require(edit.type.startswith("clear_thinking"), f"context_management: {edit.type} is not supported")
        turns = _read_turns(request.messages)
        messages = _conversation(request.system, turns)
        self.id, self.prompts = new_id("msg_"), [messages]
        tools = each_validated(AnthropicTool, request.tools, "tools")
        functions = [_as_function(tool) for tool in tools if tool.is_offered]
        check_left_out([tool.type or tool.name for tool in tools if not tool.is_offered], bool(functions))
        self.prefer(stop=body.get("stop_sequences"), tools=functions, tool_choice=_tool_choice(request.tool_choice))
        if body.get("max_tokens") == 0:
            self.prefill_only, self.options["max_tokens"] = True, None
        self._shows_reasoning = value_at(body, "thinking.display") in (None, "summarized")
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
            shown, signature = (text, SIGNATURE) if self._shows_reasoning else ("", _hiding_signature(text))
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
            "delta": {k: whole[k] for k in ("stop_reason", "stop_sequence")} | loop_field(result),
            "usage": whole["usage"],
        }
        yield {"type": "message_stop"}

    def whole(self, results: list[Result]) -> Json:
        result, stats = results[0], results[0].stats
        return self._message(
            content=self.blocks,
            stop_reason=_stop_reason(result),
            stop_sequence=result.stop_string,
            **loop_field(result),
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
