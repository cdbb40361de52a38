"""Flags that several commands share."""

import argparse
import json
from dataclasses import fields
from typing import Any

from ..chat.prompter import SAMPLING_OPTIONS
from ..config import Json
from ..errors import InputError
from ..llm import LLM, load
from ..startup import Settings
from ..textfile import read_text

DEMO_NOTICE = "Using the bundled demo model, a toy that knows a few tricks. Give --model for the real K-EXAONE."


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


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", help="a folder or a Hugging Face id (default: the bundled toy model)")
    add("--dtype", help="float32, bfloat16 or float16 (default: as stored)")
    add("--kv-bits", type=int, choices=[4, 8], help="quantize the global layers' keys and values")
    add("--prefill-step-size", type=int, help="the most prompt tokens read in one pass (default: 2048)")
    add("--memory-limit", metavar="SIZE", help="for weights and caches (default: what the GPU may wire)")
    add("--prompt-cache-bytes", metavar="SIZE", help="memory for prompts already read (default: 16GB, if free)")
    add("--prompt-cache-dir", metavar="DIR", help="also keep them in this folder, across restarts")
    add("--prompt-cache-dir-bytes", metavar="SIZE", help="the most that the folder holds (default: 32GB)")
    add(
        "--kernels",
        choices=["auto", "off"],
        help="off uses only stock MLX operations (default: auto)",
    )
    add("--mtp-window", type=int, help="the MTP layer's attention span; 0 is all (default: as in config.json)")
    add("--no-mtp-rope", dest="mtp_rope", action="store_false", help="run the MTP layer without RoPE")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "sampling", "Defaults come from the checkpoint's generation_config.json."
    ).add_argument
    add("--max-tokens", "-m", type=int, help="reasoning and answer together (default: 32768)")
    add("--temp", "--temperature", dest="temperature", type=float)
    add("--top-k", type=int)
    for name in ("top-p", "min-p", "repetition-penalty", "presence-penalty", "frequency-penalty"):
        add(f"--{name}", type=float)
    add("--num-draft-tokens", type=draft_depth, help='"auto" (the default), 0 for plain decoding, or an MTP depth')
    add("--no-think", dest="thinking", action="store_false", default=None, help="answer without reasoning first")
    add("--thinking-budget", type=int, metavar="TOKENS", help="end the reasoning after this many tokens")
    add("--chat-template-config", "--chat-template-args", dest="template_args", type=json_object, metavar="JSON")


def sampling_options(args: argparse.Namespace) -> Json:
    names = [*SAMPLING_OPTIONS, "max_tokens", "num_draft_tokens", "thinking", "thinking_budget", "template_args"]
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def load_model(args: argparse.Namespace, **settings: Any) -> LLM:
    return load(args.model, **{field.name: getattr(args, field.name, None) for field in fields(Settings)} | settings)
