"""The text that a conversion is calibrated on, and the text that it is judged on."""

import json
import tomllib
from pathlib import Path

from ..chat.messages import normalize_messages, normalize_tools
from ..chat.template import Template
from ..config import Json
from ..errors import InputError, require
from ..textfile import read_text

BUNDLED = Path(__file__).with_name("calibration.toml")
DOCUMENT_TOKENS = 1024
MAX_TOKENS = 65536  # bounds the activations that are held: 1.6 GB a copy at real width
MIN_TOKENS = 256

Documents = list[list[int]]


def bundled(template: Template, held_out: bool) -> Documents:
    entries = tomllib.loads(BUNDLED.read_text(encoding="utf-8"))["conversation"]
    return _documents(template, [_conversation(entry) for entry in entries if entry.get("held_out", False) == held_out])


def from_file(template: Template, path: Path) -> Documents:
    """Plain text, or JSON lines that each have `text` or `messages`."""
    text = read_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        documents = _documents(template, [{"text": text.strip()[: 32 * MAX_TOKENS]}])
    else:
        documents = []
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip() and len(documents) < MAX_TOKENS and sum(map(len, documents)) < MAX_TOKENS:
                try:
                    record = json.loads(line)
                    valid = isinstance(record, dict) and (isinstance(record.get("text"), str) or "messages" in record)
                    require(valid, 'expected an object with "text" or "messages"')
                    documents += _documents(template, [record])
                except ValueError as error:
                    raise InputError(f"{path}, line {number}: {error}") from None
    kept, total = [], 0
    for document in documents:
        kept.append(document[: max(0, MAX_TOKENS - total)])
        total += len(document)
    require(total >= MIN_TOKENS, f"{path} has {total} tokens; calibration needs at least {MIN_TOKENS}")
    return [document for document in kept if document]


def _conversation(entry: Json) -> Json:
    messages = [{"role": role, "content": entry[role]} for role in ("system", "user") if role in entry]
    tools = [json.loads(entry["tool"])] if "tool" in entry else []
    if tools:
        call = {"name": tools[0]["name"], "arguments": entry["call"]}
        messages.append({"role": "assistant", "reasoning_content": entry["plan"], "tool_calls": [call]})
        messages.append({"role": "tool", "content": entry["result"]})
    messages.append({"role": "assistant", "reasoning_content": entry.get("reasoning"), "content": entry["answer"]})
    return {"messages": messages, "tools": tools}


def _documents(template: Template, records: list[Json]) -> Documents:
    documents = []
    for record in records:
        if "messages" not in record:
            markup = template.tokenizer.shield(record["text"])
        else:
            messages = normalize_messages(record["messages"])
            if "reasoning_content" not in template.source:  # it would drop the reasoning, which is text worth having
                messages = [
                    m | {"content": f"{m.get('reasoning_content', '')}\n\n{m['content']}".strip()} for m in messages
                ]
            if template.source:
                markup = template.render(messages, normalize_tools(record.get("tools")), {}, reply=False)
            else:
                markup = template.tokenizer.shield("\n\n".join(message["content"] for message in messages))
        tokens = template.tokenizer.encode(markup)
        documents += [tokens[start : start + DOCUMENT_TOKENS] for start in range(0, len(tokens), DOCUMENT_TOKENS)]
    return documents
