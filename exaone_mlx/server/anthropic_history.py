"""The turns of Anthropic's Messages API, as a conversation. No type of block is refused: clients resend them all."""

from collections.abc import Iterator
from typing import Any, Literal

from ..chat.messages import flatten, left_out
from ..config import Json
from ..errors import require
from .validation import Fields, each_validated


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class ContentBlock(Fields):
    type: str
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    source: Any = None
    title: str | None = None
    context: str | None = None


def conversation(system: str | list[Any], turns: list[Any]) -> list[Json]:
    messages = list(_messages(Turn(role="system", content=system or []), "system"))
    for i, turn in enumerate(each_validated(Turn, turns, "messages")):
        messages += _messages(turn, f"messages[{i}].content")
    require(messages, "messages has no content")
    return messages


def _messages(turn: Turn, where: str) -> Iterator[Json]:
    given = [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content
    texts, reasoning, calls = [], [], []
    for block in each_validated(ContentBlock, given, where):
        if block.type in ("thinking", "redacted_thinking"):
            reasoning.append(block.thinking)
        elif block.type == "tool_use":
            calls.append({"id": block.id, "name": block.name, "arguments": block.input})
        elif block.type == "tool_result":
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": _result(block.content, where)}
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
        return block.text
    if block.type == "compaction" and isinstance(block.content, str):
        return block.content  # a summary of the turns before it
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
