"""What `bench` times. A workload is one row of its table: a case of ours, and a baseline to compare it with."""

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
MTP_VARIANTS: dict[str, Json] = {
    "full, RoPE": {"mtp_window": 0},
    "window 128, RoPE": {"mtp_window": 128},
    "full, no RoPE": {"mtp_window": 0, "mtp_rope": False},
}


@dataclass(frozen=True)
class Case:
    """One engine on one model. Prompts are text, token ids or messages."""

    engine: str
    model: str
    prompts: list[Any]
    max_tokens: int
    depth: Depth = 0
    interface: str = "Python"  # or "HTTP", or "command"
    settings: Json = field(default_factory=dict)
    other_replies: int = 0  # that are being generated meanwhile
    thinking: bool | None = None  # None leaves it to the chat template
    adapter_path: str | None = None
    drafter: str | None = None  # mlx-lm has no use for it


@dataclass(frozen=True)
class Workload:
    name: str
    case: Case
    baseline: Case | None
    metric: str = "decode"
    target: float | None = None  # the least ratio to the baseline


def _against_mlx_lm(
    name: str, case: Case, metric: str = "decode", target: float | None = None, model: str = ""
) -> Workload:
    """mlx-lm runs `model`, if that is given. Variants that differ only in their MTP layer then share one baseline."""
    baseline = replace(case, engine=THEIRS, model=model or case.model, depth=0, settings={})
    return Workload(name, case, baseline, metric, target)


def without_mlx_lm(workload: Workload) -> Workload:
    if workload.baseline and workload.baseline.engine == THEIRS:
        return replace(workload, baseline=None, target=None)
    return workload


def _commands(case: Case) -> list[Workload]:
    command = replace(case, interface="command")
    return [
        _against_mlx_lm("command, start to first token", replace(command, max_tokens=1), "first_token", 1.0),
        _against_mlx_lm("command, start to end", command, "throughput", 1.0),
    ]


def _long_prompt(model: str) -> Workload:
    rng = random.Random(0)
    alone = Case(OURS, model, [[rng.randrange(200, 2000) for _ in range(LONG_PROMPT)]], 1, "auto")
    return Workload("20K prompt beside 4 streams", replace(alone, other_replies=4), alone, "first_token", target=1 / 3)


def _text(words: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def quantized(tokens: int, seed: int, targets: bool) -> list[Workload]:
    """The scale model as users run the real one. Prompts are short, since a CPU is slow at these formats.

    The `targets` are for a GPU at the real width.
    """
    rng = random.Random(seed)
    plain = Case(OURS, f"0.6{QUANTIZED}", [_text(8, rng)], tokens)
    batch = replace(plain, prompts=[_text(words, rng) for words in range(1, 9)], max_tokens=tokens // 6, depth="auto")

    def row(name: str, case: Case, metric: str = "decode", target: float | None = None) -> Workload:
        return _against_mlx_lm(f"quantized, {name}", case, metric, target if targets else None, plain.model)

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

    plain = Case(OURS, "0.6", [_text(140, rng)], tokens)
    # The reply counts upwards, so it repeats such a passage, except where one token in fifty was changed.
    first = rng.randrange(200, 4000)
    passage = list(range(first, first + tokens + 8))
    edited = [ids(1)[0] if i % 50 == 49 else token for i, token in enumerate(passage)]
    ragged = [_text(words, rng) for words in (20, 45, 70, 100, 130, 150, 170, 200)]
    batch = Case(OURS, "0.6", ragged, tokens // 3, "auto")
    poor_drafts = replace(plain, model="0.2")
    four_bit = Case(OURS, "4-bit", [_text(16, rng)], tokens)

    def drafting(variant: str, depth: Depth, target: float | None = None) -> Workload:
        name = f"{'auto' if depth == 'auto' else f'depth {depth}'}, acceptance {variant}"
        return _against_mlx_lm(name, replace(plain, model=variant, depth=depth), target=target, model="0.6")

    def copying(name: str, source: list[int]) -> Workload:
        return _against_mlx_lm(name, Case(OURS, "copy", [source + source[:4]], tokens, "auto"), target=2.0)

    return [
        _against_mlx_lm("plain decoding", plain, target=1.10),
        _against_mlx_lm("time to first token", plain, "first_token", 1.0),
        *_commands(replace(plain, prompts=[_text(16, rng)], depth="auto")),
        drafting("0.6", 1),
        drafting("0.6", "auto", 1.2),
        drafting("0.8", 1),
        drafting("0.8", "auto", 1.4),
        copying("auto, copying", passage),
        copying("auto, copying with edits", edited),
        Workload("auto, acceptance 0.2", replace(poor_drafts, depth="auto"), poor_drafts, target=0.97),
        Workload("auto, 4-bit", replace(four_bit, depth="auto"), four_bit, target=0.97),
        _against_mlx_lm("prefill, 2048 tokens", Case(OURS, "0.6", [ids(2048)], 1, "auto"), "prefill", 1.05),
        _against_mlx_lm("batch of 8", batch, target=1.10),
        Workload("HTTP, one stream", replace(plain, interface="HTTP"), plain, target=0.97),
        _against_mlx_lm("HTTP, 8 clients", replace(batch, interface="HTTP"), "throughput", 1.1),
        _long_prompt(DEMO_VARIANT),  # a CPU would take many minutes on the scale model
    ]


def real(model: str, tokens: int, mtp_variants: bool, context_length: int) -> list[Workload]:
    """Real prompts, for a model that the user names."""
    code = inspect.getsource(textwrap.dedent) + inspect.getsource(textwrap.indent)
    questions = {
        "chat": "What should I know before I adopt a cat? Give practical advice.",
        "reasoning": "How many positive integers below 1000 are divisible by 3 or 7, but not by both?",
        "code editing": f"Rename `text` to `source`, and print the whole code again.\n\n```python\n{code}```",
        "Korean": "제주도로 사흘 동안 가족 여행을 가려고 합니다. 일정을 짜 주세요.",
    }
    cases = {
        name: Case(OURS, model, [[{"role": "user", "content": text}]], tokens, "auto")
        for name, text in questions.items()
    }
    document = [{"role": "user", "content": f"Summarise this.\n\n{inspect.getsource(textwrap)[:7000]}"}]
    prompts = [case.prompts[0] for case in cases.values()]
    batch = prompts + [[{"role": "system", "content": "Answer briefly."}, *prompt] for prompt in prompts]
    workloads = [
        _against_mlx_lm("plain decoding", replace(cases["chat"], depth=0)),
        _against_mlx_lm("time to first token", replace(cases["chat"], depth=0), "first_token"),
        *_commands(cases["chat"]),
        *(_against_mlx_lm(f"auto, {name}", case) for name, case in cases.items()),
        _against_mlx_lm("prefill", Case(OURS, model, [document], 1, "auto"), "prefill"),
        _against_mlx_lm("batch of 8", Case(OURS, model, batch, tokens // 3, "auto"), "throughput"),
    ]
    for mode, thinking in (("on", True), ("off", False)):
        case = Case(OURS, model, prompts, tokens, 3, thinking=thinking)
        workloads.append(Workload(f"acceptance at depth 3, thinking {mode}", case, None))
    for name in ("chat", "code editing"):
        workloads += [
            _against_mlx_lm(f"depth {depth}, {name}", replace(cases[name], depth=depth)) for depth in range(4)
        ]
    if context_length > LONG_PROMPT:
        workloads.append(_long_prompt(model))
    if mtp_variants:
        for name, settings in MTP_VARIANTS.items():
            case = Case(OURS, model, prompts, tokens, 3, settings=settings)
            workloads.append(Workload(f"depth 3, MTP {name}", case, None))
    return workloads
