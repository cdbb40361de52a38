"""The flags of mlx_lm.generate, mlx_lm.chat and mlx_lm.server that have no counterpart here.

Every command that loads a model takes them all. Each either has no effect, or is refused with what to use.
"""

import argparse
import logging
from typing import Any, NamedTuple

from ..errors import InputError

log = logging.getLogger(__name__)

NEEDLESS = ("prompt-concurrency", "prompt-cache-size", "kv-group-size", "quantized-kv-start", "xtc-threshold")
NEEDLESS_SWITCHES = ("trust-remote-code", "use-default-chat-template", "pipeline")


class Unsupported(NamedTuple):
    advice: str
    off: str | float = ""  # the value that asks for nothing, and so is accepted
    nargs: str | None = None


UNSUPPORTED = {
    "draft-model": Unsupported("the model's own MTP layer drafts, or the one that --drafter names"),
    "chat-template": Unsupported("save the template as chat_template.jinja in the model's folder"),
    "prompt-cache-file": Unsupported("use --prompt-cache-dir, which keeps every prompt that has been read"),
    "max-kv-size": Unsupported("the context is never dropped, so bound its memory with --memory-limit or --kv-bits"),
    "extra-eos-token": Unsupported("the checkpoint's end tokens already apply; for other text use --stop", nargs="+"),
    "image": Unsupported("this model reads only text, so give a document with --prompt-file", nargs="+"),
    "xtc-probability": Unsupported("for more varied text, raise --temp and set --min-p", off=0.0),
    "min-tokens-to-keep": Unsupported("--min-p keeps one token at least; lower it to keep more", off=1),
}


class Ignore(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        log.warning("mlx-lm's %s has no effect here.", flag)


class Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        unsupported: Unsupported = self.const
        if value != unsupported.off:
            raise InputError(f"mlx-lm's {flag} is not supported; {unsupported.advice}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Parsing may then raise an `InputError`."""
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
    for name in NEEDLESS:
        parser.add_argument(f"--{name}", action=Ignore, **hidden)
    for name in NEEDLESS_SWITCHES:
        parser.add_argument(f"--{name}", action=Ignore, nargs=0, **hidden)
    parser.add_argument("--quantize-activations", "-qa", action=Ignore, nargs=0, **hidden)
    for name, flag in UNSUPPORTED.items():
        parser.add_argument(f"--{name}", action=Refuse, const=flag, type=type(flag.off), nargs=flag.nargs, **hidden)
