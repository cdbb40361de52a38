"""The options of a request, declared once. Checks, flags and the server's fields follow from this."""

import copy
import difflib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, Protocol, TypedDict, cast, get_args, get_type_hints

from ..config import Json
from ..engine.request import MAX_DRAFTS, MAX_TOP_LOGPROBS, Sampling
from ..errors import InputError, check_number, require
from .messages import Tool

DEFAULT_MAX_TOKENS = 32768  # room to reason for 16K tokens, and then to answer
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 1024
MAX_TOKEN_ID_DIGITS = 9
SAMPLING_OPTIONS = [field.name for field in fields(Sampling)]
ANSWER_FORMATS = ("json_schema", "regex", "choice")
OTHER_SPELLINGS = {"response_format": "json_schema", "max_completion_tokens": "max_tokens"}  # for hints

Check = Callable[[str, Any], None]


class PydanticModel(Protocol):
    """What `json_schema` needs of a pydantic model. Importing pydantic itself would slow every start."""

    @classmethod
    def model_json_schema(cls) -> Json: ...

    @classmethod
    def model_validate_json(cls, json_data: str, /) -> Any: ...


@dataclass(frozen=True)
class Option:
    help: str
    check: Check | None = None  # None where the value is checked by the code that reads it
    flags: tuple[str, ...] | None = None  # None is the option's own name; () is no flag
    per_request: bool = False  # makes no sense as a server's default
    annotation: Any = None  # the value's type, filled in from the declaration


def _integer(low: int) -> Check:
    return lambda name, value: check_number(name, value, low, whole=True)


def _instance(kind: type, described: str) -> Check:
    return lambda name, value: require(isinstance(value, kind), f"{name} must be {described}")


def _switch(name: str, value: Any) -> None:
    require(value in (True, False), f"{name} must be True or False")


def _draft_depth(name: str, value: Any) -> None:
    if value != "auto":
        check_number(f'{name}, unless "auto",', value, 0, MAX_DRAFTS, whole=True)


def _logprobs(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        check_number(name, value, 0, MAX_TOP_LOGPROBS, whole=True)


def _is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def _stop(name: str, value: Any) -> None:
    strings = [value] if isinstance(value, str) else value
    message = f"{name} must be at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters"
    require(_is_list_of_strings(strings) and len(strings) <= MAX_STOP_STRINGS, message)
    require(all(len(string) <= MAX_STOP_LENGTH for string in strings), message)


def _regex(name: str, value: Any) -> None:
    require(isinstance(value, str) and value, f"{name} must be a string that is not empty")


def _choice(name: str, value: Any) -> None:
    require(_is_list_of_strings(value) and value, f"{name} must be a list with at least one string")


def _schema(name: str, value: Any) -> None:
    is_model = isinstance(value, type) and hasattr(value, "model_json_schema")
    require(is_model or isinstance(value, dict), f"{name} must be a JSON object, or the class of a pydantic model")


_object = _instance(dict, "a JSON object")


class ChatOptions(TypedDict, total=False):
    """Every option but `tools`, which `LLM.chat` also takes by position. None is the same as leaving one out."""

    max_tokens: Annotated[
        int | None,
        Option(f"reasoning and answer together (default: {DEFAULT_MAX_TOKENS})", _integer(1), ("--max-tokens", "-m")),
    ]
    temperature: Annotated[float | None, Option("0 takes the likeliest token", flags=("--temp", "--temperature"))]
    top_k: Annotated[int | None, Option("sample from this many of the likeliest tokens")]
    top_p: Annotated[float | None, Option("sample from the likeliest tokens that sum to this probability")]
    min_p: Annotated[float | None, Option("drop tokens under this share of the top probability")]
    repetition_penalty: Annotated[float | None, Option("over the prompt and the reply")]
    presence_penalty: Annotated[float | None, Option("over the reply")]
    frequency_penalty: Annotated[float | None, Option("over the reply")]
    seed: Annotated[int | None, Option("(default: random)", _integer(-(2**63)), per_request=True)]
    stop: Annotated[str | Sequence[str] | None, Option("end the answer before this text", _stop, per_request=True)]
    num_draft_tokens: Annotated[
        int | Literal["auto"] | None,
        Option('"auto" (the default), 0 for plain decoding, or an MTP depth', _draft_depth),
    ]
    prediction: Annotated[
        str | Json | None, Option("text that much of the answer will repeat, to draft from", flags=())
    ]
    thinking: Annotated[
        bool | None, Option("answer without reasoning first", _instance(bool, "True or False"), ("--no-think",))
    ]
    thinking_budget: Annotated[int | None, Option("end the reasoning after this many tokens", _integer(0))]
    end_loops: Annotated[
        bool | None, Option("let reasoning that only repeats itself go on", _switch, ("--no-end-loops",))
    ]
    template_args: Annotated[
        Json | None,
        Option("variables for the chat template", _object, ("--chat-template-config", "--chat-template-args")),
    ]
    tool_choice: Annotated[
        str | Json | None, Option('"auto", "none", "required", or the name of a tool', per_request=True)
    ]
    parallel_tool_calls: Annotated[bool | None, Option("if false, only the first call is returned", _switch, ())]
    json_schema: Annotated[
        Json | type[PydanticModel] | None,
        Option("a schema that the answer must follow, or a file with one", _schema, per_request=True),
    ]
    regex: Annotated[
        str | None,
        Option("a regular expression that the whole answer must match", _regex, per_request=True),
    ]
    choice: Annotated[Sequence[str] | None, Option("the answer must be one of these", _choice, per_request=True)]
    continue_final_message: Annotated[
        bool | None,
        Option("carry on from the last message, which is the assistant's", _switch, (), per_request=True),
    ]
    logprobs: Annotated[int | bool | None, Option("True, or a number of alternatives", _logprobs, ())]
    logit_bias: Annotated[dict[int, float] | None, Option("token id to a bias from -100 to 100", flags=())]
    ignore_eos: Annotated[bool | None, Option("carry on past the end of the turn", _switch, ())]


class RequestOptions(ChatOptions, total=False):
    """Every option of a request. docs/python.md describes them."""

    tools: Annotated[
        Sequence[Tool] | None,
        Option("a list of tool schemas, or a file with one; calls are printed as JSON lines", per_request=True),
    ]


def _declared() -> dict[str, Option]:
    options = {}
    for name, hint in get_type_hints(RequestOptions, include_extras=True).items():
        annotation, option = get_args(hint)
        options[name] = replace(option, annotation=annotation)
    return options


OPTIONS = _declared()


def require_known(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        similar = difflib.get_close_matches(OTHER_SPELLINGS.get(name, name), known, n=1, cutoff=0.5)
        hint = f"; did you mean {similar[0]}?" if similar else ""
        raise InputError(f"unknown {what}: {name}{hint}")


def checked(given: Mapping[str, Any]) -> RequestOptions:
    """The options that are not None, once each has passed its check."""
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        require_known("option", name, OPTIONS)
        if check := OPTIONS[name].check:
            check(name, value)
    formats = [name for name in ANSWER_FORMATS if name in options]
    require(len(formats) <= 1, f"{' and '.join(formats)} cannot be used together")
    return cast(RequestOptions, options)


def answer_schema(options: RequestOptions) -> Json | None:
    given = options.get("json_schema")
    if given is None or isinstance(given, dict):
        return given
    from pydantic import PydanticUserError

    try:
        schema = copy.deepcopy(given.model_json_schema())
    except PydanticUserError as error:
        raise InputError(f"{given.__name__} has no JSON schema: {str(error).splitlines()[0]}") from None
    # Unless a model says that it keeps other properties, writing them would be a waste.
    for model in (schema, *schema.get("$defs", {}).values()):
        if "properties" in model:
            model.setdefault("additionalProperties", False)
    return schema


def answer_reader(options: RequestOptions) -> Callable[[str], Any] | None:
    """The function that turns an answer that follows `json_schema` into `Result.parsed`."""
    given = options.get("json_schema")
    if given is None:
        return None
    return json.loads if isinstance(given, dict) else given.model_validate_json


def stop_strings(options: RequestOptions) -> list[str]:
    stop = options.get("stop") or []
    strings = [stop] if isinstance(stop, str) else stop
    return [string for string in strings if string]


def logit_bias_from_json(given: Any) -> dict[int, Any]:
    """The keys of a JSON object are strings, and those of `logit_bias` are token ids."""
    require(isinstance(given, dict), "logit_bias must map token ids to numbers")
    are_ids = all(key.isdecimal() and len(key) <= MAX_TOKEN_ID_DIGITS for key in given)
    require(are_ids, "logit_bias keys must be token ids")
    return {int(token): bias for token, bias in given.items()}


def with_defaults(options: Json, defaults: Json) -> Json:
    """A request's options over a server's. Template arguments are merged one by one."""
    given = {name: value for name, value in options.items() if value is not None}
    merged = defaults | given
    if isinstance(arguments := given.get("template_args"), dict):
        merged["template_args"] = defaults.get("template_args", {}) | arguments
        if "enable_thinking" in arguments:
            merged["thinking"] = given.get("thinking")
    return merged
