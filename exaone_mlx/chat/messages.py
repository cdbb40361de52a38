"""Conversations and tools as people write them, put into the one form that templates read."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any, cast

from ..config import Json
from ..errors import InputError, require
from .events import ToolCall
from .tokenizer import END_THINK, THINK

Tool = Json | Callable[..., Any]
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
# The kinds of part that OpenAI, Anthropic and MCP have besides text.
OTHER_PARTS = (
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url"),
    *("document", "input_file", "resource", "resource_link", "search_result", "tool_reference", "refusal"),
)
REASONING_PARTS = ("thinking", "reasoning")
# The keys of a message that reach the model, and the keys that only label the message.
READ_KEYS = ("content", "refusal", "reasoning_content", "reasoning", "thinking", "tool_calls", "function_call")
LABELS = ("role", "type", "name", "id", "tool_call_id", "call_id", "status", "phase")
# Where other formats keep a message's text, and a call's arguments.
OTHER_TEXT_KEYS = ("text", "parts", "contents", "message", "value", "prompt", "input", "output", "result", "body")
OTHER_ARGUMENT_KEYS = ("args", "input", "parameters", "params")
MAX_KIND_LENGTH = 200
MAX_MESSAGES = 50_000
# Claude Code opens its system prompt with a line that differs in each request, which would defeat prefix reuse.
# Its "name=value;" pairs are matched first, since a proxy may join the prompt on without a line break.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\s]*;?)+ *|.*)\r?\n?", re.MULTILINE)

CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
DOCSTRING_SECTION = re.compile(r"^(?:Args|Returns|Raises):", re.MULTILINE)
DOCUMENTED_ARGUMENT = re.compile(r"^\s+(\w+)(?: \(.*?\))?: *(.+)", re.MULTILINE)  # name (type): description


def left_out(kind: str) -> str:
    """The line that stands in for a part of a message that the model cannot read."""
    return f"[{kind[:MAX_KIND_LENGTH]} left out: this model reads only text]"


def flatten(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    require(isinstance(content, list), f"{where} must be a string or a list of parts")
    return "\n".join(_part_text(part, where) for part in content)


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    require(isinstance(part, dict) and isinstance(part.get("type"), str), f"{where} has a part without a type")
    kind = part["type"]
    for key in ("text", "refusal", "thinking"):
        if isinstance(part.get(key), str) and (part[key] or kind in (*TEXT_PARTS, *REASONING_PARTS)):
            return part[key]
    if kind not in OTHER_PARTS:
        with_text = [key for key in ("content", *OTHER_TEXT_KEYS) if isinstance(part.get(key), str)]
        _refuse_keys(part, with_text, f"a part of {where}", "text")
    require(kind not in TEXT_PARTS, f"{where} has a text part without text")
    return left_out(kind)


def _refuse_keys(given: Json, keys: Iterable[str], where: str, right_key: str) -> None:
    for key in keys:
        if given.get(key) not in (None, "", [], {}):
            raise InputError(f'{where} has "{str(key)[:MAX_KIND_LENGTH]}", which is not read; use "{right_key}"')


def require_content(message: Json, where: str) -> None:
    """Text under a key that is not read would have the model answer an empty message.

    Clients also keep notes of their own on a message, so an unknown key is suspect only where nothing else is read.
    """
    if message.get("content"):
        return
    _refuse_keys(message, OTHER_TEXT_KEYS, where, "content")
    if all(message.get(key) is None for key in READ_KEYS):
        _refuse_keys(message, [key for key in message if key not in LABELS], where, "content")
    has_content = message.get("content") is not None
    require(has_content or message.get("role") != "user", f'{where} is from the user, and has no "content"')


def normalize_messages(messages: Any) -> list[Json]:
    require(isinstance(messages, list | tuple) and messages, "messages must be a list with at least one message")
    require(len(messages) <= MAX_MESSAGES, f"a conversation can have at most {MAX_MESSAGES} messages")
    normalized = [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
    normalized = list(_without_billing_lines(normalized))
    require(normalized, "messages has no content")
    ordered: list[Json] = []
    for is_result, run in groupby(normalized, key=lambda message: message["role"] == "tool"):
        if is_result and ordered:
            ordered += _in_order_of_calls(run, ordered[-1].get("tool_calls", []))
        else:
            ordered += run
    return ordered


def _in_order_of_calls(results: Iterable[Json], calls: list[Json]) -> list[Json]:
    """The template shows no ids, so the model can match results to calls only by their order."""
    place = {call["id"]: i for i, call in enumerate(calls) if call["id"]}
    return sorted(results, key=lambda result: place.get(result["tool_call_id"], len(place)))


def _without_billing_lines(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        if message["role"] != "system" or not BILLING_LINE.search(message["content"]):
            yield message
        elif rest := BILLING_LINE.sub("", message["content"]):
            yield message | {"content": rest}


def _message(given: Any, where: str) -> Json:
    require(isinstance(given, dict), f"{where} must be an object with a role and content")
    role = given.get("role")
    require(isinstance(role, str) and role in ROLES, f"{where} has role {role!r}, not one of {', '.join(ROLES)}")
    require_content(given, where)
    declares_tools = ROLES[role] == "system" and given.get("tools")  # as SGLang allows
    require(not declares_tools, f"{where}.tools is not supported; give the tools with the request")
    if ROLES[role] == "assistant":
        return _assistant_message(given, where)
    if ROLES[role] == "tool":
        return _tool_result(given, where)
    content = flatten(given.get("content"), f"{where}.content")
    if given.get("images"):  # as Ollama's clients send them
        content += "\n" + left_out("image")
    return {"role": ROLES[role], "content": content}


def _assistant_message(given: Json, where: str) -> Json:
    parts = given.get("content")
    thoughts = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
    if isinstance(parts, list):
        thoughts = thoughts or [part for part in parts if _is_reasoning(part)]
        parts = [part for part in parts if not _is_reasoning(part)]
    content = flatten(parts, f"{where}.content") or flatten(given.get("refusal"), f"{where}.refusal")
    reasoning = flatten(thoughts, f"{where}.reasoning_content")
    # Some clients keep the reasoning in the content, between its tags.
    if not reasoning and content.startswith(THINK) and END_THINK in content:
        reasoning, content = content.removeprefix(THINK).split(END_THINK, 1)
    calls = given.get("tool_calls") or []
    require(isinstance(calls, list), f"{where}.tool_calls must be a list")
    if not calls and given.get("function_call"):  # OpenAI's older form
        calls = [given["function_call"]]
    return {
        "role": "assistant",
        "content": content,
        "reasoning_content": reasoning,
        "tool_calls": [_call(call, where) for call in calls],
    }


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in REASONING_PARTS


def _tool_result(given: Json, where: str) -> Json:
    content = given.get("content")
    has_parts = isinstance(content, list) and any(map(_is_part, content))
    if has_parts or isinstance(content, str | None):
        text = flatten(content, f"{where}.content")
    else:  # whatever a function returned
        text = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": "tool", "content": text, "tool_call_id": str(given.get("tool_call_id") or "")}


def _is_part(item: Any) -> bool:
    """A tool's result may be data that has a `type` of its own, such as a folder's listing."""
    kind = item.get("type") if isinstance(item, dict) else None
    if not isinstance(kind, str):
        return False
    if kind == "file":
        return isinstance(item.get("file"), dict)
    return kind in OTHER_PARTS or (kind in TEXT_PARTS and "text" in item)


def _call(given: Any, where: str) -> Json:
    given = asdict(given) if isinstance(given, ToolCall) else given
    if isinstance(given, dict) and isinstance(custom := given.get("custom"), dict):
        given = given | {"function": {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}}
    function = _function(given, f"a tool call in {where}")
    if not function.get("arguments"):
        _refuse_keys(function, OTHER_ARGUMENT_KEYS, f"a tool call in {where}", "arguments")
    return {
        "id": str(given.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": _arguments(function.get("arguments") or {})},
    }


def _arguments(given: Any) -> Json | str:
    """An object, or else the text as it was: a client keeps a broken call in its history, and sends it every turn."""
    if isinstance(given, dict):
        return given
    if not isinstance(given, str):
        return json.dumps(given, ensure_ascii=False, default=str)
    try:
        parsed = json.loads(given)
    except (ValueError, RecursionError):
        return given
    return parsed if isinstance(parsed, dict) else given


def normalize_tools(tools: Sequence[Tool] | None) -> list[Json]:
    require(isinstance(tools, list | tuple | None), "tools must be a list")
    schemas = []
    for i, tool in enumerate(tools or []):
        if callable(tool):
            function = describe_function(tool)
        elif is_custom(tool):
            function = custom_as_function(tool.get("custom"), f"tools[{i}].custom")
        else:
            function = _function(tool, f"tools[{i}]")
        require(isinstance(function.get("parameters"), dict | None), f"tools[{i}].parameters must be a JSON schema")
        function = {key: value for key, value in function.items() if key != "type" and value is not None}
        if isinstance(tool, dict) and tool.get("strict"):  # written beside the function, not inside it
            function["strict"] = True
        schemas.append({"type": "function", "function": function})
    return schemas


def _function(given: Any, what: str) -> Json:
    """The part of a tool or of a call that has its name, which may be nested under "function"."""
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError(f"{what} must be an object with a name")
    return function


def is_custom(tool: Any) -> bool:
    """Whether this is one of OpenAI's custom tools, which take free text."""
    return isinstance(tool, dict) and tool.get("type") == "custom"


def custom_as_function(custom: Any, what: str) -> Json:
    """The model knows only functions, so a custom tool becomes a function of one string."""
    name = _function(custom, what)["name"]
    description, format = custom.get("description"), custom.get("format") or {}
    require(isinstance(description, str | None), f"{what}.description must be a string")
    require(isinstance(format, dict), f"{what}.format must be an object")
    grammar = format.get("grammar") or {}
    require(isinstance(grammar, dict), f"{what}.format.grammar must be an object")
    paragraphs = [description, 'Pass the whole text, as it is, in the argument "input".']
    if grammar.get("definition"):
        paragraphs.append(f"It must follow this {grammar.get('syntax', '')} grammar:\n{grammar['definition']}")
    return {"name": name, "description": "\n\n".join(filter(None, paragraphs)), "parameters": CUSTOM_PARAMETERS}


def describe_function(function: Callable[..., Any]) -> Json:
    """A schema from the signature, and descriptions from the docstring and its `Args:` section."""
    from pydantic import PydanticUserError, TypeAdapter

    name = getattr(function, "__name__", repr(function))
    try:
        signature = TypeAdapter(cast(Any, function)).json_schema()
    except (PydanticUserError, NameError) as error:
        raise InputError(f"the parameters of {name} have no JSON schema: {str(error).splitlines()[0]}") from None
    summary, *sections = DOCSTRING_SECTION.split(inspect.getdoc(function) or "")
    descriptions = dict(DOCUMENTED_ARGUMENT.findall("".join(sections)))

    properties = {}
    for argument, field in signature.get("properties", {}).items():
        properties[argument] = {key: value for key, value in field.items() if key != "title"}
        if argument in descriptions:
            properties[argument]["description"] = descriptions[argument]
    schema = {"type": "object", "properties": properties}
    schema |= {key: signature[key] for key in ("required", "$defs") if key in signature}
    return {"name": name, "description": summary.strip() or None, "parameters": schema}
