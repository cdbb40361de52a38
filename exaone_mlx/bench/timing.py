"""Times the cases of one engine on one model. As a program, it reads the cases on stdin and prints their figures."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from ..chat.prompter import is_conversation
from ..config import Json
from ..engine.request import Update
from ..errors import ExaoneError, require
from ..llm import LLM, load
from ..support.folders import WITHOUT_SAVED_SETTINGS
from ..support.process import plain_errors
from .workloads import OURS, Case

SAMPLING: Json = {"temperature": 1.0, "top_p": 0.95}
WARM_UP_TOKENS = 4
LEARNING_TOKENS = 48  # of a warm-up in which the speculator learns what drafts cost
SERVE = ["serve", "--api-key="]  # or our server would ask for a key that the user's shell has set
Timer = Callable[[Case, int], Json]  # from a case and a seed to its figures
open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open  # loopback needs no proxy


class Usage(NamedTuple):
    """Of one reply over HTTP."""

    first_token_at: float
    prompt_tokens: int
    reply_tokens: int


def _rates(prompt: int, replies: list[int], first_token: float, total: float) -> Json:
    return {
        "first_token": first_token,
        "prefill": prompt / first_token,
        "decode": (sum(replies) - len(replies)) / max(1e-9, total - first_token),
        "throughput": sum(replies) / total,
    }


@contextmanager
def _other_replies(llm: LLM, count: int) -> Iterator[list[float]]:
    """Keeps `count` replies going, and gives the seconds between one token and the next in each."""
    gaps: list[float] = []

    def start(index: int) -> int:
        begun, last = threading.Event(), 0.0

        def listener(update: Update | Exception) -> None:
            nonlocal last
            now = time.perf_counter()
            if begun.is_set():
                gaps.append(now - last)
            last = now
            if isinstance(update, Exception) or update.tokens:
                begun.set()

        request = llm.prepare([200 + index], ignore_eos=True, seed=index, **SAMPLING).request
        id = llm.worker.submit(request, listener)
        begun.wait()
        return id

    ids = [start(index) for index in range(count)]
    gaps.clear()
    yield gaps
    for id in ids:
        llm.worker.cancel(id)


@contextmanager
def _our_timer(first: Case) -> Iterator[Timer]:
    def timer(case: Case, seed: int) -> Json:
        with _other_replies(llm, case.other_replies) as gaps:
            started = time.perf_counter()
            options: Json = {"max_tokens": case.max_tokens, "num_draft_tokens": case.depth, "thinking": case.thinking}
            results = llm.generate_batch(case.prompts, seed=seed, **options, **SAMPLING)
            total = time.perf_counter() - started
        stats = [result.stats for result in results]
        first_token = total - max(s.total_time for s in stats) + max(s.time_to_first_token for s in stats)
        figures = _rates(sum(s.prompt_tokens for s in stats), [s.generated_tokens for s in stats], first_token, total)
        for name in ("drafted_by_position", "accepted_by_position"):
            figures[name] = [getattr(s, name) for s in stats]
        if gaps:
            figures["longest_gap"] = max(gaps)
        return figures

    settings: Json = first.settings | {"adapter_path": first.adapter_path, "drafter": first.drafter}
    # The prompt cache is off, since cases share prompts and each must prefill its own.
    with load(first.model, prompt_cache_bytes=0, **settings) as llm:
        yield timer


@contextmanager
def _their_timer(first: Case) -> Iterator[Timer]:
    import mlx_lm
    from mlx_lm.sample_utils import make_sampler

    model, tokenizer, *_ = mlx_lm.load(first.model, adapter_path=first.adapter_path)
    if mx.default_device() == mx.cpu and not any(hasattr(module, "bits") for module in model.modules()):
        model.set_dtype(mx.float32)  # as we do: the CPU has no other type for experts
    sampler = make_sampler(SAMPLING["temperature"], SAMPLING["top_p"])

    def timer(case: Case, seed: int) -> Json:
        mx.random.seed(seed)
        started = time.perf_counter()
        prompts = [
            tokenizer.apply_chat_template(p, add_generation_prompt=True) if is_conversation(p) else p
            for p in case.prompts
        ]
        prompts = [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        if len(prompts) > 1:
            stats = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=case.max_tokens, sampler=sampler).stats
            return {
                "decode": stats.generation_tps,
                "throughput": stats.generation_tokens / (time.perf_counter() - started),
            }
        stream = mlx_lm.stream_generate(model, tokenizer, prompts[0], max_tokens=case.max_tokens, sampler=sampler)
        times = [time.perf_counter() - started for _ in stream]
        return _rates(len(prompts[0]), [len(times)], times[0], times[-1])

    yield timer


@contextmanager
def server(command: list[str]) -> Iterator[str]:
    """Runs `python COMMAND --port N` on loopback, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [sys.executable, *command, "--port", str(port)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | WITHOUT_SAVED_SETTINGS,
    )
    try:
        while process.poll() is None:
            with suppress(OSError), open_url(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.1)
        else:
            raise ExaoneError(f"python {' '.join(command)} did not start")
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def model_flags(case: Case) -> list[str]:
    adapter = ["--adapter-path", case.adapter_path] if case.adapter_path else []
    drafter = ["--drafter", case.drafter] if case.drafter and case.engine == OURS else []
    return ["--model", case.model, *adapter, *drafter]


@contextmanager
def _http_timer(first: Case) -> Iterator[Timer]:
    def ask(case: Case, prompt: str, seed: int) -> Usage:
        body = SAMPLING | {
            "prompt": prompt,
            "max_tokens": case.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if case.engine == OURS:  # a seed would turn mlx-lm's batching off
            body |= {"num_draft_tokens": case.depth, "seed": seed}
        with open_url(f"{url}/v1/completions", json.dumps(body).encode()) as response:
            events = (line.removeprefix(b"data: ") for line in response if line.startswith(b"data: {"))
            chunks = [next(events)]
            first_token_at = time.perf_counter()
            chunks += events
        usage = json.loads(chunks[-1])["usage"]
        return Usage(first_token_at, usage["prompt_tokens"], usage["completion_tokens"])

    def timer(case: Case, seed: int) -> Json:
        started = time.perf_counter()
        with ThreadPoolExecutor(len(case.prompts)) as pool:
            usages = list(pool.map(lambda prompt: ask(case, prompt, seed), case.prompts))
        return _rates(
            prompt=sum(usage.prompt_tokens for usage in usages),
            replies=[usage.reply_tokens for usage in usages],
            first_token=max(usage.first_token_at for usage in usages) - started,
            total=time.perf_counter() - started,
        )

    module = ["exaone_mlx", *SERVE, "--prompt-cache-bytes", "0"] if first.engine == OURS else ["mlx_lm", "server"]
    with server(["-m", *module, *model_flags(first)]) as url:
        yield timer


@contextmanager
def _command_timer(first: Case) -> Iterator[Timer]:
    """The whole process is timed, from the start of Python to its exit."""
    environment = os.environ | WITHOUT_SAVED_SETTINGS

    def timer(case: Case, seed: int) -> Json:
        (prompt,) = case.prompts
        flags = ["-p", prompt[-1]["content"]] if is_conversation(prompt) else ["-p", prompt, "--ignore-chat-template"]
        flags += [*model_flags(case), "-m", case.max_tokens, "--seed", seed]
        flags += ["--temp", SAMPLING["temperature"], "--top-p", SAMPLING["top_p"]]
        flags += ["--no-server"] if case.engine == OURS else []  # or the user's own server might answer
        command = [sys.executable, "-m", case.engine.replace("-", "_"), "generate", *map(str, flags)]
        started = time.perf_counter()
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)
        seconds = time.perf_counter() - started
        require(done.returncode == 0, done.stderr.strip(), ExaoneError)
        tokens = int(re.findall(r"(?:reply|Generation:) (\d+) tokens", done.stdout + done.stderr)[-1])
        return {"first_token": seconds, "throughput": tokens / seconds}

    yield timer


def _warm_up_for(case: Case) -> Case:
    """Kernels compile, and the speculator learns its costs, on other and shorter prompts."""
    prompts = [f"Warm up {i}: " + "one two three " * 3 for i in range(len(case.prompts))]
    learns = case.depth == "auto" and case.interface != "command"
    tokens = LEARNING_TOKENS if learns else WARM_UP_TOKENS
    return replace(case, prompts=prompts, max_tokens=min(case.max_tokens, tokens))


def main() -> None:
    job = json.load(sys.stdin)
    cases = [Case(**case) for case in job["cases"]]
    first = cases[0]  # all have its engine, model and interface
    in_python = _our_timer if first.engine == OURS else _their_timer
    start = {"Python": in_python, "HTTP": _http_timer, "command": _command_timer}
    figures = []
    with plain_errors(), start[first.interface](first) as timer:
        for case in cases:
            timer(_warm_up_for(case), 0)
            mx.reset_peak_memory()
            measured = timer(case, job["seed"])
            if case.interface == "Python":  # otherwise the model is in another process
                measured["peak_memory"] = mx.get_peak_memory()
            figures.append(measured)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
