"""Times `exaone-mlx batch` beside `generate_batch`, and the chat's Markdown on short and long replies.

python -m tools.measure.command_line batch [--model M] [--lines 16 1000] [--repeats 3]
python -m tools.measure.command_line markdown
"""

import argparse
import io
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from exaone_mlx.cli.chat.drawing import LiveMarkdown
from exaone_mlx.support.folders import WITHOUT_SAVED_SETTINGS

GENERATE_BATCH = """
import json, sys
from exaone_mlx import load

source, target, model = sys.argv[1:]
with load(model or None, read_ahead=False) as llm:
    results = llm.generate_batch([json.loads(line)["messages"] for line in open(source)], temperature=0, max_tokens=32)
with open(target, "w") as file:
    file.writelines(json.dumps(result.as_dict()) + "\\n" for result in results)
"""
TOKEN_CHARACTERS = 4
TOKENS_PER_REDRAW = 3  # at 45 tokens a second
# What opens a reply, and what it then repeats.
REPLIES = {
    "prose": ("", "Some **bold** words, `code` and 한국어 문장. " * 8 + "\n\n- An item\n- Another\n\n"),
    "one line": ("", "word **after** word "),
    "code": ("```python\n", 'def f(x):\n    """Doubles it."""\n    return x * 2\n\n'),
    "table": ("| a | b |\n|---|---|\n", "| some **words** here | 123456 |\n"),
}


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_memory: int


def run(command: list[str]) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *command], stderr=subprocess.DEVNULL, env=os.environ | WITHOUT_SAVED_SETTINGS
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)


def measure_batch(model: str, lines: int, repeats: int, folder: Path) -> None:
    source, ours, theirs = (folder / name for name in ("in.jsonl", "batch.jsonl", "python.jsonl"))
    rng = random.Random(0)
    with open(source, "w") as file:
        for _ in range(lines):
            question = f"Which one is bigger, {rng.randrange(1000) / 10} vs {rng.randrange(10000) / 100}?"
            print(json.dumps({"messages": [{"role": "user", "content": question}]}), file=file)
    batch = ["-m", "exaone_mlx", "batch", str(source), "-o", str(ours), "--temp", "0", "-m", "32"]
    if model:
        batch += ["--model", model]
    pairs = []
    for _ in range(repeats):
        ours.unlink(missing_ok=True)
        pairs.append((run(batch), run(["-c", GENERATE_BATCH, str(source), str(theirs), model])))
    for name in Cost._fields:
        ratios = sorted(getattr(cost, name) / getattr(baseline, name) for cost, baseline in pairs)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{lines} lines, {name}: {statistics.median(ratios):.3f}x generate_batch ({spread})")


def measure_markdown(name: str, tokens: int) -> None:
    opening, unit = REPLIES[name]
    text = (opening + unit * tokens)[: tokens * TOKEN_CHARACTERS]
    answer = LiveMarkdown(Console(file=io.StringIO(), width=100, height=40, force_terminal=True))
    started = time.process_time()
    for token in range(tokens):
        answer.write(text[token * TOKEN_CHARACTERS : (token + 1) * TOKEN_CHARACTERS])
        if answer._live and token % TOKENS_PER_REDRAW == 0:
            answer._live.refresh()
    answer.finish()
    print(f"{name}, {tokens} tokens: {1000 * (time.process_time() - started) / tokens:.2f} ms a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["batch", "markdown"])
    parser.add_argument("--model", default="")
    parser.add_argument("--lines", type=int, nargs="+", default=[16, 300])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.what == "markdown":
        for name in REPLIES:
            for tokens in (1000, 16_000):
                measure_markdown(name, tokens)
        return
    with tempfile.TemporaryDirectory() as folder:
        for lines in args.lines:
            measure_batch(args.model, lines, args.repeats, Path(folder))


if __name__ == "__main__":
    main()
