"""Checks a prompt and its options, and turns them into a request for the engine."""

import numbers
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..checkpoint.files import Files
from ..config import Json
from ..engine.request import MAX_DRAFTS, MAX_TOP_LOGPROBS, Request, Sampling, ThinkingBudget, check_number
from ..errors import CheckpointError, ContextError, InputError, require
from .events import Result
from .grammar import reply_grammar
from .messages import Tool, normalize_messages, normalize_tools
from .parser import Parser
from .template import Template
from .tokenizer import CALL, END_THINK, THINK, Tokenizer

Prompt = str | Sequence[int] | Sequence[Json]
DEFAULT_MAX_TOKENS = 32768  # room to reason for 16K tokens, and then to answer
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 1024
SAMPLING_OPTIONS = [field.name for field in fields(Sampling)]


@dataclass(frozen=True)
class Options:
    """Every option of a request but those of `Sampling`. docs/python.md describes them."""

    max_tokens: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    num_draft_tokens: int | str = "auto"
    logit_bias: dict[int, float] | None = None
    logprobs: int | bool = False
    ignore_eos: bool = False
    json_schema: Json | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    tools: Sequence[Tool] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    template_args: Json | None = None

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


@dataclass(frozen=True)
class Prepared:
    request: Request
    parser: Callable[[], Parser]
    next_turn: Callable[[Result], list[int]] | None  # how the conversation's next prompt will begin


def is_conversation(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, dict) for item in prompt[:1])


def with_defaults(options: Json, defaults: Json) -> Json:
    """A request's options over a server's. Template arguments are merged one by one."""
    given = {name: value for name, value in options.items() if value is not None}
    merged = defaults | given
    if isinstance(arguments := given.get("template_args"), dict):
        merged["template_args"] = defaults.get("template_args", {}) | arguments
        if "enable_thinking" in arguments:
            merged["thinking"] = given.get("thinking")
    return merged


class Prompter:
    def __init__(self, files: Files) -> None:
        self.context = files.config.context_length  # `LLM` lowers it to what memory holds
        self.tokenizer = Tokenizer(files)
        self.template = Template(files, self.tokenizer)
        given = files.read_json("generation_config.json", optional=True)
        self.sampling = {name: given[name] for name in SAMPLING_OPTIONS if given.get(name) is not None}
        if given.get("do_sample") is False:
            self.sampling["temperature"] = 0
        try:
            Sampling(**self.sampling)
        except InputError as error:
            raise CheckpointError(f"generation_config.json: {error}") from None

    def token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, self.context)
        else:
            tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
            require(
                isinstance(tokens, list | tuple), "a prompt must be text, a list of token ids or a list of messages"
            )
            size = self.tokenizer.vocab_size
            valid = all(isinstance(t, int | numbers.Integral) and 0 <= int(t) < size for t in tokens[: self.context])
            require(valid, f"token ids must be integers from 0 to {size - 1}")
        require(tokens, "the prompt is empty")
        message = f"the prompt has {len(tokens)} tokens, but the context holds {self.context}, the reply included"
        require(len(tokens) < self.context, message, ContextError)
        return list(map(int, tokens))

    def prepare(self, prompt: Prompt, given: Json) -> Prepared:
        given = {name: value for name, value in given.items() if value is not None}
        unknown = given.keys() - {*SAMPLING_OPTIONS, *(field.name for field in fields(Options))}
        require(not unknown, f"unknown option: {', '.join(sorted(unknown))}")
        sampling = Sampling(**self.sampling | {name: given.pop(name) for name in SAMPLING_OPTIONS if name in given})
        options, tokenizer = Options(**given), self.tokenizer
        _check(options)

        chat, tools, next_turn = is_conversation(prompt), normalize_tools(options.tools), None
        require(chat or not tools, "tools need a list of messages, not a plain prompt")
        if chat:
            messages = normalize_messages(prompt)
            arguments = dict(options.template_args or {})
            if options.thinking is not None or options.thinking_budget == 0:
                arguments["enable_thinking"] = options.thinking is not False and options.thinking_budget != 0
            prompt = self.template.render(messages, tools, arguments)

            def next_turn(result: Result) -> list[int]:
                return self.template.encode_up_to_next_turn(
                    messages + normalize_messages([result.message]), tools, arguments
                )

        tokens = self.token_ids(prompt)
        thinking = chat and tokenizer.decode(tokens[-4:]).rstrip().endswith(THINK) and END_THINK in tokenizer.control
        budget = None
        if thinking and options.thinking_budget:
            budget = ThinkingBudget(
                options.thinking_budget, tokenizer.control[END_THINK], tokenizer.encode(f"\n{END_THINK}\n\n")
            )
        bias = self._logit_bias(options.logit_bias or {})
        if options.tool_choice == "none" and tools and CALL in tokenizer.control:
            bias[tokenizer.control[CALL]] = -1e9
        grammar = self._grammar(options, tools, thinking)
        ignore_eos = options.ignore_eos and not grammar  # nothing can follow the end of a grammar
        request = Request(
            tokens,
            min(options.max_tokens or DEFAULT_MAX_TOKENS, self.context - len(tokens)),
            sampling,
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            depth=None if options.num_draft_tokens == "auto" else int(options.num_draft_tokens),
            stop_tokens=frozenset() if ignore_eos else tokenizer.stop_tokens,
            logit_bias=bias,
            top_logprobs=None if options.logprobs is False else 0 if options.logprobs is True else options.logprobs,
            budget=budget,
            grammar=grammar,
        )
        stop, one_call = list(filter(None, options.stop_strings)), not options.parallel_tool_calls
        return Prepared(request, lambda: Parser(tokenizer, chat, thinking, tools, stop, one_call), next_turn)

    def _logit_bias(self, given: dict[int, float]) -> dict[int, float]:
        require(isinstance(given, dict), "logit_bias must map token ids to numbers")
        for token, bias in given.items():
            check_number("a token id in logit_bias", token, 0, self.tokenizer.vocab_size - 1, whole=True)
            check_number("a value in logit_bias", bias, -100, 100)
        return dict(given)

    def _grammar(self, options: Options, tools: list[Json], thinking: bool) -> str | None:
        choice, schema = options.tool_choice, options.json_schema
        if choice not in ("auto", "none"):
            if choice != "required":
                function = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
                name = function.get("name") if isinstance(function, dict) else None
                tools = [tool for tool in tools if tool["function"]["name"] == name]
            require(tools, f"tool_choice is {choice!r}, but no such tool was given")
            schema = None
        elif schema is None:
            return None
        callable_tools = [] if choice == "none" else tools
        return reply_grammar(self.tokenizer, thinking, schema, callable_tools, self.template.xml_calls)


def _check(options: Options) -> None:
    for name, low in (("max_tokens", 1), ("thinking_budget", 0), ("seed", -(2**63))):
        if (value := getattr(options, name)) is not None:
            check_number(name, value, low, whole=True)
    if options.num_draft_tokens != "auto":
        check_number('num_draft_tokens, unless "auto",', options.num_draft_tokens, 0, MAX_DRAFTS, whole=True)
    if not isinstance(options.logprobs, bool):
        check_number("logprobs", options.logprobs, 0, MAX_TOP_LOGPROBS, whole=True)
    stop = options.stop_strings
    strings = isinstance(stop, list | tuple) and all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in stop)
    message = f"stop must be at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters"
    require(strings and len(stop) <= MAX_STOP_STRINGS, message)
    for name in ("json_schema", "template_args"):
        require(isinstance(getattr(options, name), dict | None), f"{name} must be a JSON object")
    require(isinstance(options.thinking, bool | None), "thinking must be True or False")
