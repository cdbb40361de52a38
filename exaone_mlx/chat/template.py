"""The checkpoint's own chat template, rendered as transformers would, and a conversation under it."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..checkpoint.files import Files
from ..config import Json
from ..errors import CheckpointError, InputError, require
from .events import Result
from .messages import normalize_messages, normalize_tools
from .options import RequestOptions
from .tokenizer import AFTER_REASONING, END_THINK, THINK, Tokenizer

TEMPLATE_FILE = "chat_template.jinja"
RESERVED = {"messages", "tools", "add_generation_prompt"}


def _read_template(files: Files) -> str:
    try:
        return files.read_bytes(TEMPLATE_FILE).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CheckpointError(f"{files.name}/{TEMPLATE_FILE} is not UTF-8; save it as UTF-8") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_named_arguments(message: Json) -> Json:
    """K-EXAONE 2.0's template can show only named arguments, so text that is not JSON becomes the value of one."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        if isinstance(function["arguments"], str):
            function = function | {"arguments": {"arguments": function["arguments"]}}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}


class Template:
    def __init__(self, files: Files, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        settings = files.read_json("tokenizer_config.json", optional=True)
        self._named_tokens = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}
        self.source = settings.get("chat_template") or ""
        if TEMPLATE_FILE in files.sizes:
            self.source = _read_template(files)
        self.xml_calls = "<function=" in self.source  # K-EXAONE 2.0's tool calls

    @cached_property
    def _compiled(self) -> jinja2.Template:
        require(
            self.source and isinstance(self.source, str), "the checkpoint has no chat template; give it a plain prompt"
        )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            return environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is invalid at line {error.lineno}: {error}") from None

    def render(self, messages: list[Json], tools: list[Json], arguments: Json, reply: bool = True) -> str:
        """Markup for `Tokenizer.encode`, in which all that the caller supplied is shielded."""
        require(RESERVED.isdisjoint(arguments), f"template arguments cannot set {', '.join(sorted(RESERVED))}")
        template = self._compiled
        if self.xml_calls:
            messages = [_with_named_arguments(message) for message in messages]
        try:
            given = self.tokenizer.shield({**arguments, "messages": messages, "tools": tools or None})
            return template.render(self._named_tokens | given | {"add_generation_prompt": reply})
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the chat template refused the conversation: {error}") from None


class Rendered(NamedTuple):
    markup: str
    thinking: bool  # whether the reply starts inside its reasoning
    begun: str  # the caller's text that the reply carries on from


class Conversation:
    def __init__(self, template: Template, messages: Any, options: RequestOptions) -> None:
        self.template = template
        self.messages = normalize_messages(messages)
        self.tools = normalize_tools(options.get("tools"))
        self.arguments = dict(options.get("template_args") or {})
        if options.get("thinking_budget") == 0:
            self.arguments["enable_thinking"] = False
        elif "thinking" in options:
            self.arguments["enable_thinking"] = options["thinking"]
        # The start of the reply, where the caller has written it.
        self.begun_reasoning = self.begun_answer = ""
        if options.get("continue_final_message"):
            self._take_final_message()

    def _take_final_message(self) -> None:
        final = self.messages.pop()
        require(final["role"] == "assistant", "continue_final_message needs the last message to be the assistant's")
        require(not final["tool_calls"], "continue_final_message cannot continue a message that has tool calls")
        self.begun_reasoning = final["reasoning_content"].lstrip()
        self.begun_answer = final["content"].lstrip()
        if not self.begun_reasoning and self.begun_answer.startswith(THINK):
            self.begun_reasoning = self.begun_answer.removeprefix(THINK).lstrip()
            self.begun_answer = ""

    def render(self) -> Rendered:
        tokenizer = self.template.tokenizer
        arguments = self.arguments
        if self.begun_reasoning or self.begun_answer:
            arguments = arguments | {"enable_thinking": bool(self.begun_reasoning)}
        markup = self.template.render(self.messages, self.tools, arguments)
        thinking = markup.rstrip().endswith(THINK) and END_THINK in tokenizer.control
        if thinking and self.begun_answer:
            markup += f"{tokenizer.shield(self.begun_reasoning.rstrip())}\n{END_THINK}{AFTER_REASONING}"
            thinking = False
        begun = self.begun_reasoning if thinking else self.begun_answer
        return Rendered(markup + tokenizer.shield(begun), thinking, begun)

    def next_turn(self, result: Result) -> list[int]:
        """How the conversation's next prompt will begin, whatever the next message says."""
        reply: Json = result.message | {
            "content": self.begun_answer + result.text,
            "reasoning_content": self.begun_reasoning + result.reasoning,
        }
        messages = self.messages + normalize_messages([reply])
        next_message = {"role": "tool" if result.tool_calls else "user", "content": ""}
        markup = self.template.render([*messages, next_message], self.tools, self.arguments, reply=False)
        tokens = self.template.tokenizer.encode(markup)
        marks = [i for i, token in enumerate(tokens) if token in self.template.tokenizer.boundaries]
        return tokens[: max(marks, default=0) + 1]
