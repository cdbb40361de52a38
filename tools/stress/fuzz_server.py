"""Damaged request bodies against a demo server on loopback: python -m tools.stress.fuzz_server [seconds] [seed]

Each must get a reply or a refusal, and none may leave a traceback in the log.
"""

import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any

from tools.rigs.servers import Server, serving

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "pattern": "a+"}, "b": {"$ref": "#/$defs/b"}},
    "$defs": {"b": {"anyOf": [{"type": "array", "items": {"enum": [1, "x"]}, "maxItems": 2}, {"type": "null"}]}},
    "required": ["a"],
}
USER = {"role": "user", "content": "a"}
TEXT = {"type": "text", "text": "b"}
FUNCTION = {"name": "f", "description": "g", "parameters": SCHEMA, "strict": True}
DOCUMENT = {"type": "document", "title": "t", "source": {"type": "content", "content": [TEXT]}}
VALID = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [TEXT, {"type": "image_url", "image_url": {"url": "data:,"}}]},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": [TEXT]},
        ],
        "tools": [
            {"type": "function", "function": FUNCTION},
            {"type": "custom", "custom": {"name": "patch", "format": {"grammar": {"definition": "a+"}}}},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {
                "mode": "required",
                "tools": [{"function": {"name": "f"}}, {"type": "custom", "custom": {"name": "patch"}}],
            },
        },
        "stop": ["x"],
        "n": 2,
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 1,
        "logit_bias": {"5": 1},
        "chat_template_kwargs": {"enable_thinking": False},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "reasoning_effort": "low",
        "top_k": 3,
    },
    "/v1/completions": {
        "prompt": ["a", [5, 6]],
        "echo": True,
        "logprobs": 1,
        "temperature": 1,
        "top_p": 0.95,
        "stream_options": {"include_usage": True},
        "num_draft_tokens": 2,
        "structured_outputs": {"regex": "[ab]+"},
    },
    "/v1/responses": {
        "input": [
            USER,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
            {"type": "function_call", "name": "f", "call_id": "1", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "c"},
            {"type": "custom_tool_call", "name": "patch", "call_id": "2", "input": "d"},
            {"type": "tool_search_call", "call_id": "3", "arguments": {"query": "e"}},
            {"type": "tool_search_output", "call_id": "3", "tools": [{"type": "function", "name": "h"}]},
            {"type": "web_search_call", "action": {"type": "search"}},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: A"}},
        ],
        "tool_choice": "required",
        "reasoning": {"effort": "none"},
        "text": {"format": {"type": "json_object"}},
        "instructions": "d",
    },
    "/v1/messages": {
        "messages": [
            USER,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT, DOCUMENT]}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "c"}]},
        ],
        "system": [TEXT],
        "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "stop_sequences": ["x"],
    },
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "a", "images": ["b"]},
            {"role": "assistant", "thinking": "c", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "tool", "tool_name": "f", "content": "d"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "think": "low",
        "format": SCHEMA,
        "options": {"seed": 1, "stop": ["x"], "repeat_last_n": 64, "num_ctx": 9},
        "keep_alive": "1h30m",
    },
    "/api/generate": {"prompt": "a", "system": "b", "raw": False, "context": [], "format": "json", "logprobs": True},
    "/tokenize": {"content": "a", "parse_special": False},
    "/detokenize": {"tokens": [5, 6]},
}
OTHER_FIELDS = [
    *("regex", "choice", "guided_choice", "guided_json", "json_schema", "continue_final_message", "template_args"),
    *("parallel_tool_calls", "ignore_eos", "think", "thinking_budget", "min_p", "repetition_penalty", "output_config"),
    *("n_predict", "repeat_penalty", "repeat_last_n", "custom_params", "best_of", "echo", "refusal", "function_call"),
]
JUNK = [
    *(None, True, False, 0, 1, -1, 0.5, 1e308, 2**31, 2**64, 10**400),
    *("", " ", "\ud800", "\0", "(", "/", "#", "<think>", "</tool_call>", "한", "²", "{", "null", "auto", "none"),
    *([], [[]], [None], [""], [{}], {}, {"type": None}, {"type": []}, {"$ref": "#"}, {"\ud800": 1}),
]
MAX_TOKENS = 3
COUNTING_ROUTES = {"/v1/messages": "/count_tokens", "/v1/responses": "/input_tokens"}


def parts_of(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from parts_of(child)


# Parts of valid bodies, put in the wrong place, get further than junk does.
PARTS = list(parts_of(list(VALID.values())))
KEYS = sorted({key for part in PARTS if isinstance(part, dict) for key in part} | {*OTHER_FIELDS})


def damage(rng: random.Random, body: dict[str, Any]) -> None:
    """Replace, remove or add one value, anywhere."""
    container = rng.choice([body, rng.choice([part for part in parts_of(body) if isinstance(part, dict | list)])])
    value = json.loads(json.dumps(rng.choice(rng.choice([JUNK, PARTS]))))
    places = list(container) if isinstance(container, dict) else range(len(container))
    action = rng.choice(["replace", "replace", "remove", "add"]) if places else "add"
    if action == "replace":
        container[rng.choice(places)] = value
    elif action == "remove":
        del container[rng.choice(places)]
    elif isinstance(container, dict):
        container[rng.choice(KEYS)] = value
    else:
        container.insert(rng.randint(0, len(container)), value)


def outcome_of(server: Server, path: str, body: dict[str, Any]) -> str:
    try:
        status, answer = server.call(path, body)
    except (OSError, HTTPException) as error:
        return f"FAILED: {error!r}"
    if status not in (200, 400) or "server_error" in str(answer) or "api_error" in str(answer):
        return f"FAILED: {status} {str(answer)[-200:]}"
    if path.startswith("/api/") and status == 200 and '{"error"' in str(answer):
        return f"FAILED: in the stream, {str(answer)[-200:]}"
    return "answered" if status == 200 else "refused"


def main(seconds: int = 600, seed: int = 0) -> None:
    rng, outcomes = random.Random(seed), Counter[str]()
    with serving("--log-level", "warning") as server:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and server.process.poll() is None:
            path = rng.choice(list(VALID))
            body = json.loads(json.dumps(VALID[path])) | {"stream": rng.random() < 0.5}
            for _ in range(rng.randint(1, 3)):
                damage(rng, body)
            body |= {"max_tokens": MAX_TOKENS}
            if rng.random() < 0.3:
                path += COUNTING_ROUTES.get(path, "")
            outcome = outcome_of(server, path, body)
            outcomes[outcome] += 1
            if outcome.startswith("FAILED") and outcomes[outcome] == 1:
                print(outcome, path, json.dumps(body), flush=True)
        log = server.log.read_text()
    print(dict(outcomes))
    if "Traceback" in log:
        sys.exit(log)
    sys.exit(not outcomes.keys() <= {"answered", "refused"})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
