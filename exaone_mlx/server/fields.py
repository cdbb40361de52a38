"""Reading the fields of a request that mean the same on every protocol."""

import os
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..chat.options import ANSWER_FORMATS, OPTIONS
from ..config import Json
from ..errors import InputError, require
from .access import parse_json

F = TypeVar("F", bound="Fields")
THINKING_BUDGETS = {"none": 0, "minimal": 256, "low": 2048, "medium": 8192, "high": None, "xhigh": None, "max": None}
THINKING_SWITCHES = ("enable_thinking", "think", "thinking", "reasoning", "reasoning_effort")
MAX_TOKEN_ID_DIGITS = 9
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


class Fields(BaseModel):
    """Clients send much that does not concern this server, so unknown fields pass."""

    model_config = ConfigDict(extra="ignore", strict=True)


class Thinking(Fields):
    """As Anthropic spells it."""

    type: str | None = None  # "disabled", or one of a growing list of ways to think
    budget_tokens: int | None = Field(default=None, ge=0)


class Reasoning(Fields):
    """As the Responses API and OpenRouter spell it."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=0)
    exclude: bool | None = None


class Extensions(Fields):
    """Fields that clients bring from other servers and protocols."""

    enable_thinking: bool | None = None
    think: bool | str | None = None  # Ollama's: a switch or an effort
    thinking: Thinking = Thinking()
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    thinking_budget: int | None = Field(default=None, ge=0)


class Formats(Fields):
    response_format: Json | None = None
    output_format: Json | None = None
    structured_outputs: Json = {}


class AnswerFormat(NamedTuple):
    field: str  # as the request spells it
    option: str
    value: Any


def validated(model: type[F], data: Any, where: str = "") -> F:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(filter(None, [where, *map(str, first["loc"])]))
        raise InputError(f"{place}: {first['msg']}") from None


def each_validated(model: type[F], items: list[Any], where: str) -> list[F]:
    """One at a time: pydantic stops every other thread while it checks a list, and lists all of its errors."""
    return [validated(model, item, f"{where}[{i}]") for i, item in enumerate(items)]


def common_options(body: Json, chat: bool) -> Json:
    """Every option is a field of its own name on every protocol, and some have other spellings too.

    A field that would change the reply is honoured or refused.
    """
    _refuse_unsupported(body, chat)
    options = {name: body.get(name) for name in OPTIONS if name not in ANSWER_FORMATS}
    options["template_args"] = body.get("chat_template_kwargs", options["template_args"])
    options["logit_bias"] = _logit_bias(body.get("logit_bias", {}))
    if options["repetition_penalty"] == 0:  # mlx-lm's clients mean "off"
        options["repetition_penalty"] = None
    return options | _thinking_options(_extensions(body)) | _format_option(body)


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


def _logit_bias(given: Any) -> dict[int, Any]:
    """JSON's keys are strings."""
    require(isinstance(given, dict), "logit_bias must map token ids to numbers")
    are_ids = all(key.isdecimal() and len(key) <= MAX_TOKEN_ID_DIGITS for key in given)
    require(are_ids, "logit_bias keys must be token ids")
    return {int(token): bias for token, bias in given.items()}


def _extensions(body: Json) -> Extensions:
    spelled_out = dict(body)
    if isinstance(body.get("thinking"), bool):
        spelled_out["thinking"] = {"type": "enabled" if body["thinking"] else "disabled"}
    if isinstance(body.get("reasoning"), bool):
        spelled_out["reasoning"] = {"enabled": body["reasoning"]}
    return validated(Extensions, spelled_out)


def _thinking_options(given: Extensions) -> Json:
    """Where fields disagree, off wins over on, and a budget in tokens over an effort."""
    require(not given.reasoning.exclude, "reasoning.exclude is not supported")
    switches = [given.enable_thinking, given.reasoning.enabled]
    efforts = [given.reasoning_effort, given.reasoning.effort]
    budgets = [given.thinking.budget_tokens, given.thinking_budget, given.reasoning.max_tokens]
    if given.thinking.type:
        switches.append(given.thinking.type != "disabled")
    if isinstance(given.think, str):
        efforts.append(given.think)
    else:
        switches.append(given.think)
    for effort in filter(None, efforts):
        switches.append(effort != "none")
        budgets.append(effort_budget(effort))

    stated = [switch for switch in switches if switch is not None]
    return {
        "thinking": all(stated) if stated else None,
        "thinking_budget": next((budget for budget in budgets if budget is not None), None),
    }


def effort_budget(effort: str) -> int | None:
    require(effort in THINKING_BUDGETS, f"the reasoning effort must be one of {', '.join(THINKING_BUDGETS)}")
    return THINKING_BUDGETS[effort]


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
    """What a request asks its answer to follow, in any spelling."""
    given = validated(Formats, body)
    structured = given.structured_outputs
    for name, value in structured.items():
        known = name in ("json", "json_object", "regex", "choice")
        require(known or not value, f"structured_outputs.{name} is not supported")
    schemas = {
        "response_format": _format_schema(given.response_format),
        "output_format": _format_schema(given.output_format),
        "text.format": _format_schema(_inner_format(body, "text")),
        "output_config.format": _format_schema(_inner_format(body, "output_config")),
        "guided_json": body.get("guided_json"),
        "json_schema": body.get("json_schema"),
        "structured_outputs.json": structured.get("json"),
        "structured_outputs.json_object": {"type": "object"} if structured.get("json_object") else None,
    }
    formats = [
        AnswerFormat(field, "json_schema", _schema(schema, field))
        for field, schema in schemas.items()
        if schema is not None
    ]
    for option in ("regex", "choice"):
        spellings = {
            option: body.get(option),
            f"guided_{option}": body.get(f"guided_{option}"),
            f"structured_outputs.{option}": structured.get(option),
        }
        formats += [AnswerFormat(field, option, value) for field, value in spellings.items() if value is not None]
    return formats


def _inner_format(body: Json, field: str) -> Json | None:
    outer = body.get(field)
    format = outer.get("format") if isinstance(outer, dict) else None
    require(isinstance(format, dict | None), f"{field}.format must be an object")
    return format


def _schema(given: Any, field: str) -> Json:
    """vLLM also takes a schema as a string of JSON."""
    schema = parse_json(given.encode(errors="replace"), field) if isinstance(given, str) else given
    require(isinstance(schema, dict), f"{field} must be a JSON schema")
    return dict(schema)


def _format_schema(format: Json | None) -> Json | None:
    """From `response_format` or `text.format`, which nest the schema differently."""
    kind = format.get("type") if format else "text"
    if format is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    require(kind == "json_schema", f"the output format {kind!r} is not supported")
    inner = format.get("json_schema", format)
    require(isinstance(inner, dict) and isinstance(inner.get("schema"), dict), "a json_schema format needs a schema")
    return dict(inner["schema"])
