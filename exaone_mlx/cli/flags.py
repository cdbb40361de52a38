"""The flags that commands share: the settings of `load`, the options of a request, and the rest of mlx-lm's flags."""

import argparse
import json
import logging
from dataclasses import fields
from typing import Any, NamedTuple, get_args

from ..chat.options import OPTIONS, SAMPLING_OPTIONS, Option, checked
from ..checkpoint.hub.download import local_path
from ..config import Json
from ..engine.request import Sampling
from ..errors import InputError, require
from ..llm import LLM, load
from ..settings import KERNELS, KV_BITS, Settings
from ..support.process import launched_rank
from ..support.textfile import read_text

log = logging.getLogger(__name__)
DEMO_NOTICE = "Using the bundled demo model, a toy that knows a few tricks. Give --model for the real K-EXAONE."
NO_TOKEN_LIMIT = 2**31 - 1  # more than any context, which then sets the limit


# Types of arguments. argparse shows their names in its errors.


def unicode_text(text: str) -> str:
    """In the C locale, Python hands over each byte of a Korean argument as a surrogate."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def json_object(text: str) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def draft_depth(text: str) -> int | str:
    return text if text == "auto" else int(text)


def token_limit(text: str) -> int:
    """-1 is no limit, as in mlx-lm."""
    limit = int(text)
    return NO_TOKEN_LIMIT if limit == -1 else limit


def true_or_false(text: str) -> bool:
    return text.lower() not in ("false", "f")  # mlx-lm's rule


def auto_on_or_off(text: str) -> bool | str:
    choices: dict[str, bool | str] = {"auto": "auto", "on": True, "true": True, "off": False, "false": False}
    if text.lower() not in choices:
        raise argparse.ArgumentTypeError(f"expected auto, on or off, not {text!r}")
    return choices[text.lower()]


# The arguments of `add_argument` for a setting or an option, where its declared type does not say enough.
SYNTAX: dict[str, Json] = {
    "kv_bits": {"type": int, "choices": KV_BITS},
    "prompt_cache_bytes": {"metavar": "SIZE"},
    "prompt_cache_dir": {"metavar": "DIR"},
    "prompt_cache_dir_bytes": {"metavar": "SIZE"},
    "memory_limit": {"metavar": "SIZE"},
    "mtp_rope": {"action": "store_false"},
    "kernels": {"choices": KERNELS},
    "drafter": {"metavar": "SOURCE"},
    "adapter_path": {"metavar": "PATH"},
    "stream_experts": {"type": auto_on_or_off, "nargs": "?", "const": True, "metavar": "auto|on|off"},
    "approximate_experts": {"action": "store_true", "default": None},
    "max_tokens": {"type": token_limit},
    "num_draft_tokens": {"type": draft_depth},
    "thinking": {"action": "store_false", "default": None},
    "end_loops": {"action": "store_false", "default": None},
    "template_args": {"type": json_object, "metavar": "JSON"},
    "stop": {"action": "extend", "nargs": "+", "metavar": "TEXT"},
    "choice": {"action": "extend", "nargs": "+", "metavar": "TEXT"},
    "json_schema": {"metavar": "JSON"},
    "tools": {"metavar": "JSON"},
}


def _syntax(name: str, annotation: Any) -> Json:
    value_type, *_ = get_args(annotation) or [annotation]  # the first of a union
    return SYNTAX.get(name, {"type": value_type})


def _flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# The settings of `load`.

SETTINGS = {field.name: field for field in fields(Settings)}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help="a folder or a Hugging Face id (default: the bundled toy model)")
    add_setting_flags(group, *(name for name in SETTINGS if name not in ("read_ahead", "decode_concurrency")))
    _add_mlx_lm_flags(parser)


def add_concurrency_flag(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, "decode_concurrency")


def add_setting_flags(group: argparse._ActionsContainer, *names: str) -> None:
    for name in names:
        annotation, help = get_args(SETTINGS[name].type)
        default = SETTINGS[name].default
        flag = _flag_of(name)
        if default is True:
            flag, help = _flag_of(f"no_{name}"), f"turn off {help}"
        elif default is not None:
            help += f" (default: {default})"
        group.add_argument(flag, dest=name, help=help, **_syntax(name, annotation))


def require_model_for(args: argparse.Namespace, *names: str) -> None:
    for name in names:
        require(args.model or getattr(args, name) in (None, False), f"{_flag_of(name)} needs --model")


def settings(args: argparse.Namespace) -> Json:
    return {name: getattr(args, name, None) for name in SETTINGS}


def load_model(args: argparse.Namespace, **overrides: Any) -> LLM:
    return load(args.model, **settings(args) | overrides)


def follow_rank_zero(args: argparse.Namespace) -> None:
    """Only rank 0 returns, and runs the command. Any other loads its share of the model, and exits with rank 0."""
    if launched_rank():
        load_model(args)


# The options of a request.


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """The options that can also be a server's defaults."""
    group = parser.add_argument_group("sampling", "Defaults come from the checkpoint's generation_config.json.")
    _add_option_flags(group, per_request=False)


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    """The options that belong to one request."""
    _add_option_flags(parser.add_argument_group("the reply"), per_request=True)


def _add_option_flags(group: argparse._ArgumentGroup, per_request: bool) -> None:
    for name, option in _flagged_options(per_request).items():
        names = option.flags or [_flag_of(name)]
        group.add_argument(*names, dest=name, help=option.help, **_syntax(name, option.annotation))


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
        tools = _json_or_file(options["tools"])
        options["tools"] = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if "json_schema" in options:
        options["json_schema"] = _json_or_file(options["json_schema"])
    return options


def _json_or_file(value: str) -> Any:
    inline = value.lstrip().startswith(("{", "["))
    try:
        return json.loads(value if inline else read_text(value))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{'the argument' if inline else value} is not valid JSON: {error}") from None


def check_value(name: str, value: Any) -> None:
    """What can be said of one flag's value with no model loaded."""
    if name == "model":
        local_path(value)
    elif name in SETTINGS:
        Settings.from_keywords({name: value})
    elif name in SAMPLING_OPTIONS:
        Sampling(**{name: value})
    elif name in ("tools", "json_schema"):
        _json_or_file(value)
    elif name in OPTIONS:
        checked({name: value})


# The rest of mlx-lm's flags. --verbose works, and the others are ignored with a notice or refused with advice.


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


IGNORED = ("prompt-concurrency", "prompt-cache-size", "kv-group-size", "quantized-kv-start", "xtc-threshold")
IGNORED_SWITCHES = ("trust-remote-code", "use-default-chat-template", "pipeline")


class Unsupported(NamedTuple):
    advice: str
    off: str | float = ""  # the value that asks for nothing, and so is accepted
    nargs: str | None = None


UNSUPPORTED = {
    "draft-model": Unsupported("the model's own MTP layer drafts, or the one that --drafter names"),
    "chat-template": Unsupported("save the template as chat_template.jinja in the model's folder"),
    "prompt-cache-file": Unsupported("use --prompt-cache-dir, which keeps every prompt that has been prefilled"),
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


def _add_mlx_lm_flags(parser: argparse.ArgumentParser) -> None:
    """Parsing may then raise an `InputError`."""
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
    for name in IGNORED:
        parser.add_argument(f"--{name}", action=Ignore, **hidden)
    for name in IGNORED_SWITCHES:
        parser.add_argument(f"--{name}", action=Ignore, nargs=0, **hidden)
    parser.add_argument("--quantize-activations", "-qa", action=Ignore, nargs=0, **hidden)
    for name, flag in UNSUPPORTED.items():
        parser.add_argument(f"--{name}", action=Refuse, const=flag, type=type(flag.off), nargs=flag.nargs, **hidden)
