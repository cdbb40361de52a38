"""Replays a coding agent's task over HTTP, against our server and mlx-lm's, and projects it for an M3 Ultra."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..chat.messages import normalize_messages
from ..chat.template import Template
from ..chat.tokenizer import Tokenizer
from ..checkpoint.files import Folder
from ..config import Json
from ..errors import ExaoneError, require
from ..support.units import table
from .agent_task import TOOLS
from .projection import ACCEPTANCE, EVERY_KERNEL, NO_KERNEL, Computed, mlx_lm_passes, mlx_lm_seconds
from .timing import SAMPLING, model_flags, open_url, server
from .workloads import OURS, THEIRS, Case

USER_PAUSE = 38  # seconds between an answer and the user's next message, in which a server may prefetch
MAX_TOKENS = 32000  # as agents ask
PARTS = ("prefill", "prose", "calls", "prefetch")


class Step(NamedTuple):
    """A request, and the reply that is dictated for it."""

    messages: list[Json]
    expected: Json
    reply: list[int]
    calls_start: int  # the position of the first tool call; beyond the reply if it has none


def steps_of(conversation: list[Json], model: Path) -> list[Step]:
    folder = Folder(model)
    tokenizer = Tokenizer(folder)
    template, normalized = Template(folder, tokenizer), normalize_messages(conversation)
    steps = []
    for index, message in enumerate(conversation):
        if message["role"] != "assistant":
            continue
        prompt = template.render(normalized[:index], TOOLS, {})
        whole = template.render(normalized[: index + 1], TOOLS, {}, reply=False)
        reply = tokenizer.encode(whole[len(prompt) :].rstrip())
        call = tokenizer.control["<tool_call>"]
        calls_start = len(tokenizer.encode(prompt)) + (reply.index(call) if call in reply else len(reply))
        steps.append(Step(conversation[:index], message, reply, calls_start))
    return steps


def replay(case: Case, steps: list[Step], projected_clock: bool) -> Json:
    """`case` names the engine and its model."""
    engine = case.engine
    with tempfile.TemporaryDirectory() as scratch:
        job_file, log_file = Path(scratch, "job.json"), Path(scratch, "log.jsonl")
        job = {"replies": [step.reply for step in steps], "log": str(log_file), "projected_clock": projected_clock}
        job_file.write_text(json.dumps(job))
        log_file.touch()
        command = ["-m", f"{__package__}.agent_server", engine, str(job_file), *model_flags(case)]
        seconds, passes = 0.0, []
        with server(command) as url, open(log_file) as log:
            for step in steps:
                started = time.perf_counter()
                usage = _ask(url, step, engine)
                seconds += time.perf_counter() - started
                if engine == OURS:
                    entries = [json.loads(line) for line in log.readlines()]
                    seconds -= sum(entry.get("paused", 0) for entry in entries)
                    passes.append([Computed(**entry["pass"]) for entry in entries if "pass" in entry])
                else:
                    cached = usage["prompt_tokens_details"]["cached_tokens"]
                    passes.append(mlx_lm_passes(cached, usage["prompt_tokens"], len(step.reply)))
    return _figures(engine, steps, passes) | {"seconds": seconds, "context": usage["total_tokens"]}


def _ask(url: str, step: Step, engine: str) -> Json:
    """Returns the usage. A server whose reply is not the dictated one has not done the same work."""
    body = SAMPLING | {"messages": step.messages, "tools": TOOLS, "max_tokens": MAX_TOKENS}
    with open_url(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        answer = json.load(response)

    def gist(message: Json) -> tuple[str, list[Json]]:
        arguments = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls") or []]
        return (message.get("content") or "").strip(), arguments

    is_dictated = gist(answer["choices"][0]["message"]) == gist(step.expected)
    problem = f"{engine} gave another reply than was dictated, after {len(step.messages)} messages"
    require(is_dictated, problem, ExaoneError)
    return answer["usage"]


def _figures(engine: str, steps: list[Step], passes: list[list[Computed]]) -> Json:
    rows, counts = Counter[str](), Counter[str]()
    for step, own in zip(steps, passes, strict=True):
        for computed in own:
            rows[_part(step, computed)] += computed.rows
            counts[_part(step, computed)] += 1
    costs = {"every kernel wins": EVERY_KERNEL.seconds, "no kernel wins": NO_KERNEL.seconds}
    if engine == THEIRS:
        costs = {"6 bits": mlx_lm_seconds}
    return {
        "engine": engine,
        "requests": len(steps),
        "generated": sum(len(step.reply) for step in steps),
        "rows": rows,
        "passes": counts,
        "projected": {name: _project(steps, passes, cost) for name, cost in costs.items()},
    }


def _part(step: Step, computed: Computed) -> str:
    if computed.kind != "decode":
        return computed.kind
    return "calls" if computed.position >= step.calls_start else "prose"


def _project(steps: list[Step], passes: list[list[Computed]], cost: Callable[[Computed], float]) -> dict[str, float]:
    """The seconds that the user waits, by part. "hidden" is the prefetching that fits into the user's pauses."""
    seconds = dict.fromkeys([*PARTS, "hidden"], 0.0)
    for step, own in zip(steps, passes, strict=True):
        pause = USER_PAUSE if step.messages[-1]["role"] == "user" else 0.0
        for computed in own:
            hidden = min(pause, cost(computed)) if computed.kind == "prefetch" else 0.0
            pause -= hidden
            seconds["hidden"] += hidden
            seconds[_part(step, computed)] += cost(computed) - hidden
    return seconds


def sections(replays: list[Json]) -> list[str]:
    """For the report. mlx-lm's replay comes last."""
    theirs = replays[-1]
    baseline = theirs["projected"]["6 bits"]
    baseline_total = sum(baseline.values())
    measured, projected = [], []
    for each in replays:
        rows, passes = Counter[str](each["rows"]), Counter[str](each["passes"])
        time_taken = f"{each['seconds']:.1f} ({theirs['seconds'] / each['seconds']:.2f}x)"
        counts = (rows["prefill"], rows["prefetch"], passes["prose"], passes["calls"])
        measured.append([each["engine"], time_taken, *map(str, counts)])
        for name, seconds in each["projected"].items():
            total = sum(seconds[part] for part in PARTS)
            parts = (seconds["prefill"] + seconds["prefetch"], seconds["prose"], seconds["calls"], total)
            speedups = (baseline_total / total, baseline_total / (total + seconds["hidden"]))
            cells = [f"{value:.0f}" for value in parts] + [f"{value:.2f}x" for value in speedups]
            projected.append([f"{each['engine']}, {name}", *cells])
    return [
        f"Measured: a coding agent's {theirs['requests']} requests, which generate {theirs['generated']} "
        f"dictated tokens and reach a context of {theirs['context']}. Prose is reasoning and answers, and "
        "prefetching is prefill while the user types.",
        table(["", "Seconds", "Prefilled", "Prefetched", "Passes for prose", "Passes for calls"], measured),
        f"Projected from those passes, in seconds, for the 236B model on an M3 Ultra. {ACCEPTANCE:.0%} of the MTP "
        f"layer's drafts are right, and the user pauses for {USER_PAUSE} s before each message.",
        table(["", "Prefill", "Prose", "Calls", "Total", "Speed-up", "With no pauses"], projected),
    ]
