"""Part of the soak: nobody else may wait while the largest allowed body of each costly kind is handled."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import Request

from exaone_mlx.bench.timing import open_url
from exaone_mlx.chat.grammar.lark import MAX_PATTERN_CHARACTERS
from exaone_mlx.chat.grammar.reply import MAX_CHOICES, MAX_ENFORCED_TOOLS
from exaone_mlx.chat.messages import MAX_MESSAGES
from exaone_mlx.chat.schema import MAX_PROPERTIES, MAX_REFERENCES, MAX_VALUES
from exaone_mlx.server.access import MAX_BODY_BYTES, MAX_MARKS
from tools.rigs.servers import Server, serving

MAX_HEALTH_SECONDS = 0.25
MAX_PAUSE_SECONDS = 1.0
MAX_RESIDENT_BYTES = 2 * 2**30  # the server is killed beyond this, since macOS enforces no such limit itself
POLL_SECONDS = 0.02
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
BYTES, VALUES = MAX_BODY_BYTES - 1000, MAX_MARKS - 100  # with room for the rest of the body


class Costly(NamedTuple):
    path: str
    body: Callable[[], dict[str, Any]]
    leave: bool = False  # once its stream opens: the rest is a long prefill, which measures the device


def said(content: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}]}


def repeated(text: str) -> str:
    """As much of it as a body holds."""
    return text * (BYTES // len(json.dumps(text)[1:-1]))


def with_schema(schema: dict[str, Any]) -> dict[str, Any]:
    return said("a") | {"json_schema": schema, "thinking": False}


def properties(count: int, required: bool) -> dict[str, Any]:
    names = [f"p{i}" for i in range(count)]
    fields = {name: {"type": "string"} for name in names}
    return {"type": "object", "properties": fields, "required": names if required else []}


def chain(length: int) -> dict[str, Any]:
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def strict_tools(count: int) -> list[dict[str, Any]]:
    return [{"name": f"f{i}", "parameters": {"type": "object"}, "strict": True} for i in range(count)]


def broken_call(arguments: str) -> dict[str, Any]:
    return {"input": [{"type": "function_call", "name": "f", "arguments": arguments}]}


KINDS = {
    "2 million characters": Costly(CHAT, lambda: said("walrus " * (2_000_000 // 7))),
    "words": Costly(CHAT, lambda: said(repeated("walrus "))),
    "words, counted": Costly(f"{MESSAGES}/count_tokens", lambda: said(repeated("walrus "))),
    "one word": Costly(TEXT, lambda: {"prompt": repeated("a")}),
    "Korean": Costly(MESSAGES, lambda: said(repeated("바다코끼리 "))),
    "escapes": Costly(CHAT, lambda: said(repeated("\n"))),
    "markup": Costly(CHAT, lambda: said("<" * VALUES + repeated("a")[VALUES:])),
    "too much markup": Costly(CHAT, lambda: said(repeated("<"))),
    "an image": Costly(MESSAGES, lambda: said([{"type": "image", "source": {"data": repeated("A")}}])),
    "echoed metadata": Costly(RESPONSES, lambda: {"input": "a", "stream": True, "metadata": {"a": repeated("a")}}),
    "integers as messages": Costly(CHAT, lambda: {"messages": [1] * VALUES}),
    "long integers": Costly(CHAT, lambda: {"messages": [10**4000] * (BYTES // 4003)}),
    "empty lists": Costly(CHAT, lambda: {"messages": [[]] * (VALUES // 2)}),
    "token ids": Costly(TEXT, lambda: {"prompt": [5] * VALUES}),
    "messages": Costly(CHAT, lambda: {"messages": said("a b c")["messages"] * MAX_MESSAGES}),
    "blocks": Costly(MESSAGES, lambda: said([{"type": "text", "text": "a b"}] * (VALUES // 3))),
    "items": Costly(RESPONSES, lambda: {"input": [{"role": "assistant", "content": "a b " * 30}] * (VALUES // 3)}),
    "a call's arguments": Costly(RESPONSES, lambda: broken_call(json.dumps({"a": [[]] * (VALUES // 2)}))),
    "tools": Costly(CHAT, lambda: said("a") | {"tools": [{"name": f"f{i}"} for i in range(VALUES // 2)]}),
    "10,000 properties": Costly(CHAT, lambda: with_schema(properties(10_000, required=True))),
    "520 optional properties": Costly(CHAT, lambda: with_schema(properties(520, required=False))),
    "1000 references": Costly(CHAT, lambda: with_schema(chain(1000))),
    "a huge enum": Costly(CHAT, lambda: with_schema({"enum": [f"v{i}" for i in range(VALUES)]})),
    "too many choices": Costly(TEXT, lambda: {"prompt": "a", "choice": [f"v{i}" for i in range(VALUES)]}),
    "a long regex": Costly(TEXT, lambda: {"prompt": "a", "regex": repeated("a?")}),
    # Those that follow are at the limits on constraints, and so are compiled.
    "optional properties": Costly(CHAT, lambda: with_schema(properties(MAX_PROPERTIES, required=False))),
    "references": Costly(CHAT, lambda: with_schema(chain(MAX_REFERENCES - 1))),
    "enum values": Costly(CHAT, lambda: with_schema({"enum": [f"v{i}" for i in range(MAX_VALUES - 10)]})),
    "choices": Costly(TEXT, lambda: {"prompt": "a", "choice": [f"v{i}" for i in range(MAX_CHOICES)]}),
    "strict tools": Costly(
        CHAT, lambda: said("a") | {"tools": strict_tools(MAX_ENFORCED_TOOLS), "stream": True}, leave=True
    ),
    "optional characters": Costly(TEXT, lambda: {"prompt": "a", "regex": "a?" * (MAX_PATTERN_CHARACTERS // 2)}),
    "an explosive regex": Costly(TEXT, lambda: {"prompt": "a", "regex": "((a{1,100}){1,100}){1,100}"}),
}


def health_latencies(server: Server, done: threading.Event) -> Iterator[float]:
    while True:
        start = time.perf_counter()
        server.call("/health")
        yield time.perf_counter() - start
        if done.wait(POLL_SECONDS):
            return


def pauses(stream: Any, done: threading.Event) -> Iterator[float]:
    last = time.perf_counter()
    for line in stream:
        if line.startswith(b"data: "):
            now = time.perf_counter()
            yield now - last
            last = now
            if done.is_set():
                return
    yield float("inf")  # the stream was cut


def resident_sizes(server: Server, done: threading.Event) -> Iterator[int]:
    while True:
        size = server.resident_bytes()
        yield size
        if size > MAX_RESIDENT_BYTES:
            server.process.kill()
            sys.exit(f"the server took more than {MAX_RESIDENT_BYTES // 2**20} MiB")
        if done.wait(5 * POLL_SECONDS):
            return


def measure_one(server: Server, name: str) -> bool:
    kind = KINDS[name]
    body = json.dumps(kind.body() | {"max_tokens": 8}).encode()
    # Under a regex every token is a whole character, so each one makes an event.
    endless = {"prompt": "a", "regex": "[a-z]{30000}", "stream": True, "num_draft_tokens": 0}
    done = threading.Event()
    with (
        open_url(Request(server.url + TEXT, json.dumps(endless).encode()), timeout=120) as stream,
        ThreadPoolExecutor() as pool,
    ):
        stream.readline()
        watches = (health_latencies(server, done), pauses(stream, done), resident_sizes(server, done))
        worst = [pool.submit(max, watch) for watch in watches]
        start = time.perf_counter()
        try:
            status = send(server, kind, body)
        finally:
            seconds = time.perf_counter() - start
            done.set()
        health, pause, resident = (future.result() for future in worst)
    passed = status in (200, 400) and health <= MAX_HEALTH_SECONDS and pause < MAX_PAUSE_SECONDS
    figures = f"{status:7}{seconds:8.2f}{health * 1000:12.0f}{pause * 1000:10.0f}{resident // 2**20:6}"
    print(f"{name:24}{figures}{'' if passed else '  FAILED'}", flush=True)
    return passed


def send(server: Server, kind: Costly, body: bytes) -> int:
    """The answer is not parsed: a long one would hold up this process's own watches."""
    try:
        with open_url(Request(server.url + kind.path, body), timeout=300) as response:
            while not kind.leave and response.read(2**16):
                pass
            return response.status
    except HTTPError as error:
        return error.code


def measure(flags: list[str]) -> bool:
    with serving(*flags) as server:
        print(f"{'Body':24}{'Status':>7}{'s':>8}{'/health, ms':>12}{'Pause, ms':>10}{'MiB':>6}")
        passed = [measure_one(server, name) for name in KINDS]
        return all(passed) and "Traceback" not in server.log.read_text()
