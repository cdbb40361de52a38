"""Reading the fields of a request that mean the same on every protocol."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..config import Json
from ..errors import InputError, require

F = TypeVar("F", bound="Fields")
THINKING_BUDGETS = {"none": 0, "minimal": 256, "low": 2048, "medium": 8192, "high": None, "xhigh": None, "max": None}
THINKING_SWITCHES = ("enable_thinking", "think", "thinking", "reasoning", "reasoning_effort")
# Fields of vLLM, SGLang and llama.cpp that would change the reply, and are not implemented.
UNSUPPORTED = (
    "allowed_token_ids",
    "bad_words",
    "chat_template",
    "continue_final_message",
    "documents",
    "ebnf",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_regex",
    "include_stop_str_in_output",
    "min_tokens",
    "regex",
    "stop_token_ids",
    "structural_tag",
    "truncate_prompt_tokens",
    "use_beam_search",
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

    ignore_eos: bool | None = None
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


def validated(model: type[F], data: Any, where: str = "") -> F:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(filter(None, [where, *map(str, first["loc"])]))
        raise InputError(f"{place}: {first['msg']}") from None


def common_options(body: Json, chat: bool) -> Json:
    """The options that every protocol takes. A field that would change the reply is honoured or refused."""
    for name in UNSUPPORTED:
        require(not body.get(name), f"{name} is not supported")
    require(body.get("add_generation_prompt", True), "add_generation_prompt: false is not supported")
    if not chat:
        for name in THINKING_SWITCHES:
            require(name not in body, f"{name} needs messages: a plain prompt does not go through the chat template")

    spelled_out = dict(body)
    if isinstance(body.get("thinking"), bool):
        spelled_out["thinking"] = {"type": "enabled" if body["thinking"] else "disabled"}
    if isinstance(body.get("reasoning"), bool):
        spelled_out["reasoning"] = {"enabled": body["reasoning"]}
    given = validated(Extensions, spelled_out)
    return {"ignore_eos": given.ignore_eos} | _thinking_options(given)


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


def requested_schemas(body: Json) -> dict[str, Json]:
    """The JSON schemas that a request asks for, by the name of the field."""
    formats = validated(Formats, body)
    structured = formats.structured_outputs
    for name, value in structured.items():
        require(name in ("json", "json_object") or not value, f"structured_outputs.{name} is not supported")
    schemas = {
        "response_format": format_schema(formats.response_format),
        "output_format": format_schema(formats.output_format),
        "guided_json": body.get("guided_json"),
        "json_schema": body.get("json_schema"),
        "structured_outputs.json": structured.get("json"),
        "structured_outputs.json_object": {"type": "object"} if structured.get("json_object") else None,
    }
    return {name: _schema(schema, name) for name, schema in schemas.items() if schema is not None}


def _schema(given: Any, name: str) -> Json:
    """vLLM also takes a schema as a string of JSON."""
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    require(isinstance(schema, dict), f"{name} must be a JSON schema")
    return dict(schema)


def format_schema(format: Json | None) -> Json | None:
    """From `response_format` or `text.format`, which nest the schema differently."""
    kind = format.get("type") if format else "text"
    require(kind in ("text", "json_object", "json_schema"), f"the output format {kind!r} is not supported")
    if format is None or kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    inner = format.get("json_schema", format)
    require(isinstance(inner, dict) and isinstance(inner.get("schema"), dict), "a json_schema format needs a schema")
    return dict(inner["schema"])
