"""Checks a prompt and its options, and turns them into a request for the engine."""

import numbers
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..checkpoint.files import Files
from ..config import Json
from ..engine.request import OpenReasoning, Quotable, Request, Sampling
from ..errors import CheckpointError, ContextError, InputError, check_number, require
from .events import Result
from .grammar.reply import forces_call, has_answer_format, reply_grammar, tool_choice
from .messages import flatten
from .options import (
    ANSWER_FORMATS,
    DEFAULT_MAX_TOKENS,
    SAMPLING_OPTIONS,
    RequestOptions,
    answer_reader,
    checked,
    stop_strings,
)
from .parser import Parser
from .template import Conversation, Template
from .tokenizer import AFTER_REASONING, CALL, END_CALL, END_THINK, Tokenizer, valid_unicode

Prompt = str | Sequence[int] | Sequence[Json]
MAX_COUNTED_TOKENS = 2**20
MIN_TOKENS_PER_MESSAGE = 3  # an empty one still has an opening mark, a closing mark and a line break
MANY_CHARACTERS = 2**22
MAX_SCORED_CHARACTERS = 2**23  # tokenizing takes some hundred bytes a character
BANNING_BIAS = -1e9
ESTIMATE_MARGIN = 1.1  # for the tokens that counting in parts cuts in two


@dataclass(frozen=True)
class Prepared:
    request: Request
    parser: Callable[[], Parser]
    next_turn: Callable[[Result], list[int]] | None  # how the conversation's next prompt will begin
    read_answer: Callable[[str], Any] | None = None  # for `Result.parsed`


def is_conversation(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], dict)


class Prompter:
    def __init__(self, files: Files) -> None:
        self.model_context = files.config.context_length
        self.context = self.model_context  # lowered at load to what the memory holds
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

    def token_ids(self, prompt: Any, needs_reply: bool = True) -> list[int]:
        tokens: Sequence[Any]
        if isinstance(prompt, str):
            self._estimate(prompt, self.context)
            tokens = self.tokenizer.encode(prompt)
        else:
            tokens = _as_list(prompt)
        require(tokens, "the prompt is empty")
        longest = self.context - 1 if needs_reply else self.context
        if len(tokens) > longest:
            raise self._too_long(len(tokens))
        return self._valid_ids(tokens)

    def tokens_to_score(self, text: Any) -> list[int]:
        """Unlike a prompt, these tokens may be more than the context holds."""
        if not isinstance(text, str):
            require(not is_conversation(text), "score takes text or token ids, not messages")
            return self._valid_ids(_as_list(text))
        message = f"at most {MAX_SCORED_CHARACTERS} characters can be scored at once, not {len(text)}"
        require(len(text) <= MAX_SCORED_CHARACTERS, message)
        return self.tokenizer.encode(text)

    def _valid_ids(self, tokens: Sequence[Any]) -> list[int]:
        size = self.tokenizer.vocab_size
        valid = all(isinstance(token, int | numbers.Integral) and 0 <= int(token) < size for token in tokens)
        require(valid, f"token ids must be integers from 0 to {size - 1}")
        return list(map(int, tokens))

    def count_tokens(self, prompt: Prompt, options: Mapping[str, Any]) -> int:
        """The prompt's length, even beyond the context. Beyond `MAX_COUNTED_TOKENS`, raises `ContextError`.

        Text far longer than the context is counted in parts, and each cut may add a token or two.
        """
        limit = max(MAX_COUNTED_TOKENS, self.context)
        if conversation := self._conversation(prompt, checked(options), limit):
            prompt = conversation.render().markup
        if not isinstance(prompt, str):
            return len(_as_list(prompt))
        estimate = self._estimate(prompt, limit)
        return estimate if estimate > 2 * self.context else len(self.tokenizer.encode(prompt))

    def sampling_for(self, options: RequestOptions) -> Sampling:
        own: Json = {name: value for name, value in options.items() if name in SAMPLING_OPTIONS}
        return Sampling(**self.sampling | own)

    def prepare_scoring(self, tokens: list[int], logprobs: int | bool = True) -> Prepared:
        """A request that has no reply, for tokens that have been checked."""
        top = _alternatives(logprobs)
        request = Request(tokens, max_tokens=0, top_logprobs=top, scores_prompt=top is not None)
        parser = partial(Parser, self.tokenizer, chat=False, thinking=False, tools=[], stop=[])
        return Prepared(request, parser, next_turn=None)

    def prepare(self, prompt: Prompt, given: Mapping[str, Any]) -> Prepared:
        options, tokenizer = checked(given), self.tokenizer
        sampling = self.sampling_for(options)
        conversation = self._conversation(prompt, options, self.context)
        thinking, begun, tools = False, "", []
        if conversation:
            prompt, thinking, begun = conversation.render()
            tools = conversation.tools
        tokens = self.token_ids(prompt)

        bias = self._logit_bias(options.get("logit_bias", {}))
        if tool_choice(options).mode == "none" and tools and CALL in tokenizer.control:
            bias[tokenizer.control[CALL]] = BANNING_BIAS
        grammar = reply_grammar(self.template, options, tools, thinking)
        ignore_eos = options.get("ignore_eos") and not grammar  # nothing can follow the end of a grammar
        seed, depth = options.get("seed"), options.get("num_draft_tokens")
        max_tokens = options.get("max_tokens") or DEFAULT_MAX_TOKENS
        room = self.context - len(tokens)
        request = Request(
            tokens,
            min(max_tokens, room),
            sampling,
            seed=secrets.randbits(63) if seed is None else seed,
            depth=depth if isinstance(depth, int) else None,
            stop_tokens=frozenset() if ignore_eos else tokenizer.stop_tokens,
            logit_bias=bias,
            top_logprobs=_alternatives(options.get("logprobs")),
            thinking=self._thinking(options, tools) if thinking else None,
            grammar=grammar,
            quotable=self._quotable(conversation, options.get("prediction", "")),
        )
        parser = partial(
            Parser,
            tokenizer,
            chat=conversation is not None,
            thinking=thinking,
            tools=tools,
            stop=stop_strings(options),
            one_call=not options.get("parallel_tool_calls", True),
            begun=valid_unicode(begun),
            exact_answer=has_answer_format(options),
            calls_only=forces_call(options),
            limited_by_context=room < max_tokens,
        )
        return Prepared(request, parser, conversation.next_turn if conversation else None, answer_reader(options))

    def _conversation(self, prompt: Prompt, options: RequestOptions, limit: int) -> Conversation | None:
        """None for a plain prompt."""
        if not is_conversation(prompt):
            require(not options.get("tools"), "tools need a list of messages, not a plain prompt")
            require(not options.get("continue_final_message"), "continue_final_message needs a list of messages")
            return None
        fewest_tokens = MIN_TOKENS_PER_MESSAGE * len(prompt)
        if fewest_tokens > limit:
            raise self._too_long(fewest_tokens, exact=False)
        conversation = Conversation(self.template, prompt, options)
        # Rendering makes several copies of the text, so one that is sure to be refused is refused first.
        contents = [message["content"] for message in conversation.messages]
        if sum(map(len, contents)) > MANY_CHARACTERS:
            self._estimate(valid_unicode("\n".join(contents)), limit)
        for name in ANSWER_FORMATS:
            message = f"{name} holds for a whole answer, so it cannot be used with continue_final_message"
            require(not (name in options and conversation.begun_answer), message)
        return conversation

    def _estimate(self, markup: str, limit: int) -> int:
        """Roughly the tokens of a long text, and 0 for a short one. Raises once the count is far beyond `limit`."""
        count = 0
        for count in self.tokenizer.running_counts(markup):
            if count > ESTIMATE_MARGIN * limit:
                raise self._too_long(count, exact=False)
        return count

    def _too_long(self, count: int, exact: bool = True) -> ContextError:
        amount = str(count) if exact else f"over {count}"
        message = f"the prompt has {amount} tokens, but the context holds {self.context}, the reply included"
        if self.context < self.model_context:
            message += (
                f". The model's own is {self.model_context}, but the memory limit leaves room for no more; "
                "a smaller --prefill-step-size leaves more, as does --kv-bits 8 on a GPU"
            )
        return ContextError(message, count, self.context)

    def _quotable(self, conversation: Conversation | None, prediction: Any) -> Quotable:
        if isinstance(prediction, dict):  # as OpenAI's API has it
            require("content" in prediction, 'prediction must be text, or have its text under "content"')
            prediction = prediction["content"]
        predicted = flatten(prediction, "prediction")
        if conversation is None:
            return Quotable(prediction=predicted)
        documents = [message["content"] for message in conversation.messages if message["role"] in ("user", "tool")]
        return Quotable(documents, bool(conversation.tools) and not self.template.xml_calls, predicted)

    def _thinking(self, options: RequestOptions, tools: list[Json]) -> OpenReasoning:
        control = self.tokenizer.control
        return OpenReasoning(
            budget=options.get("thinking_budget") or None,
            end=control[END_THINK],
            closing=self.tokenizer.encode(f"\n{END_THINK}{AFTER_REASONING}"),
            call_end=control.get(END_CALL) if tools else None,
            end_loops=bool(options.get("end_loops", True)),
        )

    def _logit_bias(self, given: Any) -> dict[int, float]:
        require(isinstance(given, dict), "logit_bias must map token ids to numbers")
        for token, bias in given.items():
            check_number("a token id in logit_bias", token, 0, self.tokenizer.vocab_size - 1, whole=True)
            check_number("a value in logit_bias", bias, -100, 100)
        return dict(given)


def _as_list(prompt: Any) -> Sequence[Any]:
    tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    require(isinstance(tokens, list | tuple), "a prompt must be text, a list of token ids or a list of messages")
    return tokens


def _alternatives(logprobs: int | bool | None) -> int | None:
    """How many alternatives go with each token's log-probability. None reports no log-probabilities."""
    if isinstance(logprobs, bool):
        return 0 if logprobs else None
    return logprobs
