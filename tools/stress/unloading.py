"""Unloads and loads a server's model under requests: python -m tools.stress.unloading [rounds] [--model FOLDER]

In each round, clients and two unloads arrive at random moments. Every reply must equal the first round's. Then the
model is unloaded once more, and resident memory must be back near what it was after the first unload.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tools.models import checkpoints
from tools.rigs.servers import Server, serving
from tools.stress.soak import PATHS, answer_of

MAX_GROWTH = 1.1
MIB = 2**20
# Metal gives a freed array's pages back. On Linux arrays come from glibc, which does so only if it mapped them singly.
LIKE_METAL = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_ARENA_MAX": "1"}
# About 200 MiB, nearly all of it experts: a leaked model must stand out from Python's own memory.
LARGE = checkpoints.TINY | {"num_experts": 32, "hidden_size": 256, "moe_intermediate_size": 640}


class Round(NamedTuple):
    answers: list[str]
    loaded: int  # resident bytes
    unloaded: int
    left_in_mlx: int


def ask(server: Server, path: str, stream: bool) -> str:
    messages = [{"role": "user", "content": f"Hello, {path}"}]
    body = {"messages": messages, "input": messages, "stream": stream, "max_tokens": 6, "thinking": False}
    status, reply = server.call(path, body | {"temperature": 0})
    assert status == 200, reply
    return answer_of(path, reply)


def unload(server: Server) -> dict:
    status, reply = server.call("/unload", {})
    assert status == 200, reply
    return reply


def one_round(server: Server, rng: random.Random, seconds: float) -> Round:
    """The calls are spread over `seconds`."""

    def after(delay: float, call: Callable[..., Any], *arguments: object) -> Any:
        time.sleep(delay)
        return call(server, *arguments)

    with ThreadPoolExecutor(8) as pool:
        unloads = [pool.submit(after, rng.uniform(0, seconds), unload) for _ in range(2)]
        asked = [
            pool.submit(after, rng.uniform(0, seconds), ask, path, stream) for path in PATHS for stream in (False, True)
        ]
    for call in unloads:
        call.result()
    assert server.call("/load", {})[1]["state"] == "loaded"
    loaded = server.resident_bytes()
    status = unload(server)
    assert status["state"] == "unloaded"
    return Round([call.result() for call in asked], loaded, server.resident_bytes(), status["memory_bytes"])


def stress(model: Path, rounds: int, *flags: object) -> bool:
    rng = random.Random(0)
    with serving("--model", model, *flags, **LIKE_METAL) as server:
        expected = [ask(server, path, stream) for path in PATHS for stream in (False, True)]
        unload(server)
        baseline, started = server.resident_bytes(), time.monotonic()
        ask(server, PATHS[0], stream=False)
        seconds = 3 * (time.monotonic() - started)
        print(f"unloaded: {baseline // MIB} MiB resident")
        done = []
        for number in range(1, rounds + 1):
            done.append(last := one_round(server, rng, seconds))
            resident = f"{last.loaded // MIB} MiB loaded, {last.unloaded // MIB} MiB unloaded"
            print(f"round {number}: {resident}, {last.left_in_mlx} bytes left in MLX", flush=True)
        log = server.log.read_text()
    lost = sum(answer != right for each in done for answer, right in zip(each.answers, expected, strict=True))
    growth = max(each.unloaded for each in done) / baseline
    print(f"{log.count('Unloaded')} unloads; {lost} of {rounds * len(expected)} replies lost; at most {growth:.3f}x")
    is_freed = all(each.left_in_mlx < MIB for each in done) and growth <= MAX_GROWTH
    return all(expected) and not lost and is_freed and "Traceback" not in log


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.stress.unloading", description=__doc__)
    parser.add_argument("rounds", type=int, nargs="?", default=50)
    parser.add_argument("--model", type=Path, help="(default: random weights)")
    args, flags = parser.parse_known_args()  # the rest are the server's
    with tempfile.TemporaryDirectory() as folder:
        passed = stress(args.model or checkpoints.write(Path(folder), LARGE), args.rounds, *flags)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
