"""The input items of the Responses API as a conversation, and the recent items that a request may name by id.

An item is first made a *part*: a message, a piece of the assistant's turn, or some more tools.
"""

import hashlib
import json
import threading
from collections import OrderedDict
from itertools import groupby
from typing import Any, NamedTuple

from ..chat.messages import flatten, left_out, require_content
from ..config import Json
from ..errors import require
from .access import MAX_BODY_BYTES, parse_json
from .protocol import Fields, each_validated, tool_result

STORE_BYTES = 64 * 2**20
ENTRY_BYTES = 400  # what Python needs for an entry of the store, beside its part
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
    type: str | None = None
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
    status: str | None = None
    tools: list[Any] | None = None
    current_time: str | None = None

    @property
    def kind(self) -> str:
        """A message and a reference may both leave their type out."""
        return self.type or ("item_reference" if self.id and not self.role else "message")


class StoredPart(NamedTuple):
    parent: str | None  # the key of the entry before this one in its conversation
    part: bytes  # as JSON; empty in an entry that only gives its parent an id


class Store:
    """Recent conversations, in memory. Over `STORE_BYTES`, the entries that were used longest ago are evicted.

    As in a prefix cache, an entry's key is a hash of its part and of its parent's key. So a conversation is kept once,
    whether each request names the previous response or sends the whole history again.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[str, StoredPart] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def extend(self, parent: str | None, parts: list[Json]) -> str | None:
        """Keep `parts` after the entry `parent`. Returns the last one's key."""
        for part in parts:
            data = json.dumps(part).encode()
            key = hashlib.sha256(f"{parent}".encode() + data).hexdigest()
            self._put(key, StoredPart(parent, data))
            parent = key
        return parent

    def keep(self, name: str, parent: str | None, items: list[Json]) -> None:
        """Keep output items after the entry `parent`, and let `name` recall all of that conversation."""
        parts = [_part(item, "output") for item in each_validated(Item, items, "output")]
        self._put(name, StoredPart(self.extend(parent, parts), b""))

    def _put(self, key: str, entry: StoredPart) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = entry
                self._bytes += ENTRY_BYTES + len(entry.part)
            self._entries.move_to_end(key)
            while self._bytes > STORE_BYTES:
                _, evicted = self._entries.popitem(last=False)
                self._bytes -= ENTRY_BYTES + len(evicted.part)

    def recall(self, names: list[str]) -> list[list[Json]]:
        """The parts under each name. Together they have the limits of a body, which could not hold more."""
        conversations, size = [], 0
        for name in names:
            parts = self._conversation(name)
            size += sum(map(len, parts))
            require(size <= MAX_BODY_BYTES, f"the stored input is larger than {MAX_BODY_BYTES // 2**20} MiB")
            conversations.append(b"[%s]" % b",".join(parts))
        return parse_json(b"[%s]" % b",".join(conversations), "the stored input")

    def _conversation(self, name: str) -> list[bytes]:
        unknown = (
            f"{name[:100]} was not found: this server keeps only recent responses, until it stops. "
            "Send the whole input, with store: false"
        )
        parts = []
        key: str | None = name
        while key:
            with self._lock:
                require(key in self._entries, unknown)
                self._entries.move_to_end(key)
                key, part = self._entries[key]
            parts.append(part)
        return [part for part in reversed(parts) if part]


def item_name(id: str | None) -> str:
    return f"item_reference {id}"


def response_name(id: str) -> str:
    return f"previous_response_id {id}"


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def input_parts(given: list[Any], previous_response_id: str | None, store: Store) -> list[Json]:
    items = each_validated(Item, given, "input")
    if items:
        compacts = items[-1].kind == "compaction_trigger"
        require(not compacts, "compaction_trigger is not supported: ask the model for a summary")
    names = [response_name(previous_response_id)] if previous_response_id else []
    names += [item_name(item.id) for item in items if item.kind == "item_reference"]
    recalled = iter(store.recall(names))
    parts = next(recalled) if previous_response_id else []
    for i, item in enumerate(items):
        if item.kind in ("message", "agent_message"):
            require_content(given[i], f"input[{i}]")
        parts += next(recalled) if item.kind == "item_reference" else [_part(item, f"input[{i}]")]
    require(parts, "input is empty")
    return parts


def loaded_tools(parts: list[Json]) -> list[Any]:
    """Tools that were declared in the course of the conversation."""
    return [tool for part in parts for tool in part.get("tools", [])]


def conversation(instructions: str | None, parts: list[Json]) -> list[Json]:
    messages = [{"role": "system", "content": instructions}] if instructions else []
    parts = [part for part in parts if "role" in part]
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


def _part(item: Item, where: str) -> Json:
    kind = item.kind
    require(kind != "configuration_update", f"{where}: {kind} is not supported: change the request's own fields")
    if kind == "message":
        require(item.content is not None or item.role == "assistant", f'{where} has no "content"')
        return {"role": item.role, "content": flatten(item.content, f"{where}.content")}
    if kind == "agent_message":  # from another of Codex's agents
        return {"role": "user", "content": flatten(item.content, f"{where}.content")}
    if kind == "reasoning":
        return {"role": "assistant", "reasoning": flatten(item.content or item.summary, f"{where}.content")}
    if kind == "additional_tools":
        return {"tools": item.tools or []}
    if kind == "current_time_reminder":
        return {"role": "system", "content": f"The time is {item.current_time}."}
    if kind in CALLS:
        return {"role": "assistant", "call": _call(item)}
    if kind == "tool_search_output" or kind.removesuffix("_output") in CALLS:
        has_output = item.output is not None or kind not in ("function_call_output", "custom_tool_call_output")
        require(has_output, f'{where} has no "output"')
        return tool_result(item.call_id or item.id, _output(item), item.status) | {"tools": item.tools or []}
    if kind.endswith("_call"):  # of a hosted tool, in the middle of the assistant's turn
        return {"role": "assistant", "content": left_out(kind) + "\n"}
    return {"role": "system", "content": left_out(kind)}


def _call(item: Item) -> Json:
    name = qualified(item.namespace, item.name or item.kind.removesuffix("_call"))
    arguments = item.arguments or item.action or item.operation
    if item.kind == "custom_tool_call":
        arguments = {"input": item.input or ""}
    elif item.kind == "local_shell_call" and isinstance(arguments, dict):  # the model would copy the constant `type`
        arguments = {key: value for key, value in arguments.items() if key != "type"}
    return {"id": item.call_id, "name": name, "arguments": arguments}


def _output(item: Item) -> Any:
    if item.kind == "computer_call_output":
        return left_out("computer_screenshot")
    if item.kind == "tool_search_output":  # the tools themselves are declared with the others
        return {"found": [tool.get("name") for tool in item.tools or [] if isinstance(tool, dict)]}
    if item.kind == "apply_patch_call_output" and item.status == "completed":
        return item.output or item.status
    return item.output
