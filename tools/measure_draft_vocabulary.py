"""How often the drafter's shortlist lacks the model's likeliest token: python -m tools.measure_draft_vocabulary MODEL

No draft can be right there, so this bounds the acceptance that the shortlist costs. The model needs no MTP layer.
Its shortlist is the same share of its vocabulary as K-EXAONE's.
"""

import inspect
import re
import shlex
import sys
import tomllib
from dataclasses import dataclass
from importlib.resources import files

import mlx.core as mx

from exaone_mlx.chat.tokenizer import Tokenizer
from exaone_mlx.checkpoint.hub import download
from exaone_mlx.checkpoint.loader import StoredWeights, build_model, folder_layout
from exaone_mlx.engine.draft_head import DraftHead
from exaone_mlx.memory_plan import DRAFT_VOCABULARY
from exaone_mlx.model.cache import Cache
from exaone_mlx.model.runner import Runner
from exaone_mlx.model.spans import Span

SHARE = DRAFT_VOCABULARY / 153_600
MAX_TOKENS = 1300
TOKENS_A_PASS = 2  # as when drafts are being accepted


@dataclass(eq=False)
class Reply:
    tokens: list[int]


def texts() -> dict[str, str]:
    """The prose changes its subject at every answer, which is hard on a list that follows the subject."""
    bundled = tomllib.loads(files("exaone_mlx.quantize").joinpath("calibration.toml").read_text())
    answers = [conversation["answer"] for conversation in bundled["conversation"]]
    return {
        "Korean": "\n".join(text for text in answers if len(re.findall("[가-힣]", text)) > len(text) / 4),
        "English": "\n".join(text for text in answers if text.isascii() and "```" not in text),
        "code": inspect.getsource(shlex.shlex),
    }


def main(name: str) -> None:
    folder = download(name)
    tokenizer = Tokenizer(folder)
    model = build_model(folder.config, StoredWeights(folder_layout(folder), mx.float32))
    size = int(SHARE * folder.config.vocab_size)
    for kind, text in texts().items():
        tokens = tokenizer.encode(text)[:MAX_TOKENS]
        cache = Cache(model.cache_layout(), len(tokens))
        states = Runner(model).trunk(mx.array(tokens), [Span(cache.layers, 0, len(tokens))])
        likeliest = model.head(states).argmax(axis=-1).tolist()
        head, reply = DraftHead(model.head, size), Reply([])
        missed = 0
        for start in range(0, len(tokens), TOKENS_A_PASS):
            rows = slice(start, start + TOKENS_A_PASS)
            head.follow([reply])
            drafted = head(states[rows]).argmax(axis=-1).tolist()
            missed += sum(ours != full for ours, full in zip(drafted, likeliest[rows], strict=True))
            head.observe(reply, states, start)
            reply.tokens += tokens[rows]
        beyond = sum(token >= size and token not in tokens[:i] for i, token in enumerate(likeliest))
        print(f"{kind}, {len(tokens)} tokens: {missed / len(tokens):.1%} missed; by the lowest ids and those used,"
              f" {beyond / len(tokens):.1%}")  # fmt: skip


if __name__ == "__main__":
    main(sys.argv[1])
