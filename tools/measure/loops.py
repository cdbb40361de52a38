"""The loop detector on real text, which it should leave alone, and its CPU time for a token.

    python -m tools.measure.loops MODEL FILE...

MODEL only lends its tokenizer. Each file is taken as one reply's reasoning, and may be gzipped.
"""

import argparse
import gzip
import time
from pathlib import Path

from exaone_mlx.chat.options import DEFAULT_MAX_TOKENS
from exaone_mlx.chat.tokenizer import Tokenizer
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.engine.loops import LoopDetector

PAGE_CHARACTERS = 3000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    tokenizer = Tokenizer(Folder(args.model))

    characters = tokens = loops = 0
    seconds = 0.0
    for path in args.files:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        reasoning = tokenizer.encode_text(data[: 4 * DEFAULT_MAX_TOKENS].decode(errors="replace"))
        detector, started = LoopDetector(), time.process_time()
        verdicts = list(map(detector.completes_loop, reasoning))
        seconds += time.process_time() - started
        characters += len(tokenizer.decode(reasoning))
        tokens += len(reasoning)
        if any(verdicts):
            loops += 1
            print(f"{path}: a loop of {tokenizer.decode(reasoning[: verdicts.index(True)][-60:])!r}")
    pages = characters // PAGE_CHARACTERS
    print(f"{loops} loops in {len(args.files)} files, {pages} pages and {tokens} tokens")
    print(f"{1e6 * seconds / tokens:.2f} microseconds a token")


if __name__ == "__main__":
    main()
