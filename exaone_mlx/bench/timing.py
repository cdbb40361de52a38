"""Times runs of one engine on one model, in a process of their own: reads runs on stdin, prints figures."""

import json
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
from itertools import zip_longest
from typing import NamedTuple

import mlx.core as mx

from ..chat.prompter import is_conversation
from ..config import Json
from ..engine.request import Update
from ..errors import ExaoneError, require
from ..llm import LLM, load
from ..support.process import plain_errors
from .workloads import OURS, Run

SAMPLING: Json = {"temperature": 1.0, "top_p": 0.95}
WARM_UP_TOKENS = 4
LEARNING_TOKENS = 48  # of a warm-up in which the draft policy runs its first experiments
Timer = Callable[[Run, int], Json]


class Answer(NamedTuple):
    """A server's, to one prompt."""

    first_token_at: float
    prompt_tokens: int
    reply_tokens: int


def rates(prompt: int, replies: list[int], first_token: float, total: float) -> Json:
    return {
        "first_token": first_token,
        "prefill": prompt / first_token,
        "decode": (sum(replies) - len(replies)) / max(1e-9, total - first_token),
        "throughput": sum(replies) / total,
    }


@contextmanager
def streaming(llm: LLM, count: int) -> Iterator[list[float]]:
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
def ours(first: Run) -> Iterator[Timer]:
    def timer(run: Run, seed: int) -> Json:
        with streaming(llm, run.streams) as gaps:
            started = time.perf_counter()
            options: Json = {"max_tokens": run.max_tokens, "num_draft_tokens": run.depth, "thinking": run.thinking}
            results = llm.generate_batch(run.prompts, seed=seed, **options, **SAMPLING)
            total = time.perf_counter() - started
        stats = [result.stats for result in results]
        first_token = total - max(s.total_time for s in stats) + max(s.time_to_first_token for s in stats)
        figures = rates(sum(s.prompt_tokens for s in stats), [s.generated_tokens for s in stats], first_token, total)
        for name in ("drafted_by_position", "accepted_by_position"):
            figures[name] = [sum(column) for column in zip_longest(*(getattr(s, name) for s in stats), fillvalue=0)]
        if gaps:
            figures["longest_gap"] = max(gaps)
        return figures

    # Runs share prompts, and must each read theirs.
    with load(first.model, prompt_cache_bytes=0, adapter_path=first.adapter_path, **first.settings) as llm:
        yield timer


@contextmanager
def theirs(first: Run) -> Iterator[Timer]:
    import mlx_lm
    from mlx_lm.sample_utils import make_sampler

    model, tokenizer, *_ = mlx_lm.load(first.model, adapter_path=first.adapter_path)
    if mx.default_device() == mx.cpu and not any(hasattr(module, "bits") for module in model.modules()):
        model.set_dtype(mx.float32)  # as we do: the CPU has no other type for experts
    sampler = make_sampler(SAMPLING["temperature"], SAMPLING["top_p"])

    def timer(run: Run, seed: int) -> Json:
        mx.random.seed(seed)
        started = time.perf_counter()
        prompts = [
            tokenizer.apply_chat_template(p, add_generation_prompt=True) if is_conversation(p) else p
            for p in run.prompts
        ]
        prompts = [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        if len(prompts) > 1:
            stats = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=run.max_tokens, sampler=sampler).stats
            return {
                "decode": stats.generation_tps,
                "throughput": stats.generation_tokens / (time.perf_counter() - started),
            }
        stream = mlx_lm.stream_generate(model, tokenizer, prompts[0], max_tokens=run.max_tokens, sampler=sampler)
        times = [time.perf_counter() - started for _ in stream]
        return rates(len(prompts[0]), [len(times)], times[0], times[-1])

    yield timer


@contextmanager
def server(command: list[str]) -> Iterator[str]:
    """Runs `python COMMAND --port N` on loopback, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [sys.executable, *command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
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


open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def _model_flags(run: Run) -> list[str]:
    adapter = ["--adapter-path", run.adapter_path] if run.adapter_path else []
    drafter = ["--drafter", run.settings["drafter"]] if "drafter" in run.settings else []
    return ["--model", run.model, *adapter, *drafter]


@contextmanager
def over_http(first: Run) -> Iterator[Timer]:
    def ask(run: Run, prompt: str, seed: int) -> Answer:
        body = SAMPLING | {
            "prompt": prompt,
            "max_tokens": run.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if run.engine == OURS:  # a seed would turn mlx-lm's batching off
            body |= {"num_draft_tokens": run.depth, "seed": seed}
        with open_url(f"{url}/v1/completions", json.dumps(body).encode()) as response:
            events = (line.removeprefix(b"data: ") for line in response if line.startswith(b"data: {"))
            chunks = [next(events)]
            first_token_at = time.perf_counter()
            chunks += events
        usage = json.loads(chunks[-1])["usage"]
        return Answer(first_token_at, usage["prompt_tokens"], usage["completion_tokens"])

    def timer(run: Run, seed: int) -> Json:
        started = time.perf_counter()
        with ThreadPoolExecutor(len(run.prompts)) as pool:
            answers = list(pool.map(lambda prompt: ask(run, prompt, seed), run.prompts))
        return rates(
            prompt=sum(answer.prompt_tokens for answer in answers),
            replies=[answer.reply_tokens for answer in answers],
            first_token=max(answer.first_token_at for answer in answers) - started,
            total=time.perf_counter() - started,
        )

    module = ["exaone_mlx", "serve", "--prompt-cache-bytes", "0"] if first.engine == OURS else ["mlx_lm", "server"]
    with server(["-m", *module, *_model_flags(first)]) as url:
        yield timer


@contextmanager
def as_command(first: Run) -> Iterator[Timer]:
    """The whole process is timed, from the start of Python to its exit."""

    def timer(run: Run, seed: int) -> Json:
        (prompt,) = run.prompts
        flags = ["-p", prompt[-1]["content"]] if is_conversation(prompt) else ["-p", prompt, "--ignore-chat-template"]
        flags += [*_model_flags(run), "-m", run.max_tokens, "--seed", seed]
        flags += ["--temp", SAMPLING["temperature"], "--top-p", SAMPLING["top_p"]]
        command = [sys.executable, "-m", run.engine.replace("-", "_"), "generate", *map(str, flags)]
        started = time.perf_counter()
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        require(done.returncode == 0, done.stderr.strip(), ExaoneError)
        tokens = int(re.findall(r"(?:reply|Generation:) (\d+) tokens", done.stdout + done.stderr)[-1])
        return {"first_token": seconds, "throughput": tokens / seconds}

    yield timer


def _warm_up_for(run: Run) -> Run:
    """Kernels compile, and the draft policy learns its costs, on other and shorter prompts."""
    prompts = [f"Warm up {i}: " + "one two three " * 3 for i in range(len(run.prompts))]
    learns = run.depth == "auto" and run.interface != "command"
    tokens = LEARNING_TOKENS if learns else WARM_UP_TOKENS
    return replace(run, prompts=prompts, max_tokens=min(run.max_tokens, tokens))


def main() -> None:
    job = json.load(sys.stdin)
    runs = [Run(**run) for run in job["runs"]]
    first = runs[0]  # all have its engine, model and interface
    start = {"Python": ours if first.engine == OURS else theirs, "HTTP": over_http, "command": as_command}
    figures = []
    with plain_errors(), start[first.interface](first) as timer:
        for run in runs:
            timer(_warm_up_for(run), 0)
            mx.reset_peak_memory()
            measured = timer(run, job["seed"])
            if run.interface == "Python":  # otherwise the model is in another process
                measured["peak_memory"] = mx.get_peak_memory()
            figures.append(measured)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
