"""Tokens a pass by copying alone, on real edits as a coding agent writes them.

    python -m tools.measure.copying MODEL GIT_REPOSITORY [--edits 60]

MODEL only lends its tokenizer. Each edit is one hunk of a recent commit: a tool gives the file with line numbers,
and the reply has the hunk's old and new text. The product's drafter drafts, and the reply verifies.
"""

import argparse
import difflib
import json
import subprocess
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from exaone_mlx.chat.tokenizer import Tokenizer
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.engine.request import MAX_DRAFTS, Quotable, Request
from exaone_mlx.engine.sequence import Sequence
from exaone_mlx.engine.speculate.copying import CopyDrafter
from exaone_mlx.engine.speculate.costs import Prices
from exaone_mlx.support.units import table

SOURCE_FILES = ("*.py", "*.js", "*.ts", "*.go", "*.rs", "*.c")
CONTEXT_LINES = 3  # around a change, as agents give them to make `old_string` unique
MAX_FILE_LINES = 2000
ROW_COSTS = (0.3, 0.2)  # in plain steps


class Edit(NamedTuple):
    file: str
    old: str
    new: str


def edits_of(repository: Path) -> Iterator[Edit]:
    """The first hunk of the first modified source file of each commit, newest first."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", repository, *arguments], text=True, errors="replace")

    log = git("log", "--no-merges", "--diff-filter=M", "--name-only", "--format=%x00%H", "--", *SOURCE_FILES)
    for entry in log.split("\0")[1:]:
        commit, path = entry.split()[:2]
        before, after = (git("show", f"{name}:{path}").splitlines(keepends=True) for name in (f"{commit}^", commit))
        hunk = next(difflib.SequenceMatcher(None, before, after).get_grouped_opcodes(CONTEXT_LINES), None)
        if hunk and len(before) <= MAX_FILE_LINES:
            (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
            yield Edit("".join(before), "".join(before[old_start:old_end]), "".join(after[new_start:new_end]))


def replay(drafter: CopyDrafter, request: Request, reply: list[int], row_cost: float) -> list[int]:
    """How many drafts each pass verifies."""
    sequence, drafts = Sequence(0, request, print), []
    while sequence.generated < len(reply):
        remaining = reply[sequence.generated :]
        draft = drafter.plan(sequence, min(MAX_DRAFTS, len(remaining) - 1), Prices(row_cost, drafter=0)).known
        accepted = next((i for i, token in enumerate(draft) if token != remaining[i]), len(draft))
        work = SimpleNamespace(sequence=sequence, end=len(sequence.tokens))
        sequence.tokens += remaining[: accepted + 1]
        drafter.learn(work, remaining[: accepted + 1])
        drafts.append(len(draft))
    return drafts


def measure(tokenizer: Tokenizer, edits: list[Edit], row_cost: float, sees_documents: bool) -> list[str]:
    drafter, tokens, drafts = CopyDrafter(tokenizer.encode_text), 0, []
    for edit in edits:
        numbered = "".join(f"{number:6}\t{line}" for number, line in enumerate(edit.file.splitlines(keepends=True), 1))
        reply = tokenizer.encode_text(json.dumps({"old_string": edit.old, "new_string": edit.new}, ensure_ascii=False))
        quotable = Quotable([numbered], as_json=True) if sees_documents else Quotable()
        request = Request(tokenizer.encode_text(numbered), len(reply), quotable=quotable)
        drafts += replay(drafter, request, reply, row_cost)
        tokens += len(reply)
    return [f"{tokens / len(drafts):.2f}", f"{tokens / (len(drafts) + row_cost * sum(drafts)):.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--edits", type=int, default=60)
    args = parser.parse_args()
    tokenizer, edits = Tokenizer(Folder(args.model)), list(islice(edits_of(args.repository), args.edits))
    rows = [
        [searched, str(row_cost), *measure(tokenizer, edits, row_cost, sees_documents)]
        for searched, sees_documents in (("the prompt alone", False), ("also the file as it is quoted", True))
        for row_cost in ROW_COSTS
    ]
    print(table([f"{len(edits)} edits, searching", "A row's cost", "Tokens a pass", "Over plain decoding"], rows))


if __name__ == "__main__":
    main()
