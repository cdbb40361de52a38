"""Tokens a pass by copying alone, on real edits as a coding agent writes them.

    python -m tools.measure.copying MODEL GIT_REPOSITORY [--edits 60]

MODEL only lends its tokenizer. Each edit is one hunk of a recent commit: a tool gives the file with line numbers,
and the reply has the hunk's old and new text. The product's drafter drafts, and the reply verifies.
"""

import argparse
import json
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

from exaone_mlx.bench.agent_task import Change, changes_in, numbered
from exaone_mlx.chat.tokenizer import Tokenizer
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.engine.request import MAX_DRAFTS, Quotable, Request
from exaone_mlx.engine.sequence import Sequence
from exaone_mlx.engine.speculate.copying import CopyDrafter
from exaone_mlx.engine.speculate.costs import Prices
from exaone_mlx.support.units import table

ROW_COSTS = (0.3, 0.2)  # in plain steps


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


def measure(tokenizer: Tokenizer, changes: list[Change], row_cost: float, sees_documents: bool) -> list[str]:
    drafter, tokens, drafts = CopyDrafter(tokenizer.encode_text), 0, []
    for change in changes:
        file, edit = numbered(change.lines), change.edits[0]
        reply = tokenizer.encode_text(json.dumps({"old_string": edit.old, "new_string": edit.new}, ensure_ascii=False))
        quotable = Quotable([file], as_json=True) if sees_documents else Quotable()
        request = Request(tokenizer.encode_text(file), len(reply), quotable=quotable)
        drafts += replay(drafter, request, reply, row_cost)
        tokens += len(reply)
    return [f"{tokens / len(drafts):.2f}", f"{tokens / (len(drafts) + row_cost * sum(drafts)):.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--edits", type=int, default=60)
    args = parser.parse_args()
    tokenizer, changes = Tokenizer(Folder(args.model)), list(islice(changes_in(args.repository), args.edits))
    rows = [
        [searched, str(row_cost), *measure(tokenizer, changes, row_cost, sees_documents)]
        for searched, sees_documents in (("the prompt alone", False), ("also the file as it is quoted", True))
        for row_cost in ROW_COSTS
    ]
    print(table([f"{len(changes)} edits, searching", "A row's cost", "Tokens a pass", "Over plain decoding"], rows))


if __name__ == "__main__":
    main()
