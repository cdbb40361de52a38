"""Flags that several commands share."""

import argparse
import json
import logging
from dataclasses import fields
from typing import Any, NamedTuple, get_args

from ..chat.options import OPTIONS, Option
from ..config import Json
from ..errors import InputError
from ..llm import LLM, load
from ..settings import Settings
from ..support.process import launched_rank
from ..support.textfile import read_text

log = logging.getLogger(__name__)
DEMO_NOTICE = "Using the bundled demo model, a toy that knows a few tricks. Give --model for the real K-EXAONE."
NO_TOKEN_LIMIT = 2**31 - 1  # more than any context, which then sets the limit

NEEDLESS = ("prompt-concurrency", "prompt-cache-size", "kv-group-size", "quantized-kv-start", "xtc-threshold")
NEEDLESS_SWITCHES = ("trust-remote-code", "use-default-chat-template", "pipeline")


def json_object(text: str) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def json_or_file(value: str) -> Any:
    inline = value.lstrip().startswith(("{", "["))
    try:
        return json.loads(value if inline else read_text(value))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{'the argument' if inline else value} is not valid JSON: {error}") from None


def draft_depth(text: str) -> int | str:
    return text if text == "auto" else int(text)


def token_limit(text: str) -> int:
    """-1 is no limit, as in mlx-lm."""
    limit = int(text)
    return NO_TOKEN_LIMIT if limit == -1 else limit


def true_or_false(text: str) -> bool:
    return text.lower() not in ("false", "f")  # mlx-lm's rule


def unicode_text(text: str) -> str:
    """In the C locale, Python hands over each byte of a Korean argument as a surrogate."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def add_verbose_flag(parser: argparse.ArgumentParser, hides: str) -> None:
    parser.add_argument(
        "--verbose",
        type=true_or_false,
        nargs="?",
        const=True,
        default=True,
        metavar="BOOL",
        help=f"False hides {hides}",
    )


def add_concurrency_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--decode-concurrency", type=int, help="the most replies generated at once (default: 16)")


def stream_choice(text: str) -> bool | str:
    choices: dict[str, bool | str] = {"auto": "auto", "on": True, "true": True, "off": False, "false": False}
    if text.lower() not in choices:
        raise argparse.ArgumentTypeError(f"expected auto, on or off, not {text!r}")
    return choices[text.lower()]


def add_revision_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit of that id; main updates it (default: as cached)")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", help="a folder or a Hugging Face id (default: the bundled toy model)")
    add_revision_flag(group)
    add("--drafter", metavar="SOURCE", help="a drafter file, a folder or a Hugging Face id to take the MTP layer from")
    add("--adapter-path", metavar="PATH", help="a LoRA adapter: the folder of mlx_lm.lora, or a checkpoint in it")
    add("--dtype", help="float32, bfloat16 or float16 (default: as stored)")
    add("--kv-bits", type=int, choices=[4, 8], help="quantize the global layers' keys and values")
    add("--prefill-step-size", type=int, help="the most prompt tokens read in one pass (default: 2048)")
    add("--memory-limit", metavar="SIZE", help="for weights and caches (default: what the GPU may wire)")
    add("--prompt-cache-bytes", metavar="SIZE", help="memory for prompts already read (default: 16GB, if free)")
    add("--prompt-cache-dir", metavar="DIR", help="also keep them in this folder, across restarts")
    add("--prompt-cache-dir-bytes", metavar="SIZE", help="the most that the folder holds (default: 32GB)")
    add("--kernels", choices=["auto", "off"], help="off uses only stock MLX operations (default: auto)")
    add(
        "--stream-experts",
        nargs="?",
        const=True,
        type=stream_choice,
        metavar="auto|on|off",
        help="leave experts on the disk, and read them as needed (default: auto, if the model does not fit)",
    )
    add("--mtp-window", type=int, help="the MTP layer's attention span; 0 is all (default: as in config.json)")
    add("--no-mtp-rope", dest="mtp_rope", action="store_false", help="run the MTP layer without RoPE")
    add_arguments(parser)


# How a flag's text is read, where the option's type does not say.
SPELLINGS: dict[str, Json] = {
    "max_tokens": {"type": token_limit},
    "num_draft_tokens": {"type": draft_depth},
    "thinking": {"action": "store_false", "default": None},
    "template_args": {"type": json_object, "metavar": "JSON"},
    "stop": {"action": "extend", "nargs": "+", "metavar": "TEXT"},
    "choice": {"action": "extend", "nargs": "+", "metavar": "TEXT"},
    "json_schema": {"metavar": "JSON"},
    "tools": {"metavar": "JSON"},
}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """The options that can also be a server's defaults."""
    group = parser.add_argument_group("sampling", "Defaults come from the checkpoint's generation_config.json.")
    _add_option_flags(group, per_request=False)


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    """The options that belong to one request."""
    _add_option_flags(parser.add_argument_group("the reply"), per_request=True)


def _add_option_flags(group: argparse._ArgumentGroup, per_request: bool) -> None:
    for name, option in _flagged_options(per_request).items():
        names = option.flags or [f"--{name.replace('_', '-')}"]
        spelling = SPELLINGS.get(name) or {"type": get_args(option.annotation)[0]}
        group.add_argument(*names, dest=name, help=option.help, **spelling)


def _flagged_options(per_request: bool) -> dict[str, Option]:
    return {
        name: option for name, option in OPTIONS.items() if option.flags != () and option.per_request == per_request
    }


def _given_options(args: argparse.Namespace, per_request: bool) -> Json:
    values = {name: getattr(args, name) for name in _flagged_options(per_request)}
    return {name: value for name, value in values.items() if value is not None}


def sampling_options(args: argparse.Namespace) -> Json:
    return _given_options(args, per_request=False)


def request_options(args: argparse.Namespace) -> Json:
    """From the flags of `add_request_flags`, with the files that they name read."""
    options = _given_options(args, per_request=True)
    if "tools" in options:
        tools = json_or_file(options["tools"])
        options["tools"] = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if "json_schema" in options:
        options["json_schema"] = json_or_file(options["json_schema"])
    return options


def settings(args: argparse.Namespace) -> Json:
    return {field.name: getattr(args, field.name, None) for field in fields(Settings)}


def load_model(args: argparse.Namespace, **overrides: Any) -> LLM:
    return load(args.model, **settings(args) | overrides)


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


def follow_rank_zero(args: argparse.Namespace) -> None:
    """Only rank 0 returns, and runs the command. Any other loads its share of the model, and exits with rank 0."""
    if launched_rank():
        load_model(args)
