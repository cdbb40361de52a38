"""The turns of Anthropic's Messages API, as a conversation."""

import base64
from collections.abc import Iterator
from typing import Any, Literal

from ..chat.messages import flatten, left_out
from ..config import Json
from ..errors import InputError, require
from .protocol import tool_result
from .validation import Fields, each_validated

# A client sends a thinking block back with its signature, so the signature carries reasoning that it is not shown.
OMITTED = "omitted:"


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


def hiding_signature(reasoning: str) -> str:
    return OMITTED + base64.b64encode(reasoning.encode()).decode()


def _reasoning(block: ContentBlock, where: str) -> str:
    if not block.signature or not block.signature.startswith(OMITTED):
        return block.thinking
    try:
        return base64.b64decode(block.signature.removeprefix(OMITTED), validate=True).decode()
    except ValueError:
        raise InputError(f"a thinking block in {where} has a damaged signature") from None


def read_turns(given: list[Any]) -> list[Turn]:
    """A system turn that only sets `output_config` has no content."""
    blank: Json = {"content": []}
    turns = [blank | turn if isinstance(turn, dict) and turn.get("output_config") else turn for turn in given]
    return each_validated(Turn, turns, "messages")


def conversation(system: str | list[Any], turns: list[Turn]) -> list[Json]:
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
