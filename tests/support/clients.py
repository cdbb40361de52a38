"""What the clients of either server do."""

import json
import re
import socket
from urllib.request import Request

import pytest

from exaone_mlx.bench.timing import open_url
from tests.support.questions import DICE, ROLL
from tools.demo.conversations import user

FUNCTION, TOTAL, ROLLS = DICE["function"], "I rolled 7 and 12. The sum is 19.", ("7", "12")
CHAT, TEXT, CONTROL = "/v1/chat/completions", "/v1/completions", "/v1/chat/completions/control"
ENDLESS = {"prompt": "a", "max_tokens": 200000, "logit_bias": {"53": -100}}


def post(server, body, length=None):
    connection, data = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body).encode()
    connection.sendall(
        f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n".encode() + data
    )
    return connection


def answer_now(server, path):
    """Interrupts reasoning that would never end, and whose answer must be Z. Returns its id, and the later events."""
    prompt = {"input": "go"} if path == "/v1/responses" else {"messages": [user("go")]}
    endless = {"thinking": True, "end_loops": False, "logit_bias": {"55": -100}, "max_tokens": 200000}
    body = prompt | endless | {"choice": ["Z"], "stream": True}
    with open_url(Request(server.url + path, json.dumps(body).encode()), timeout=120) as stream:
        lines = map(bytes.decode, stream)
        id = next(found[1] for line in lines if (found := re.search(r'"id": "(.*?)"', line)))
        next(line for line in lines if re.search("reasoning_content|reasoning_text.delta|thinking_delta", line))
        assert server.call(CONTROL, {"id": id, "action": "reasoning_end"}) == (200, {"success": True})
        return id, "".join(lines)


def chat_dice_loop(client, stream):
    def ask(messages):
        options = {
            "model": "gpt-4o",
            "messages": messages,
            "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
        }
        if not stream:
            return client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    first = ask([user(ROLL)])
    calls = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and "two rolls" in first.message.reasoning
    assert [json.loads(call.function.arguments) for call in calls] == [{"max_num": 20}] * 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": roll} for call, roll in zip(calls, ROLLS)]
    assert ask([user(ROLL), first.message.to_dict(), *results]).message.content == TOTAL


def nothing_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}/a"
        image = {"type": "image_url", "image_url": {"url": url}}
        assert server.call(CHAT, {"messages": [user([image])], "max_tokens": 1})[0] == 200
        document = {"type": "document", "source": {"type": "url", "url": url}}
        server.call("/v1/messages", {"messages": [user([document])], "max_tokens": 1})
        format = {"type": "json_schema", "json_schema": {"schema": {"$ref": url}}}
        assert server.call(CHAT, {"messages": [user("a")], "response_format": format})[0] == 400
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
