"""The fields of a request that mean the same on every protocol, turned into the options of `chat/options.py`.

`batch` reads its plain lines with this module, and would start far more slowly if this imported pydantic.
"""

import os
from itertools import chain
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

from ..chat.options import ANSWER_FORMATS, OPTIONS, logit_bias_from_json
from ..config import Json
from ..engine.request import Sampling
from ..errors import require
from .access import parse_json

Neutral = dict[str, tuple[Any, ...]]  # fields, each with the values at which it changes nothing

# A field, and all the spellings that other servers have for it. The first that a request gives wins.
SPELLINGS = {
    "template_args": ("chat_template_kwargs", "template_args"),
    "max_tokens": ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "max_new_tokens"),
    "stop": ("stop", "stop_sequences"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "thinking": ("thinking", "template_args.thinking"),
    "reasoning_effort": ("reasoning_effort", "reasoning.reasoning_effort", "template_args.reasoning_effort"),
    "thinking_budget": (
        *("thinking.budget_tokens", "thinking_budget", "reasoning.max_tokens", "thinking_token_budget"),
        *("reasoning_budget_tokens", "thinking_budget_tokens", "reasoning_budget"),
        *("template_args.thinking_budget", "custom_params.thinking_budget"),
    ),
}
NO_LIMIT = 2**31  # like any max_tokens, it is lowered to what the context holds
# Values that stand for something else, in llama.cpp, vLLM and mlx-lm. None is the same as leaving the field out.
SENTINELS = {
    "max_tokens": (-1, NO_LIMIT),
    "thinking_budget": (-1, None),
    "seed": (-1, None),
    "repetition_penalty": (0, None),
}

OFF: tuple[Any, ...] = (False, "", [], {})  # False equals 0
# Fields that would change the reply and are not implemented.
UNSUPPORTED: Neutral = {
    # OpenAI and OpenRouter
    **dict.fromkeys(("audio", "functions", "moderation", "suffix", "reasoning.exclude"), OFF),
    "function_call": ("none", "auto"),
    "modalities": ([], ["text"]),
    "web_search_options": (),
    # vLLM
    **dict.fromkeys(("allowed_token_ids", "bad_words", "min_tokens", "stop_token_ids", "use_beam_search"), OFF),
    **dict.fromkeys(("include_stop_str_in_output", "logits_processors", "repetition_detection", "vllm_xargs"), OFF),
    **dict.fromkeys(("guided_grammar", "guided_whitespace_pattern", "structural_tag", "watermarking"), OFF),
    **dict.fromkeys(("cache_salt", "chat_template", "documents", "prompt_embeds", "truncate_prompt_tokens"), OFF),
    **dict.fromkeys(("logprob_token_ids", "prompt_logprobs", "return_prompt_text", "return_token_ids"), OFF),
    "return_tokens_as_token_ids": OFF,
    "include_reasoning": (True,),
    # SGLang
    **dict.fromkeys(("custom_logit_processor", "ebnf", "no_stop_trim", "stop_regex", "watermark"), OFF),
    **dict.fromkeys(("input_ids", "lora_path", "session_params"), OFF),
    **dict.fromkeys(("return_hidden_states", "return_prompt_token_ids", "return_routed_experts"), OFF),
    "separate_reasoning": (True,),
    # llama.cpp
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "samplers", "xtc_probability"), OFF),
    **dict.fromkeys(("generation_prompt", "grammar", "lora", "n_indent", "reasoning_budget_message"), OFF),
    **dict.fromkeys(("n_probs", "post_sampling_probs", "response_fields", "return_tokens"), OFF),
    **dict.fromkeys(("n_cmpl", "tfs_z", "typical_p"), (1,)),
    **dict.fromkeys(("t_max_predict_ms", "top_n_sigma"), (-1, 0)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "parse_tool_calls": (True,),
    "reasoning_format": ("auto", "deepseek"),
    # LM Studio
    "preset": OFF,
    # Ollama, OpenRouter and transformers
    **dict.fromkeys(("format", "options", "top_a", "no_repeat_ngram_size"), OFF),
}
# Our penalties have no window. Each window of llama.cpp and mlx-lm, its value for "no window", and its penalties.
PENALTY_WINDOWS = {
    "repeat_last_n": (-1, ("repetition_penalty", "presence_penalty", "frequency_penalty")),
    "repetition_context_size": (0, ("repetition_penalty",)),
    "presence_context_size": (0, ("presence_penalty",)),
    "frequency_context_size": (0, ("frequency_penalty",)),
}

THINKING_BUDGETS = {"none": 0, "minimal": 256, "low": 2048, "medium": 8192, "high": None, "xhigh": None, "max": None}
THINKING_FIELDS = ("enable_thinking", "think", "thinking", "reasoning", "reasoning_effort", "thinking_budget")
# A switch is one of these fields when it holds a boolean, and an effort when it holds a string. `think` is Ollama's.
SWITCHES = ("enable_thinking", "think", "thinking", "reasoning", "reasoning.enabled", "reasoning.enable")
EFFORTS = ("reasoning_effort", "reasoning.effort", "think")

# The fields that ask for each format of answer. Those of `FORMAT_OBJECTS` wrap their schema in an object with a `type`.
FORMAT_OBJECTS = ("response_format", "output_format", "text.format", "output_config.format")
FORMAT_FIELDS = {
    **dict.fromkeys((*FORMAT_OBJECTS, "guided_json", "json_schema", "structured_outputs.json"), "json_schema"),
    **dict.fromkeys(("regex", "guided_regex", "structured_outputs.regex"), "regex"),
    **dict.fromkeys(("choice", "guided_choice", "structured_outputs.choice"), "choice"),
}

# The types of the fields above that are not options, and so have no check of their own.
TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("enable_thinking", "reasoning.enabled", "reasoning.enable"), (bool,)),
    **dict.fromkeys(("reasoning_effort", "reasoning.effort", "thinking.type"), (str,)),
    **dict.fromkeys(("thinking", "reasoning"), (bool, dict)),
    **dict.fromkeys((*FORMAT_OBJECTS, "structured_outputs"), (dict,)),
    "think": (bool, str),
}
TYPE_NAMES = {bool: "true or false", str: "a string", dict: "an object"}

# Every field that chat and text completions read, besides the prompt.
KNOWN_FIELDS = {
    *(*OPTIONS, *chain(*SPELLINGS.values()), *UNSUPPORTED, *PENALTY_WINDOWS, *FORMAT_FIELDS, *TYPES),
    *("adapters", "add_generation_prompt", "best_of", "echo", "n", "stream", "stream_options", "top_logprobs"),
}


def common_options(body: Json, chat: bool, adapter: str | Path | None = None) -> Json:
    """Every option is a field of its own name on every protocol, and some have other spellings too.

    A field that would change the reply is honoured or refused. `adapter` is the path of the loaded one.
    """
    body = _in_our_spelling(body)
    _refuse_unsupported(body, chat)
    _refuse_other_adapter(body, adapter)
    for name, types in TYPES.items():
        expected = ", or ".join(TYPE_NAMES[kind] for kind in types)
        require(isinstance(value_at(body, name), (*types, NoneType)), f"{name} must be {expected}")
    options = {name: body.get(name) for name in OPTIONS if name not in ANSWER_FORMATS}
    options["logprobs"] = body.get("top_logprobs") or body.get("logprobs", False)
    options["logit_bias"] = logit_bias_from_json(body.get("logit_bias") or {})
    return options | _thinking_options(body) | _format_option(body)


def is_known(name: str, value: Any) -> bool:
    """A field such as `text` is known only by a key inside it, such as `text.format`."""
    inner_keys = value if isinstance(value, dict) else []
    return name in KNOWN_FIELDS or any(f"{name}.{key}" in KNOWN_FIELDS for key in inner_keys)


def value_at(body: Json, path: str) -> Any:
    """The value of a field such as "seed" or "reasoning.effort". None if the request does not give the field."""
    outer, _, inner = path.partition(".")
    value = body.get(outer)
    if not inner:
        return value
    return value.get(inner) if isinstance(value, dict) else None


def _in_our_spelling(given: Json) -> Json:
    body = dict(given)
    for name, spellings in SPELLINGS.items():
        values = (value_at(body, spelling) for spelling in spellings)
        body[name] = next((value for value in values if value is not None), None)
    return without_sentinels(body)


def without_sentinels(fields: Json) -> Json:
    """Each sentinel becomes what it stands for, and fields that are None are dropped."""
    meanings = {name: meaning for name, (sentinel, meaning) in SENTINELS.items() if fields.get(name) == sentinel}
    return {name: value for name, value in (fields | meanings).items() if value is not None}


def _refuse_other_adapter(body: Json, served: str | Path | None) -> None:
    """mlx-lm's clients name an adapter by its path. Paths are compared as text, so a request cannot probe the disk."""
    asked = body.get("adapters")
    if asked is None:
        return
    require(served, "adapters: this server has no adapter; start it with --adapter-path")
    is_served = isinstance(asked, str) and os.path.abspath(asked) == os.path.abspath(str(served))
    require(is_served, "adapters: this server has only the adapter of its --adapter-path; leave the field out")


def refuse_fields(body: Json, unsupported: Neutral, where: str = "") -> None:
    for name, neutral in unsupported.items():
        require(value_at(body, name) in (None, *neutral), f"{name} is not supported{where}")


def refuse_system_field(body: Json) -> None:
    """For chat and text completions, which lack the other protocols' fields for a system prompt."""
    refuse_fields(body, {"system": OFF, "instructions": OFF}, " on this route; send a system message")


def _refuse_unsupported(body: Json, chat: bool) -> None:
    refuse_fields(body, UNSUPPORTED)
    for name, (whole, penalties) in PENALTY_WINDOWS.items():
        penalizes = any(body.get(penalty) not in (None, getattr(Sampling, penalty)) for penalty in penalties)
        require(not penalizes or body.get(name, whole) == whole, f"{name} is not supported: penalties have no window")
    require(body.get("best_of") in (None, body.get("n", 1)), "best_of is not supported")
    opens_a_reply = body.get("add_generation_prompt", True) or body.get("continue_final_message")
    require(opens_a_reply, "add_generation_prompt: false is supported only with continue_final_message")
    if chat:
        require(not body.get("echo"), "echo is supported only by /v1/completions")
    else:
        for name in THINKING_FIELDS:
            require(name not in body, f"{name} needs messages: a plain prompt does not go through the chat template")


def _thinking_options(body: Json) -> Json:
    """Where fields disagree, off wins over on, and a budget in tokens over an effort."""
    switches = [value for name in SWITCHES if isinstance(value := value_at(body, name), bool)]
    efforts = [value for name in EFFORTS if isinstance(value := value_at(body, name), str)]
    budgets = [body.get("thinking_budget")]
    if value_at(body, "template_args.enable_thinking") is False:
        switches.append(False)
    if kind := value_at(body, "thinking.type"):  # Anthropic's: "disabled", or one of a growing list of ways to think
        switches.append(kind != "disabled")
    for effort in filter(None, efforts):
        switches.append(effort != "none")
        budgets.append(effort_budget(effort))
    return {
        "thinking": all(switches) if switches else None,
        "thinking_budget": next((budget for budget in budgets if budget is not None), None),
    }


def effort_budget(effort: str) -> int | None:
    require(effort in THINKING_BUDGETS, f"the reasoning effort must be one of {', '.join(THINKING_BUDGETS)}")
    return THINKING_BUDGETS[effort]


class AnswerFormat(NamedTuple):
    field: str  # as the request spells it
    option: str
    value: Any


def _format_option(body: Json) -> Json:
    formats = answer_formats(body)
    if not formats:
        return {}
    first, *others = formats
    for other in others:
        agreed = (other.option, other.value) == (first.option, first.value)
        require(agreed, f"{first.field} and {other.field} ask for different formats; give only one")
    return {first.option: first.value}


def answer_formats(body: Json) -> list[AnswerFormat]:
    """What a request asks its answer to follow, in any spelling. `body` has passed the checks of `TYPES`."""
    formats = []
    for field, option in FORMAT_FIELDS.items():
        value = _format_schema(value_at(body, field)) if field in FORMAT_OBJECTS else value_at(body, field)
        if value is not None:
            formats.append(AnswerFormat(field, option, _schema(value, field) if option == "json_schema" else value))
    for name, value in body.get("structured_outputs", {}).items():
        field = f"structured_outputs.{name}"
        if value and field not in FORMAT_FIELDS:
            require(name == "json_object", f"{field} is not supported")
            formats.append(AnswerFormat(field, "json_schema", {"type": "object"}))
    return formats


def _schema(given: Any, field: str) -> Json:
    """vLLM also takes a schema as a string of JSON."""
    schema = parse_json(given.encode(errors="replace"), field) if isinstance(given, str) else given
    require(isinstance(schema, dict), f"{field} must be a JSON schema")
    return dict(schema)


def _format_schema(format: Json | None) -> Json | None:
    """From `response_format` or `text.format`, which nest the schema differently."""
    if not format:
        return None
    kind = format.get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return format.get("schema") or {"type": "object"}  # llama.cpp takes a schema here
    require(kind == "json_schema", f"the output format {kind!r} is not supported")
    inner = format.get("json_schema", format)
    require(isinstance(inner, dict) and isinstance(inner.get("schema"), dict), "a json_schema format needs a schema")
    return dict(inner["schema"])
