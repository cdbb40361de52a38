"""A conversation with its tools, as the markup of this prompt and the start of the next."""

from typing import Any, NamedTuple

from ..config import Json
from ..errors import require
from .events import Result
from .messages import normalize_messages, normalize_tools
from .options import RequestOptions
from .template import Template
from .tokenizer import AFTER_REASONING, END_THINK, THINK


class Rendered(NamedTuple):
    markup: str
    thinking: bool  # whether the reply starts inside its reasoning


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

    @property
    def has_begun_reply(self) -> bool:
        return bool(self.begun_reasoning or self.begun_answer)

    def render(self) -> Rendered:
        tokenizer = self.template.tokenizer
        arguments = self.arguments
        if self.has_begun_reply:
            arguments = arguments | {"enable_thinking": bool(self.begun_reasoning)}
        markup = self.template.render(self.messages, self.tools, arguments)
        thinking = markup.rstrip().endswith(THINK) and END_THINK in tokenizer.control
        if thinking and self.begun_answer:
            markup += f"{tokenizer.shield(self.begun_reasoning.rstrip())}\n{END_THINK}{AFTER_REASONING}"
            thinking = False
        begun = self.begun_reasoning if thinking else self.begun_answer
        return Rendered(markup + tokenizer.shield(begun), thinking)

    def next_turn(self, result: Result) -> list[int]:
        """How the conversation's next prompt will begin."""
        reply: Json = result.message | {
            "content": self.begun_answer + result.text,
            "reasoning_content": self.begun_reasoning + result.reasoning,
        }
        messages = self.messages + normalize_messages([reply])
        return self.template.encode_up_to_next_turn(messages, self.tools, self.arguments)
