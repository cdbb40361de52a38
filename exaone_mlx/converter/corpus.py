"""The text that a conversion is calibrated on, and the text that is held out for its quality report."""

import hashlib
import json
import logging
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..chat.messages import normalize_messages, normalize_tools
from ..chat.template import Template
from ..config import Json
from ..errors import InputError, require
from ..support.textfile import read_text, values_in

log = logging.getLogger(__name__)
BUNDLED = Path(__file__).with_name("calibration.toml")
DOCUMENT_TOKENS = 1024
MAX_TOKENS = 65536  # bounds the activations that are held: 1.6 GB a copy at real width
MAX_CHARACTERS = 32 * MAX_TOKENS  # more than those tokens could hold

Documents = list[list[int]]


def bundled(template: Template, held_out: bool) -> Documents:
    entries = tomllib.loads(BUNDLED.read_text(encoding="utf-8"))["conversation"]
    documents = []
    for entry in entries:
        if entry.get("held_out", False) == held_out:
            documents += _documents(template, _conversation(entry))
    return documents


def in_replies(template: Template, documents: Documents) -> list[bool]:
    """With the documents laid end to end, whether the model itself would write the token after each position."""
    opening = _reply_opening(template)
    found = []
    for document in documents:
        in_reply = False
        for length, token in enumerate(document[:-1], start=1):
            if token in template.tokenizer.stop_tokens:
                in_reply = False
            elif opening and document[:length][-len(opening) :] == opening:
                in_reply = True
            found.append(in_reply)
        found.append(False)  # no token follows a document's last
    return found


def _reply_opening(template: Template) -> list[int]:
    """The tokens with which the template asks for a reply, up to its last control token. Empty with no template."""
    if not template.source:
        return []
    question = normalize_messages([{"role": "user", "content": "?"}])
    prompt, history = (template.render(question, [], {}, reply) for reply in (True, False))
    opening = template.tokenizer.encode(prompt.removeprefix(history))
    # Text at the end could merge with the reply's first token.
    while opening and opening[-1] not in template.tokenizer.control.values():
        opening.pop()
    return opening


@dataclass(frozen=True)
class OwnText:
    """A user's file. It is read only once, as it may be a pipe."""

    name: str
    digest: str
    records: dict[str, Json]  # each has `text` or `messages`; the keys say where in the file they are


def read_own_text(path: str | Path) -> OwnText:
    """Plain text, JSON lines, or a JSON array. Stops once it has more than calibration could use."""
    text = read_text(path)
    records, characters = {}, 0
    for place, value in values_in(text, path):
        try:
            records[place] = _record(value)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        characters += len(repr(records[place]))
        if characters > MAX_CHARACTERS:
            break
    require(any(any(record.values()) for record in records.values()), f"{path} has no text")
    return OwnText(str(path), hashlib.sha256(text.encode()).hexdigest(), records)


def calibration(template: Template, own: OwnText | None) -> Documents:
    """A user's text adds to the bundled text. A little text in place of the bundled text would calibrate worse."""
    documents = bundled(template, held_out=False)
    if own:
        documents += own_documents(template, own, room=MAX_TOKENS - sum(map(len, documents)))
    return documents


def own_documents(template: Template, own: OwnText, room: int) -> Documents:
    kept: Documents = []
    left = room
    for place, record in own.records.items():
        try:
            documents = _documents(template, record)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        for document in documents:
            if len(document) > left:
                log.warning(
                    "Only the first %d tokens of %s are used, which is all that there is room for.", room, own.name
                )
                return [*kept, document[:left]] if left > 0 else kept
            kept.append(document)
            left -= len(document)
    return kept


def _record(value: object) -> Json:
    """Takes the kinds of record that mlx-lm trains on, or a bare string."""
    match value:
        case {"messages": messages, **rest}:
            tools: Any = rest.get("tools")
            normalize_messages(messages)  # so that a dry run refuses what a conversion would
            normalize_tools(tools)
            return {"messages": messages, "tools": tools}
        case {"prompt": str(prompt), "completion": str(completion)}:
            return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]}
        case {"text": str(text)}:
            return {"text": text[:MAX_CHARACTERS]}
        case str(text):
            return {"text": text.strip()[:MAX_CHARACTERS]}
    raise InputError('expected an object with "text", "messages", or "prompt" and "completion"')


def _conversation(entry: Json) -> Json:
    messages = [{"role": role, "content": entry[role]} for role in ("system", "user") if role in entry]
    tools = [json.loads(entry["tool"])] if "tool" in entry else []
    if tools:
        call = {"name": tools[0]["name"], "arguments": entry["call"]}
        messages.append({"role": "assistant", "reasoning_content": entry["plan"], "tool_calls": [call]})
        messages.append({"role": "tool", "content": entry["result"]})
    messages.append({"role": "assistant", "reasoning_content": entry.get("reasoning"), "content": entry["answer"]})
    return {"messages": messages, "tools": tools}


def _documents(template: Template, record: Json) -> Documents:
    tokens = template.tokenizer.encode(_markup(template, record))
    return [tokens[start : start + DOCUMENT_TOKENS] for start in range(0, len(tokens), DOCUMENT_TOKENS)]


def _markup(template: Template, record: Json) -> str:
    if "messages" not in record:
        return template.tokenizer.shield(record["text"])
    messages = normalize_messages(record["messages"])
    if "reasoning_content" not in template.source:  # the template would drop the reasoning, which is text worth having
        messages = [_with_reasoning_as_content(message) for message in messages]
    if not template.source:
        return template.tokenizer.shield("\n\n".join(message["content"] for message in messages))
    return template.render(messages, normalize_tools(record.get("tools")), {}, reply=False)


def _with_reasoning_as_content(message: Json) -> Json:
    reasoning = message.get("reasoning_content", "")
    return message | {"content": f"{reasoning}\n\n{message['content']}".strip()}
