"""JSON schemas and forced tool calls, as llguidance grammars that leave the reasoning free."""

import json

from ..config import Json
from ..errors import require
from .calls import properties, schema_types
from .options import RequestOptions
from .template import Template
from .tokenizer import CALL, END_CALL, END_THINK

# Bounded, so that a reply cannot fill its length with blanks.
JSON_STYLE = {"whitespace_pattern": r"[ \n\t]{1,24}", "coerce_one_of": True}
CALL_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def reply_grammar(template: Template, options: RequestOptions, tools: list[Json], thinking: bool) -> str | None:
    """None if the reply is free."""
    from llguidance import LLMatcher, regex_to_lark

    tokenizer, xml = template.tokenizer, template.xml_calls
    choice = options.get("tool_choice", "auto")
    answers = []
    if choice not in ("auto", "none"):
        if choice != "required":
            function = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
            name = function.get("name") if isinstance(function, dict) else None
            tools = [tool for tool in tools if tool["function"]["name"] == name]
        require(tools, f"tool_choice is {choice!r}, but no such tool was given")
    elif (schema := options.get("json_schema")) is not None:
        answers.append(_json(schema, JSON_STYLE))
    elif (regex := options.get("regex")) is not None:
        answers.append(f"/{regex_to_lark(regex)}/")
    elif strings := options.get("choice"):
        answers += map(_literal, strings)
    else:
        return None
    tools = [] if choice == "none" else tools

    def token(tag: str) -> str:
        require(tag in tokenizer.control, f"this checkpoint has no {tag} token, so tool calls cannot be enforced")
        return f"<[{tokenizer.control[tag]}]>"

    rules = [r"ANYTHING: /(.|\n)*/"]
    if tools:
        answers.append(r'call ("\n" call)*')
        bodies = [(_xml_call if xml else _json_call)(tool["function"]) for tool in tools]
        rules.append(f"call: {token(CALL)} ({' | '.join(bodies)}) {token(END_CALL)}")
        if xml:
            rules.append(r'bare_value[lazy]: /(.|\n)*/ "\n</parameter>"')
    opening = rf'ANYTHING {token(END_THINK)} "\n\n" ' if thinking else ""
    grammar = "\n".join([f"start: {opening}({' | '.join(answers)})", *rules])
    problem = LLMatcher.validate_grammar(grammar, tokenizer.grammar_vocabulary)
    require(not problem, f"the schema cannot be enforced: {problem.partition(chr(10))[0][:300]}")
    return grammar


def _json(schema: Json, style: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': style})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_call(function: Json) -> str:
    opening = f'{{"name": {_literal(function["name"])}, "arguments": '
    parameters = {"type": "object", "additionalProperties": False} | function.get("parameters", {})
    return f'{_literal(opening)} {_json(parameters, CALL_STYLE)} "}}"'


def _xml_call(function: Json) -> str:
    parameters = function.get("parameters", {})
    required = parameters.get("required")
    definitions = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
    parts = [_literal(f"\n<function={function['name']}>\n")]
    for name, schema in properties(parameters).items():
        types = schema_types(schema, parameters)
        if types == {"string"} and isinstance(schema.get("enum"), list):
            value = "(" + " | ".join(_literal(f"{option}\n</parameter>") for option in schema["enum"]) + ")"
        elif not types or "string" in types:
            value = "bare_value"
        else:
            value = _json(schema | definitions, CALL_STYLE) + r' "\n</parameter>"'
        opening = _literal(f"<parameter={name}>\n")
        parts.append(rf'({opening} {value} "\n")' + ("" if isinstance(required, list) and name in required else "?"))
    return " ".join([*parts, _literal("</function>\n")])
