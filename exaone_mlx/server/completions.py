"""OpenAI's chat completions."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from ..chat.events import Done, Event, Reasoning, Result, Text, ToolCall
from ..chat.messages import normalize_tools
from ..config import Json
from ..engine.request import Logprob
from ..errors import require
from ..llm import LLM
from .choices import Choices, CommonFields
from .responses import InputFormat, ToolFields, _as_function, _custom_input
from .validation import Fields, validated


class ChatFields(CommonFields):
    messages: list[Any] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Any] = []


class CustomFormat(Fields):
    grammar: InputFormat | None = None


class CustomTool(Fields):
    name: str
    description: str | None = None
    format: CustomFormat = CustomFormat()


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[Any]


def _is_custom(tool: Any) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "custom"


def _custom_as_function(given: Json, where: str) -> Json:
    """Works on a tool_choice's reference to a custom tool too."""
    tool = validated(CustomTool, given.get("custom"), f"{where}.custom")
    return _as_function(tool.name, ToolFields(type="custom", description=tool.description, format=tool.format.grammar))


def _as_functions(tools: list[Any], where: str) -> list[Any]:
    return [_custom_as_function(tool, f"{where}[{i}]") if _is_custom(tool) else tool for i, tool in enumerate(tools)]


def _tool_options(tools: list[Any] | None, choice: Any) -> Json:
    """A tool_choice may name one custom tool, or list the tools that are allowed."""
    if _is_custom(choice):
        return {"tools": tools, "tool_choice": _custom_as_function(choice, "tool_choice")}
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return {"tools": tools}
    where = "tool_choice.allowed_tools"
    allowed = validated(AllowedTools, choice.get("allowed_tools"), where)
    by_name = {tool["function"]["name"]: tool for tool in normalize_tools(tools)}
    kept = {}
    for tool in normalize_tools(_as_functions(allowed.tools, f"{where}.tools")):
        name = tool["function"]["name"]
        require(name in by_name, f"{where} has {name!r}, but no such tool was given")
        # Strict tools get a grammar, without which the model could call another tool that it sees in the history.
        kept[name] = by_name[name] | {"strict": True}
    if not kept and allowed.mode == "auto":
        return {"tools": tools, "tool_choice": "none"}
    return {"tools": list(kept.values()), "tool_choice": allowed.mode}


def _reasoning(text: str) -> Json:
    """Clients are split between the two names."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


class ChatCompletion(Choices):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Json, llm: LLM) -> None:
        fields = validated(ChatFields, body)
        super().__init__(body, llm, fields)
        require(isinstance(fields.messages[0], dict), "messages[0] must be an object with a role and content")
        self.prompts = [fields.messages]
        self.options["logprobs"] = fields.top_logprobs if fields.logprobs or fields.top_logprobs else False
        self.prefer(**_tool_options(_as_functions(fields.tools, "tools") or None, body.get("tool_choice")))
        self._custom_tools = {tool["custom"]["name"] for tool in fields.tools if _is_custom(tool)}
        self._calls: Counter[int] = Counter()

    def _tool_call(self, call: ToolCall) -> Json:
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": _custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        for index in range(self.copies):
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def delta(self, index: int, event: Event) -> Json | None:
        if isinstance(event, Reasoning):
            return {"delta": _reasoning(event.text)}
        if isinstance(event, Text):
            return {"delta": {"content": event.text}}
        if isinstance(event, ToolCall):
            call = {"index": self._calls[index], **self._tool_call(event)}
            self._calls[index] += 1
            return {"delta": {"tool_calls": [call]}}
        return {"delta": {}} if isinstance(event, Done) else None

    def choice(self, index: int, result: Result) -> Json:
        message = {"role": "assistant", "content": result.text, "refusal": None, **_reasoning(result.reasoning)}
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": [*map(self._tool_call, result.tool_calls)]}
        return {"message": message, "logprobs": self.logprobs(index, result)}

    def spell_logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        def spell(token: int, logprob: float) -> Json:
            tokenizer = self.llm.tokenizer
            return {"token": tokenizer.decode([token]), "logprob": logprob, "bytes": list(tokenizer.bytes_of(token))}

        content = []
        for entry in self.without_stop_tokens(logprobs):
            content.append(spell(entry.token, entry.logprob) | {"top_logprobs": [spell(*top) for top in entry.top]})
        return {"content": content}
