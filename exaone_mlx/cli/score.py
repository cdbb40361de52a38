"""exaone-mlx score"""

import argparse
import json
import math
import time

from ..errors import require
from ..support.textfile import name_of, read_text
from . import flags
from .display import note, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="UTF-8 text, scored with no chat template; - is standard input")
    add("--window", type=int, help="a longer text is scored in windows of this many tokens (default: the context)")
    add("--stride", type=int, help="how many new tokens each window scores (default: half of it)")
    add("--json", action="store_true", help="print one JSON object, with each token's log-probability")
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    flags.follow_rank_zero(args)
    # Blank lines around a text are how the file was saved, not part of it.
    text = read_text(args.file).rstrip().lstrip("\n")
    require(text, f"{name_of(args.file)} is empty")

    with flags.load_model(args) as llm:
        if llm.is_demo:
            note(flags.DEMO_NOTICE)
        started = time.perf_counter()
        with progress_bar("Scoring") as advance:
            score = llm.score(text, window=args.window, stride=args.stride, progress=advance)
        seconds = time.perf_counter() - started
        scored_bytes = sum(len(llm.tokenizer.bytes_of(token)) for token in score.tokens[1:])

    bits_per_byte = -score.logprob / math.log(2) / scored_bytes
    if args.json:
        print(json.dumps(vars(score) | {"bits_per_byte": bits_per_byte}))
    else:
        print(f"perplexity {score.perplexity:.4f} | {bits_per_byte:.4f} bits a byte | {len(score.tokens)} tokens")
    if len(score.tokens) > score.window:
        note(f"Scored in windows of {score.window} tokens, with a stride of {score.stride}.")
    note(f"{seconds:.2f} s, {len(score.tokens) / seconds:.0f} tokens/s")
