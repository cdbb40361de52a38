"""What is timed."""

import inspect
import random
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..config import Json
from .scale import QUANTIZED

Depth = int | Literal["auto"]
LONG_PROMPT = 20_000
DEMO_VARIANT = "demo"
OURS, THEIRS = "exaone-mlx", "mlx-lm"
WORDS = ["river", "stone", "morning", "keeps", "the", "silver", "window", "and", "follows", "garden"]


@dataclass(frozen=True)
class Run:
    """One engine on one model. Prompts are text, token ids or messages."""

    engine: str
    model: str
    prompts: list[Any]
    max_tokens: int
    depth: Depth = 0
    interface: str = "Python"  # or "HTTP", or "command"
    settings: Json = field(default_factory=dict)
    streams: int = 0  # other replies that are being generated meanwhile
    adapter_path: str | None = None
    thinking: bool | None = None  # None leaves it to the chat template


@dataclass(frozen=True)
class Workload:
    name: str
    run: Run
    baseline: Run | None
    metric: str = "decode"
    target: float | None = None  # the least ratio to the baseline


def _against_mlx_lm(
    name: str, run: Run, metric: str = "decode", target: float | None = None, model: str = ""
) -> Workload:
    return Workload(
        name, run, replace(run, engine=THEIRS, model=model or run.model, depth=0, settings={}), metric, target
    )


def _commands(run: Run) -> list[Workload]:
    command = replace(run, interface="command")
    return [
        _against_mlx_lm("command, start to first token", replace(command, max_tokens=1), "first_token", 1.0),
        _against_mlx_lm("command, start to end", command, "throughput", 1.0),
    ]


def _long_prompt(model: str) -> Workload:
    rng = random.Random(0)
    alone = Run(OURS, model, [[rng.randrange(200, 2000) for _ in range(LONG_PROMPT)]], 1, "auto")
    return Workload("20K prompt beside 4 streams", replace(alone, streams=4), alone, "first_token", target=1 / 3)


def _text(words: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def quantized(tokens: int, seed: int, targets: bool) -> list[Workload]:
    """The scale model as users run the real one. Prompts are short, since a CPU is slow at these formats.

    The `targets` are for a GPU at the real width.
    """
    rng = random.Random(seed)
    plain = Run(OURS, f"0.6{QUANTIZED}", [_text(8, rng)], tokens)
    batch = replace(plain, prompts=[_text(words, rng) for words in range(1, 9)], max_tokens=tokens // 6, depth="auto")

    def row(name: str, run: Run, metric: str = "decode", target: float | None = None) -> Workload:
        return _against_mlx_lm(f"quantized, {name}", run, metric, target if targets else None, plain.model)

    return [
        row("plain", plain, target=1.5),
        row("auto at 0.6", replace(plain, depth="auto")),
        row("auto at 0.8", replace(plain, model=f"0.8{QUANTIZED}", depth="auto"), target=2.0),
        row("first token", plain, "first_token"),
        row("8 at once", batch),
    ]


def synthetic(tokens: int, seed: int) -> list[Workload]:
    """Variants of the float32 scale model, whose costs on a CPU are in roughly a Mac's proportions."""
    rng = random.Random(seed)

    def ids(count: int) -> list[int]:
        return [rng.randrange(200, 9000) for _ in range(count)]

    def text(words: int) -> str:
        return _text(words, rng)

    plain = Run(OURS, "0.6", [text(140)], tokens)
    # The reply counts upwards, so it repeats such a passage, except where one token in fifty was changed.
    first = rng.randrange(200, 4000)
    passage = list(range(first, first + tokens + 8))
    edited = [ids(1)[0] if i % 50 == 49 else token for i, token in enumerate(passage)]
    ragged = [text(words) for words in (20, 45, 70, 100, 130, 150, 170, 200)]
    four_bit = Run(OURS, "4-bit", [text(16)], tokens)

    def drafting(variant: str, depth: Depth, target: float | None = None) -> Workload:
        name = f"{'auto' if depth == 'auto' else f'depth {depth}'}, acceptance {variant}"
        return _against_mlx_lm(name, replace(plain, model=variant, depth=depth), target=target, model="0.6")

    def copying(name: str, source: list[int]) -> Workload:
        return _against_mlx_lm(name, Run(OURS, "copy", [source + source[:4]], tokens, "auto"), target=2.0)

    return [
        _against_mlx_lm("plain decoding", plain, target=1.10),
        _against_mlx_lm("time to first token", plain, "first_token", 1.0),
        *_commands(replace(plain, prompts=[text(16)], depth="auto")),
        drafting("0.6", 1),
        drafting("0.6", "auto", 1.2),
        drafting("0.8", 1),
        drafting("0.8", "auto", 1.4),
        copying("auto, copying", passage),
        copying("auto, copying with edits", edited),
        Workload(
            "auto, acceptance 0.2", replace(plain, model="0.2", depth="auto"), replace(plain, model="0.2"), target=0.97
        ),
        Workload("auto, 4-bit", replace(four_bit, depth="auto"), four_bit, target=0.97),
        _against_mlx_lm("prefill, 2048 tokens", Run(OURS, "0.6", [ids(2048)], 1, "auto"), "prefill", 1.05),
        _against_mlx_lm("batch of 8", Run(OURS, "0.6", ragged, tokens // 3, "auto"), target=1.10),
        Workload("HTTP, one stream", replace(plain, interface="HTTP"), plain, target=0.97),
        _against_mlx_lm(
            "HTTP, 8 clients", Run(OURS, "0.6", ragged, tokens // 3, "auto", interface="HTTP"), "throughput", 1.1
        ),
        _long_prompt(DEMO_VARIANT),  # a CPU would take many minutes on the scale model
    ]


def real(model: str, tokens: int, mtp_variants: bool, context_length: int) -> list[Workload]:
    code = inspect.getsource(textwrap.dedent) + inspect.getsource(textwrap.indent)
    questions = {
        "chat": "What should I know before I adopt a cat? Give practical advice.",
        "reasoning": "How many positive integers below 1000 are divisible by 3 or 7, but not by both?",
        "code editing": f"Rename `text` to `source`, and print the whole code again.\n\n```python\n{code}```",
        "Korean": "제주도로 사흘 동안 가족 여행을 가려고 합니다. 일정을 짜 주세요.",
    }
    runs = {
        name: Run(OURS, model, [[{"role": "user", "content": text}]], tokens, "auto")
        for name, text in questions.items()
    }
    document = [{"role": "user", "content": f"Summarise this.\n\n{inspect.getsource(textwrap)[:7000]}"}]
    prompts = [run.prompts[0] for run in runs.values()]
    batch = prompts + [[{"role": "system", "content": "Answer briefly."}, *prompt] for prompt in prompts]
    workloads = [
        _against_mlx_lm("plain decoding", replace(runs["chat"], depth=0)),
        _against_mlx_lm("time to first token", replace(runs["chat"], depth=0), "first_token"),
        *_commands(runs["chat"]),
        *(_against_mlx_lm(f"auto, {name}", run) for name, run in runs.items()),
        _against_mlx_lm("prefill", Run(OURS, model, [document], 1, "auto"), "prefill"),
        _against_mlx_lm("batch of 8", Run(OURS, model, batch, tokens // 3, "auto"), "throughput"),
    ]
    for mode, thinking in (("on", True), ("off", False)):
        run = Run(OURS, model, prompts, tokens, 3, thinking=thinking)
        workloads.append(Workload(f"acceptance at depth 3, thinking {mode}", run, None))
    for name in ("chat", "code editing"):
        workloads += [_against_mlx_lm(f"depth {depth}, {name}", replace(runs[name], depth=depth)) for depth in range(4)]
    if context_length > LONG_PROMPT:
        workloads.append(_long_prompt(model))
    variants: dict[str, Json] = {
        "full, RoPE": {"mtp_window": 0},
        "window 128, RoPE": {"mtp_window": 128},
        "full, no RoPE": {"mtp_window": 0, "mtp_rope": False},
    }
    for name, settings in variants.items() if mtp_variants else ():
        workloads.append(
            Workload(f"depth 3, MTP {name}", Run(OURS, model, prompts, tokens, 3, settings=settings), None)
        )
    return workloads
