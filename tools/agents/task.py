"""The task: its files, what the model replies, and what must be true afterwards."""

import random
import struct
import zlib
from itertools import pairwise, takewhile
from pathlib import Path

from .clients import Agent
from .scripted_server import Step, Turn

SUMMARY = "The greeting has been changed, and the tables have been read."
LAST_WORDS = "The task is done."
MIN_TURNS = 10
MIN_REUSE = 0.95
# Digits take a token each, and the agents assume about four characters a token. So they do not see the overflow coming.
TABLES = [f"table{i}.txt" for i in range(8)]
TABLES_THAT_OVERFLOW = 5
TABLE_LINES, TABLE_COLUMNS = 100, 80


def write_files(folder: Path) -> None:
    (folder / "greeting.py").write_text('print("hello")\n')
    for name in ("walrus", "heron", "otter", "lynx", "ibis"):
        (folder / f"{name}.txt").write_text(f"The code word is {name}.\n")
    (folder / "picture.png").write_bytes(_png(side=16))
    rng = random.Random(0)
    for name in TABLES:
        lines = ("".join(rng.choices("0123456789", k=TABLE_COLUMNS)) for _ in range(TABLE_LINES))
        (folder / name).write_text("\n".join(lines))


def _png(side: int) -> bytes:
    """A black square, in 8-bit grey."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    rows = zlib.compress(bytes(side * (1 + side)))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def script(agent: Agent, silence: float) -> list[Step]:
    without_last_brace = agent.read("heron.txt").replace("}}</tool_call>", "}</tool_call>")
    not_json = '<tool_call>{"name": "oops", "arguments": {"path": "a" b"}}</tool_call>'
    return [
        Step("read a file", agent.read("walrus.txt")),
        Step("read an image", agent.view("picture.png")),
        Step("read the program", "Now the program.\n" + agent.read("greeting.py")),
        Step("edit it", agent.edit("greeting.py", 'print("hello")', 'print("안녕")')),
        Step("a call without its last brace", without_last_brace),
        Step("a broken call, then a good one", not_json + "\n" + agent.read("otter.txt")),
        Step("a silence", agent.read("lynx.txt"), silence),
        Step("read a missing file", agent.read("missing.txt")),
        Step("answer", "The greeting is in Korean now."),
        Step("a second message", agent.read("ibis.txt")),
        Step("read a lot", "\n".join(map(agent.read, TABLES[: agent.tables_that_fit]))),
        Step("read too much", "\n".join(map(agent.read, TABLES[-TABLES_THAT_OVERFLOW:]))),
        Step("finish", LAST_WORDS),
    ]


def reuse(turns: list[Turn]) -> list[float]:
    """The share of each prompt that the next one found in the cache, up to the overflow."""
    before = takewhile(lambda turn: turn.step not in ("overflow", "compaction"), turns)
    return [min(1, later.cached_tokens / earlier.prompt_tokens) for earlier, later in pairwise(before)]


def checks(folder: Path, steps: list[Step], turns: list[Turn], output: str) -> dict[str, bool]:
    names = [turn.step for turn in turns]
    prompts = {turn.step: turn.prompt for turn in turns}
    history = prompts.get("read too much", "")
    scripted = [name for name in names if name not in ("overflow", "compaction")]
    shares = reuse(turns)
    return {
        "asked for each step once": scripted == [step.name for step in steps] and len(scripted) >= MIN_TURNS,
        "read a file": "The code word is walrus." in history,
        "read an image": "image" in history.partition("picture.png")[2].partition("Now the program.")[0],
        "edited a file": "안녕" in (folder / "greeting.py").read_text(),
        "survived malformed calls": "The code word is heron." in history and "The code word is otter." in history,
        "survived the silence": "The code word is lynx." in history,
        "overflowed, then compacted": "overflow" in names and "compaction" in names[names.index("overflow") :],
        "carried on from the summary": SUMMARY in prompts.get("finish", "") and LAST_WORDS in output,
        f"reused {MIN_REUSE:.0%} of each earlier prompt": len(shares) >= MIN_TURNS and min(shares) >= MIN_REUSE,
    }
