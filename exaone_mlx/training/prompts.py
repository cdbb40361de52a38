"""What the model is asked while its states are collected: the bundled prompts, or the user's."""

import importlib
import inspect
import itertools
import json
import random
import tomllib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..chat.messages import normalize_messages, normalize_tools
from ..config import Json
from ..errors import InputError, require
from ..support.textfile import read_text, values_in

BUNDLED = Path(__file__).with_name("prompts.toml")
HOLD_OUT_EVERY = 10
BUNDLED_TASKS = 4096  # more than a Mac answers in a night
FUNCTION_CHARACTERS = range(200, 900)
MIN_TASKS = 2  # one to train on, and one to hold out
TEXT_CHARACTERS = 4000  # plain text is cut into passages of about this length


@dataclass(frozen=True)
class Task:
    """A conversation, which is answered if it does not end with the assistant; or plain text.

    An unfinished run records a digest of its tasks' repr, so the names of this class and its fields are stored data.
    """

    prompt: list[Json] | str
    tools: list[Json] = field(default_factory=list)
    language: str = ""
    thinking: bool | None = None  # None takes the two modes in turn
    origin: str = ""  # for error messages

    @property
    def wants_reply(self) -> bool:
        return not isinstance(self.prompt, str) and self.prompt[-1]["role"] != "assistant"


def is_held_out(index: int) -> bool:
    """By a task's place in the list. The second task is held out, so that even the shortest run has a report."""
    return index % HOLD_OUT_EVERY == 1


def bundled_tasks() -> list[Task]:
    """In an order that mixes the sets from the start, since a run may end after any of them."""
    sets = tomllib.loads(BUNDLED.read_text(encoding="utf-8"))["set"]
    training, held_out = _mixed(sets, held_out=False), _mixed(sets, held_out=True)
    return [next(held_out if is_held_out(index) else training) for index in range(BUNDLED_TASKS)]


def _mixed(sets: list[Json], held_out: bool) -> Iterator[Task]:
    sources = [_tasks_of(entry, held_out, thinking=index % 2 == 0) for index, entry in enumerate(sets)]
    for turn in itertools.cycle(range(max(entry["share"] for entry in sets))):
        for entry, source in zip(sets, sources, strict=True):
            if turn < entry["share"]:
                yield next(source)


def _tasks_of(entry: Json, held_out: bool, thinking: bool) -> Iterator[Task]:
    """One set's tasks, repeated without end. `thinking` is the first task's mode, and the modes then alternate."""
    subjects = [subject for index, subject in enumerate(entry["subjects"]) if is_held_out(index) == held_out]
    if entry.get("source"):
        subjects = [source for module in subjects for source in _short_functions(module)]
    pairs = list(itertools.product(entry["tasks"], subjects))
    random.Random(0).shuffle(pairs)
    tools = [_tool(**tool) for tool in entry.get("tools", [])]
    for task, subject in itertools.cycle(pairs):
        messages: list[Json] = [{"role": "user", "content": task.replace("{}", subject)}]
        if "system" in entry:
            messages.insert(0, {"role": "system", "content": entry["system"]})
        if "call" in entry:
            messages.append({"role": "assistant", "content": "", "tool_calls": [entry["call"]]})
            messages.append({"role": "tool", "content": subject})
        yield Task(messages, tools, entry["language"], thinking, origin="a bundled prompt")
        thinking = not thinking


def _short_functions(name: str) -> list[str]:
    members = inspect.getmembers(importlib.import_module(name), inspect.isfunction)
    sources = [inspect.getsource(function) for _, function in members if function.__module__ == name]
    return [source for source in sources if len(source) in FUNCTION_CHARACTERS]


def _tool(name: str, description: str, arguments: list[str]) -> Json:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": arguments}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def tasks_from_file(path: str | Path) -> list[Task]:
    """JSON objects with `prompt`, `messages` or `text`; or plain text. Shuffled, whatever the file's order."""
    tasks: list[Task] = []
    for place, value in values_in(read_text(path), path):
        record = {"text": value} if isinstance(value, str) else value
        try:
            tasks += _record_tasks(record, place)
        except (InputError, RecursionError) as error:
            raise InputError(f"{place}: {error}") from None
    # A repeated task could be both trained on and held out.
    distinct = {json.dumps([task.prompt, task.tools, task.thinking]): task for task in tasks}
    least = f"{MIN_TASKS} different items, or over {TEXT_CHARACTERS} characters of text"
    require(len(distinct) >= MIN_TASKS, f"{path} has too little to train on and to hold out: it needs {least}")
    return [distinct[key] for key in sorted(distinct, key=lambda key: zlib.crc32(key.encode()))]


def _record_tasks(record: Any, origin: str) -> Iterator[Task]:
    expected = 'expected an object with "prompt", "messages" or "text"'
    require(isinstance(record, dict), expected)
    language, thinking = record.get("language") or "", record.get("thinking")
    require(isinstance(language, str), '"language" must be a string')
    require(thinking is None or isinstance(thinking, bool), '"thinking" must be true or false')
    if isinstance(record.get("text"), str):
        yield from _passages(record["text"], origin, language)
        return
    messages = record.get("messages")
    if messages is None:
        require(isinstance(record.get("prompt"), str) and record["prompt"].strip(), expected)
        messages = [{"role": "user", "content": record["prompt"]}]
    yield Task(normalize_messages(messages), normalize_tools(record.get("tools")), language, thinking, origin)


def _passages(text: str, origin: str, language: str = "") -> Iterator[Task]:
    text = text.strip()
    for start in range(0, len(text), TEXT_CHARACTERS):
        yield Task(text[start : start + TEXT_CHARACTERS], language=language, origin=origin)
