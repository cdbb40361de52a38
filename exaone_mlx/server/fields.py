"""Reading the fields of a request that mean the same on every protocol."""

import os
from pathlib import Path
from typing import Any

from ..chat.options import ANSWER_FORMATS, OPTIONS, logit_bias_from_json
from ..config import Json
from ..engine.request import Sampling
from ..errors import require
from .answer_formats import format_option
from .thinking import THINKING_SWITCHES, thinking_options

# A field, and all the spellings that other servers have for it. The first that a request gives wins.
SPELLINGS = {
    "template_args": ("chat_template_kwargs", "template_args"),
    "max_tokens": ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"),
    "stop": ("stop", "stop_sequences"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "thinking": ("thinking", "template_args.thinking"),
    "reasoning_effort": ("reasoning_effort", "reasoning.reasoning_effort", "template_args.reasoning_effort"),
    "thinking_budget": (
        *("thinking.budget_tokens", "thinking_budget", "reasoning.max_tokens", "thinking_token_budget"),
        *("reasoning_budget_tokens", "thinking_budget_tokens"),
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
# Fields that would change the reply and are not implemented, with the values at which they change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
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
}
# Our penalties have no window. Each window of llama.cpp and mlx-lm, its value for "no window", and its penalties.
PENALTY_WINDOWS = {
    "repeat_last_n": (-1, ("repetition_penalty", "presence_penalty", "frequency_penalty")),
    "repetition_context_size": (0, ("repetition_penalty",)),
    "presence_context_size": (0, ("presence_penalty",)),
    "frequency_context_size": (0, ("frequency_penalty",)),
}


def common_options(body: Json, chat: bool) -> Json:
    """Every option is a field of its own name on every protocol, and some have other spellings too.

    A field that would change the reply is honoured or refused.
    """
    body = _in_our_spelling(body)
    _refuse_unsupported(body, chat)
    options = {name: body.get(name) for name in OPTIONS if name not in ANSWER_FORMATS}
    options["logit_bias"] = logit_bias_from_json(body.get("logit_bias") or {})
    return options | thinking_options(body) | format_option(body)


def _value_at(body: Json, path: str) -> Any:
    """Of a field such as "seed" or "reasoning.effort". None if the request does not give it."""
    outer, _, inner = path.partition(".")
    value = body.get(outer)
    if not inner:
        return value
    return value.get(inner) if isinstance(value, dict) else None


def _in_our_spelling(given: Json) -> Json:
    body = dict(given)
    for name, spellings in SPELLINGS.items():
        values = (_value_at(body, spelling) for spelling in spellings)
        body[name] = next((value for value in values if value is not None), None)
    for name, (sentinel, meaning) in SENTINELS.items():
        if body.get(name) == sentinel:
            body[name] = meaning
    return {name: value for name, value in body.items() if value is not None}


def refuse_other_adapter(body: Json, served: str | Path | None) -> None:
    """mlx-lm's clients name an adapter by its path. Paths are compared as text, so a request cannot probe the disk."""
    asked = body.get("adapters")
    if asked is None:
        return
    require(served, "adapters: this server has no adapter; start it with --adapter-path")
    is_served = isinstance(asked, str) and os.path.abspath(asked) == os.path.abspath(str(served))
    require(is_served, "adapters: this server has only the adapter of its --adapter-path; leave the field out")


def _refuse_unsupported(body: Json, chat: bool) -> None:
    for name, neutral in UNSUPPORTED.items():
        require(_value_at(body, name) in (None, *neutral), f"{name} is not supported")
    for name, (whole, penalties) in PENALTY_WINDOWS.items():
        penalizes = any(body.get(penalty) not in (None, getattr(Sampling, penalty)) for penalty in penalties)
        require(not penalizes or body.get(name, whole) == whole, f"{name} is not supported: penalties have no window")
    require(body.get("best_of") in (None, body.get("n", 1)), "best_of is not supported")
    opens_a_reply = body.get("add_generation_prompt", True) or body.get("continue_final_message")
    require(opens_a_reply, "add_generation_prompt: false is supported only with continue_final_message")
    if chat:
        require(not body.get("echo"), "echo is supported only by /v1/completions")
    else:
        for name in THINKING_SWITCHES:
            require(name not in body, f"{name} needs messages: a plain prompt does not go through the chat template")
