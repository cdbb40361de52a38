"""Reading the fields of a request that mean the same on every protocol."""

import os
from pathlib import Path

from ..chat.options import ANSWER_FORMATS, OPTIONS, logit_bias_from_json
from ..config import Json
from ..errors import require
from .answer_formats import format_option
from .thinking import THINKING_SWITCHES, thinking_options

# Fields of OpenAI, vLLM, SGLang and llama.cpp that would change the reply, and are not implemented.
UNSUPPORTED = (
    "allowed_token_ids",
    "audio",
    "bad_words",
    "chat_template",
    "documents",
    "dry_multiplier",
    "ebnf",
    "grammar",
    "guided_grammar",
    "include_stop_str_in_output",
    "lora",
    "lora_path",
    "min_tokens",
    "mirostat",
    "prompt_logprobs",
    "stop_token_ids",
    "structural_tag",
    "truncate_prompt_tokens",
    "use_beam_search",
    "xtc_probability",
)


def common_options(body: Json, chat: bool) -> Json:
    """Every option is a field of its own name on every protocol, and some have other spellings too.

    A field that would change the reply is honoured or refused.
    """
    _refuse_unsupported(body, chat)
    options = {name: body.get(name) for name in OPTIONS if name not in ANSWER_FORMATS}
    options["template_args"] = body.get("chat_template_kwargs", options["template_args"])
    options["logit_bias"] = logit_bias_from_json(body.get("logit_bias", {}))
    if options["repetition_penalty"] == 0:  # mlx-lm's clients mean "off"
        options["repetition_penalty"] = None
    return options | thinking_options(body) | format_option(body)


def refuse_other_adapter(body: Json, served: str | Path | None) -> None:
    """mlx-lm's clients name an adapter by its path. Paths are compared as text, so a request cannot probe the disk."""
    asked = body.get("adapters")
    if asked is None:
        return
    require(served, "adapters: this server has no adapter; start it with --adapter-path")
    is_served = isinstance(asked, str) and os.path.abspath(asked) == os.path.abspath(str(served))
    require(is_served, "adapters: this server has only the adapter of its --adapter-path; leave the field out")


def _refuse_unsupported(body: Json, chat: bool) -> None:
    for name in UNSUPPORTED:
        require(not body.get(name), f"{name} is not supported")
    opens_a_reply = body.get("add_generation_prompt", True) or body.get("continue_final_message")
    require(opens_a_reply, "add_generation_prompt: false is supported only with continue_final_message")
    if not chat:
        for name in THINKING_SWITCHES:
            require(name not in body, f"{name} needs messages: a plain prompt does not go through the chat template")
