"""What a reply is held to, as an llguidance grammar that leaves the reasoning free."""

from functools import lru_cache
from typing import Any, NamedTuple

from ...config import Json
from ...engine.constraint import Grammar, first_problem
from ...errors import InputError, require
from ..options import ANSWER_FORMATS, RequestOptions, answer_schema
from ..schema import listed, properties, referenced
from ..template import Template
from ..tokenizer import AFTER_REASONING, CALL, END_CALL, END_THINK, Tokenizer
from . import lark

# llguidance would tokenize text that the grammar dictates, and take a "<think>" in it for the control token.
NO_FORCING = '%llguidance {"no_forcing": true}'
MAX_CHOICES = 5000
MAX_ENFORCED_TOOLS = 512
COMBINING_KEYWORDS = ("$ref", "anyOf", "oneOf", "allOf")


class ToolChoice(NamedTuple):
    mode: str  # "none", "auto" or "required"
    names: list[str] | None = None  # of the tools that may be called; None allows every tool


def tool_choice(options: RequestOptions) -> ToolChoice:
    """From a mode, one tool, or OpenAI's `allowed_tools`."""
    choice: Any = options.get("tool_choice", "auto")
    if choice in ("none", "auto", "required"):
        return ToolChoice(choice)
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return ToolChoice("required", [_name_of(choice)])
    match choice.get("allowed_tools"):
        case {"mode": "auto", "tools": []}:
            return ToolChoice("none")
        case {"mode": "auto" | "required" as mode, "tools": [*allowed]}:
            return ToolChoice(mode, [_name_of(tool) for tool in allowed])
    raise InputError('tool_choice.allowed_tools must have a list of "tools", and a "mode" of "auto" or "required"')


def _name_of(tool: Any) -> str:
    match tool:
        case str(name) | {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise InputError('tool_choice must be "auto", "none" or "required", or name a tool')


def forces_call(options: RequestOptions) -> bool:
    return tool_choice(options).mode == "required"


def has_answer_format(options: RequestOptions) -> bool:
    return not forces_call(options) and any(name in options for name in ANSWER_FORMATS)


def reply_grammar(template: Template, options: RequestOptions, tools: list[Json], thinking: bool) -> Grammar | None:
    """None if the reply is free. The grammar is compiled here, on the caller's thread."""
    choice = tool_choice(options)
    functions = _callable_functions(choice, tools)
    has_free_text = not forces_call(options) and not has_answer_format(options)
    if has_free_text and choice.names is None and not any(function.get("strict") for function in functions):
        return None
    require(len(functions) <= MAX_ENFORCED_TOOLS, f"calls can be enforced for at most {MAX_ENFORCED_TOOLS} tools")

    writer = _Writer(template, thinking)
    answers = [writer.answer(options)] if has_answer_format(options) else []
    if has_free_text:
        # Only a strict tool is held to its schema, since a schema also fixes the order of the arguments.
        functions = [function if function.get("strict") else _unchecked(function) for function in functions]
        answers.append(f"{lark.ANY_TEXT} (call {lark.ANY_TEXT})*")
    elif functions:
        answers.append(r'call ("\n" call)*')
    try:
        return writer.grammar(answers, functions)
    except InputError:
        if not functions:
            raise
    return writer.grammar(answers, [_usable(function, template) for function in functions])


def _callable_functions(choice: ToolChoice, tools: list[Json]) -> list[Json]:
    """The prompt shows every tool, whichever are allowed, so that it stays in the prefix cache."""
    if choice.mode == "none":
        return []
    functions = [tool["function"] for tool in tools]
    if choice.names is not None:
        allowed = set(choice.names)
        unknown = sorted(allowed - {function["name"] for function in functions})
        require(not unknown, f"tool_choice allows {', '.join(unknown)}, but no such tool was given")
        functions = [function for function in functions if function["name"] in allowed]
    require(functions or choice.mode == "auto", "tool_choice requires a call, but there is no tool to call")
    return functions


def _unchecked(function: Json) -> Json:
    return {"name": function["name"], "parameters": {"type": "object", "additionalProperties": True}}


def _usable(function: Json, template: Template) -> Json:
    """Tries one tool alone. One that spoils the grammar is refused if it is strict, or else gets free arguments."""
    writer = _Writer(template, thinking=False)
    writer.parameters(function)  # a schema beyond the limits is refused, strict or not
    try:
        writer.grammar(["call"], [function])
    except InputError as error:
        require(not function.get("strict"), f"the strict tool {function['name']}: {error}")
        return _unchecked(function)
    return function


class _Writer:
    def __init__(self, template: Template, thinking: bool) -> None:
        self.tokenizer, self.xml, self.thinking = template.tokenizer, template.xml_calls, thinking
        self.vocabulary = self.tokenizer.grammar_vocabulary

    def answer(self, options: RequestOptions) -> str:
        if (schema := answer_schema(options)) is not None:
            schema = lark.enforceable(schema, "the schema", strict=True, vocabulary=self.vocabulary)
            return lark.json_value(schema, lark.ANSWER_STYLE, strict=True)
        if (pattern := options.get("regex")) is not None:
            return lark.regex(pattern)
        choices = options.get("choice") or []
        require(len(choices) <= MAX_CHOICES, f"choice can have at most {MAX_CHOICES} strings")
        lark.check_length(sum(map(len, choices)))
        return " | ".join(map(lark.literal, choices))

    def grammar(self, answers: list[str], functions: list[Json]) -> Grammar:
        rules = []
        start = f"({' | '.join(answers)})"
        if self.thinking:
            start = f"{lark.ANY_TEXT} {self._token(END_THINK)} {lark.literal(AFTER_REASONING)} {start}"
        if functions:
            if self.xml:
                rules += lark.XML_RULES
            bodies = []
            for function in functions:
                bodies.append(self._call_body(function, rules))
                lark.check_length(sum(map(len, bodies)))
            rules.append(f"call: {self._token(CALL)} ({' | '.join(bodies)}) {self._token(END_CALL)}")
        source = "\n".join([NO_FORCING, f"start: {start}", *rules])
        lark.check_length(len(source))
        return _compiled(source, self.tokenizer, self.thinking)

    def parameters(self, function: Json) -> Json:
        what = f"the schema of the tool {function['name']}"
        schema = lark.enforceable(function.get("parameters", {}), what, bool(function.get("strict")), self.vocabulary)
        target = referenced(schema, schema)
        if target is not schema and isinstance(target, dict):  # as pydantic writes a model that contains itself
            schema = {key: value for key, value in schema.items() if key != "$ref"} | target
        required = listed(schema, "required")
        is_whole_list = all(isinstance(name, str) and name in properties(schema) for name in required)
        if is_whole_list and not any(keyword in schema for keyword in COMBINING_KEYWORDS):
            schema = {"additionalProperties": False} | schema
        allows_object = "type" not in schema or "object" in listed(schema, "type")
        require(allows_object or not function.get("strict"), f"{what} must describe an object")
        return schema | {"type": "object"}

    def _call_body(self, function: Json, rules: list[str]) -> str:
        name, strict = function["name"], bool(function.get("strict"))
        schema = self.parameters(function)
        if self.xml:
            opening, closing = f"\n<function={name}>\n", "</function>\n"
            arguments = lark.XmlArguments(schema, strict, rules).rule()
        else:
            opening, closing = f'{{"name": {lark.literal(name)}, "arguments": ', "}"
            arguments = lark.json_value(schema, lark.CALL_STYLE, strict)
        return f"{lark.literal(opening)} {arguments} {lark.literal(closing)}"

    def _token(self, tag: str) -> str:
        control = self.tokenizer.control
        require(tag in control, f"this checkpoint has no {tag} token, so tool calls cannot be enforced")
        return f"<[{control[tag]}]>"


@lru_cache(maxsize=8)  # an agent sends the same tools on every turn
def _compiled(source: str, tokenizer: Tokenizer, thinking: bool) -> Grammar:
    try:
        source.encode()
    except UnicodeEncodeError:
        raise InputError("a choice or a name that is to be enforced is not valid Unicode") from None
    grammar = Grammar(source, tokenizer.grammar_vocabulary)
    up_to_answer = tokenizer.encode(END_THINK + AFTER_REASONING) if thinking else []
    problem = first_problem(grammar.matcher, up_to_answer)
    require(not problem, f"the schema or pattern cannot be enforced: {problem}")
    return grammar
