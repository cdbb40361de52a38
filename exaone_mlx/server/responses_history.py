"""The input items of the Responses API, as a conversation. No type of item is refused: clients resend them all."""

from itertools import groupby
from typing import Any

from ..chat.messages import flatten, left_out
from ..config import Json
from ..errors import require
from .validation import Fields

# Calls that the client runs, and answers with an item of its own.
CALLS = (
    "function_call",
    "custom_tool_call",
    "tool_search_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "computer_call",
)


class Item(Fields):
    type: str = "message"
    role: str | None = None
    content: Any = None
    summary: Any = None
    id: str | None = None
    name: str | None = None
    namespace: str | None = None
    call_id: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None
    status: Any = None
    tools: list[Any] | None = None


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def loaded_tools(items: list[Item]) -> list[Any]:
    """Tools that were declared in the course of the conversation."""
    declaring = [item for item in items if item.type in ("additional_tools", "tool_search_output")]
    return [tool for item in declaring for tool in item.tools or []]


def conversation(instructions: str | None, items: list[Item]) -> list[Json]:
    require(items, "input is empty")
    require(items[-1].type != "compaction_trigger", "compaction_trigger is not supported: ask the model for a summary")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    parts = [_message(item, f"input[{i}]") for i, item in enumerate(items) if item.type != "additional_tools"]
    for role, run in groupby(parts, key=lambda message: message["role"]):
        if role == "assistant":
            messages.append(_one_turn(list(run)))
        else:
            messages += run
    require(messages, "input has no messages")
    return messages


def _one_turn(parts: list[Json]) -> Json:
    """Reasoning, text and calls are separate items here, but one turn for the model."""
    return {
        "role": "assistant",
        "content": "".join(part.get("content", "") for part in parts),
        "reasoning_content": "".join(part.get("reasoning", "") for part in parts),
        "tool_calls": [part["call"] for part in parts if "call" in part],
    }


def _message(item: Item, where: str) -> Json:
    if item.type == "message":
        return {"role": item.role, "content": flatten(item.content, f"{where}.content")}
    if item.type == "agent_message":  # from another of Codex's agents
        return {"role": "user", "content": flatten(item.content, f"{where}.content")}
    if item.type == "reasoning":
        return {"role": "assistant", "reasoning": flatten(item.content or item.summary, f"{where}.content")}
    if item.type in CALLS:
        return {"role": "assistant", "call": _call(item)}
    if item.type == "tool_search_output" or item.type.removesuffix("_output") in CALLS:
        return {"role": "tool", "tool_call_id": item.call_id or item.id, "content": _output(item)}
    if item.type.endswith("_call"):  # of a hosted tool, in the middle of the assistant's turn
        return {"role": "assistant", "content": left_out(item.type) + "\n"}
    return {"role": "system", "content": left_out(item.type)}


def _call(item: Item) -> Json:
    name = qualified(item.namespace, item.name or item.type.removesuffix("_call"))
    if item.type == "custom_tool_call":
        return {"id": item.call_id, "name": name, "arguments": {"input": item.input or ""}}
    return {"id": item.call_id, "name": name, "arguments": item.arguments or item.action or item.operation}


def _output(item: Item) -> Any:
    if item.type == "computer_call_output":
        return left_out("computer_screenshot")
    if item.type == "tool_search_output":  # the tools themselves are declared with the others
        return {"found": [tool.get("name") for tool in item.tools or [] if isinstance(tool, dict)]}
    if item.type == "apply_patch_call_output":
        return item.output or item.status
    return item.output
