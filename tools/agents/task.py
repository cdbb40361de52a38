"""The task: its files, what the model replies, and what must be true afterwards."""

import random
import struct
import zlib
from itertools import pairwise, takewhile
from pathlib import Path

from exaone_mlx.server.protocol import STATUS_LINES

from . import mcp_server
from .clients import Agent, call
from .scripted_server import Step, Turn

SUMMARY = "The greeting has been changed, and the tables have been read."
LAST_WORDS = "The task is done."
MIN_TURNS = 10
MIN_REUSE = 0.95
# Digits take a token each, and the agents assume about four characters a token. So they do not see the overflow coming.
TABLES = [f"table{i}.txt" for i in range(8)]
TABLES_THAT_OVERFLOW = 5
FOUND_TOOL = f"mcp__vault.{mcp_server.TOOL['name']}"
TOOL_SEARCH = [
    Step("search for a tool", call("tool_search", query="code word in the vault")),
    Step("call the tool that was found", call(FOUND_TOOL)),
]
TABLE_LINES, TABLE_COLUMNS = 100, 80


def write_files(folder: Path) -> None:
    (folder / "greeting.py").write_text('print("hello")\n')
    for name in ("walrus", "heron", "otter", "lynx", "ibis", "puffin"):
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
    not_json = '<tool_call>{"name": "oops", "arguments": {"path": "a" b"}}</tool_call>'
    unmeant = agent.read("puffin.txt")
    return [
        Step("read a file", agent.read("walrus.txt")),
        Step("read an image", agent.view("picture.png")),
        Step("read the program", "Now the program.\n" + agent.read("greeting.py")),
        Step("edit it", agent.edit("greeting.py", 'print("hello")', 'print("안녕")')),
        *(TOOL_SEARCH if agent.has_tool_search else []),
        Step("read another file", agent.read("heron.txt")),
        Step("a call that is only shown", f"Not this:\n```\n{unmeant}\n```\n" + agent.read("otter.txt")),
        Step("a silence", agent.read("lynx.txt"), silence),
        Step("read a missing file", agent.read("missing.txt")),
        Step("answer, with a broken call", f"The greeting is in Korean now.\n{not_json}\n{unmeant}"),
        Step("a second message", agent.read("ibis.txt")),
        Step("read a lot", "\n".join(map(agent.read, TABLES[: agent.tables_that_fit]))),
        Step("read too much", "\n".join(map(agent.read, TABLES[-TABLES_THAT_OVERFLOW:]))),
        Step("finish", LAST_WORDS),
    ]


def reuse(turns: list[Turn]) -> list[float]:
    """The share of each prompt that the next one found in the cache, up to the overflow.

    A tool that a search has found joins the list of tools, which opens the prompt, so that turn is not counted.
    """
    before = takewhile(lambda turn: turn.step not in ("overflow", "compaction"), turns)
    before = (turn for turn in before if turn.step != "title")
    pairs = [(earlier, later) for earlier, later in pairwise(before) if later.step != TOOL_SEARCH[-1].name]
    return [min(1, later.cached_tokens / earlier.prompt_tokens) for earlier, later in pairs]


def checks(agent: Agent, steps: list[Step], turns: list[Turn], output: str) -> dict[str, bool]:
    names = [turn.step for turn in turns]
    prompts = {turn.step: turn.prompt for turn in turns}
    history = prompts.get("read too much", "")
    scripted = [name for name in names if name not in ("overflow", "compaction", "title")]
    shares = reuse(turns)
    results = {
        "asked for each step once": scripted == [step.name for step in steps] and len(scripted) >= MIN_TURNS,
        "read a file": "The code word is walrus." in history,
        "read an image": "image" in history.partition("picture.png")[2].partition("Now the program.")[0],
        "edited a file": "안녕" in (agent.folder / "greeting.py").read_text(),
        "ran only the calls that were meant": "word is otter." in history and "word is puffin." not in history,
        "survived the silence": "The code word is lynx." in history,
        "overflowed, then compacted": "overflow" in names and "compaction" in names[names.index("overflow") :],
        "carried on from the summary": SUMMARY in prompts.get("finish", "") and LAST_WORDS in output,
        f"reused {MIN_REUSE:.0%} of each earlier prompt": len(shares) >= MIN_TURNS and min(shares) >= MIN_REUSE,
        "left its file of settings as it was": agent.has_same_settings,
    }
    if agent.has_tool_search:
        before_search, after_search = (prompts.get(step.name, "") for step in TOOL_SEARCH)
        results["found a tool by searching"] = FOUND_TOOL not in before_search and FOUND_TOOL in after_search
        results["called that tool"] = mcp_server.ANSWER in history
    if agent.flags_errors:
        results["told the model of a failed call"] = STATUS_LINES["failed"] in history
    return results
