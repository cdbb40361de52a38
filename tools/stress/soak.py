"""A bounded soak of a demo server on loopback: python -m tools.stress.soak [requests] [clients] [--memory-limit SIZE]

A tenth of the requests are malformed and a tenth disconnect. Every other reply must equal its solo run,
and once the caches have filled, resident memory must not grow. Then the largest allowed body of each costly kind
is sent, and must not hold up /health or a running stream.
"""

import argparse
import json
import random
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from exaone_mlx import load
from tools.demo.conversations import conversation
from tools.rigs.servers import Server, serving, wait_for
from tools.stress import costly_bodies

MALFORMED = [b"{", b"[]", b'{"messages": 1, "input": 1}', b'{"messages": [{"role": "x"}], "input": [{}]}', b"\xff"]
PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
MAX_TOKENS = 40
MAX_GROWTH = 1.1  # from the end of the first fifth


def answer_of(path: str, reply: dict | str) -> str:
    if isinstance(reply, dict):
        if "choices" in reply:
            return reply["choices"][0]["message"]["content"]
        blocks = reply["content"] if "content" in reply else [p for item in reply["output"] for p in item["content"]]
        return "".join(block["text"] for block in blocks if block["type"] in ("text", "output_text"))
    events = [json.loads(line[6:]) for line in reply.split("\n") if line.startswith("data: {")]
    if path == PATHS[0]:
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)
    if path == PATHS[1]:
        return "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
    return "".join(event.get("delta", {}).get("text", "") for event in events)


def one_request(server: Server, cases: list[tuple[list, bool, str]], seed: int) -> str:
    rng = random.Random(seed)
    (messages, thinking, expected), path, fate = rng.choice(cases), rng.choice(PATHS), rng.random()
    body = {"messages": messages, "input": messages, "stream": rng.random() < 0.5, "max_tokens": MAX_TOKENS}
    body |= {"max_output_tokens": MAX_TOKENS, "num_draft_tokens": rng.choice([0, 2, "auto"])}
    body |= {"thinking": {"type": "adaptive" if thinking else "disabled"}}
    body |= {"chat_template_kwargs": {"enable_thinking": thinking}}
    if fate < 0.1:
        return "refused" if server.call(path, rng.choice(MALFORMED))[0] == 400 else "WRONG STATUS"
    if fate < 0.2:
        data = json.dumps(body).encode()
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
            connection.sendall(head.encode() + data[: rng.choice([10, len(data), len(data)])])
            time.sleep(rng.random())
        return "disconnected"
    status, reply = server.call(path, body)
    return f"STATUS {status}" if status != 200 else "equal" if answer_of(path, reply) == expected else "WRONG TEXT"


def solo_cases() -> list[tuple[list, bool, str]]:
    rng, cases = random.Random(0), []
    with load(prompt_cache_bytes=0) as solo:
        while len(cases) < 150:
            (messages, tools), thinking = conversation(rng), rng.random() < 0.5
            if not tools:
                messages = [{"role": message["role"], "content": message["content"]} for message in messages[:-1]]
                result = solo.chat(
                    messages, thinking=thinking, temperature=0, max_tokens=MAX_TOKENS, num_draft_tokens=0
                )
                cases.append((messages, thinking, result.text))
    return cases


def soak(requests: int, clients: int, flags: list[str]) -> bool:
    cases = solo_cases()
    outcomes: Counter[str] = Counter()
    resident = []
    with serving("--temp", 0, "--prompt-cache-bytes", "32MB", *flags) as server, ThreadPoolExecutor(clients) as pool:
        for done, outcome in enumerate(pool.map(lambda seed: one_request(server, cases, seed), range(requests)), 1):
            outcomes[outcome] += 1
            if done % max(1, requests // 5) == 0:
                resident.append(server.resident_bytes())
                held = server.metric("memory_bytes") / 2**20
                print(f"{done} requests: {held:.0f} MiB in MLX, {resident[-1] // 2**20} MiB resident", flush=True)
        wait_for(lambda: server.metric("active_replies") == server.metric("engine_sequences") == 0)
        failed = 'status="5' in server.call("/metrics")[1] or "Traceback" in server.log.read_text()
    print(dict(outcomes))
    grew = resident[-1] > MAX_GROWTH * resident[0]
    return not failed and not grew and outcomes.keys() <= {"equal", "refused", "disconnected"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.stress.soak", description=__doc__)
    parser.add_argument("requests", type=int, nargs="?", default=2000, help="0 sends only the costly bodies")
    parser.add_argument("clients", type=int, nargs="?", default=32)
    parser.add_argument("--memory-limit", metavar="SIZE", help="passed to the server")
    args = parser.parse_args()
    flags = ["--memory-limit", args.memory_limit] if args.memory_limit else []
    soaked = not args.requests or soak(args.requests, args.clients, flags)
    responsive = costly_bodies.measure(flags)
    sys.exit(not (soaked and responsive))


if __name__ == "__main__":
    main()
