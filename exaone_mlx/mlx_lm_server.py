"""python -m exaone_mlx.mlx_lm_server: mlx-lm's own HTTP handler, on our engine."""

import argparse
import io
import json
import queue
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from http.server import ThreadingHTTPServer
from types import SimpleNamespace
from typing import Any

from mlx_lm import server as mlx_lm

from .chat.events import Event, Progress, Reasoning, Result, Text, ToolCall
from .chat.messages import is_custom
from .chat.options import DEFAULT_MAX_TOKENS, checked, with_defaults
from .chat.prompter import Prepared, is_conversation
from .cli import serve
from .cli.main import add_version_flag
from .config import Json
from .engine.request import Logprob, Update
from .errors import ExaoneError, require
from .llm import LLM
from .runtime.events import Job
from .server.access import Access, parse_body, status_of
from .server.app import Health, model_card
from .server.fields import answer_formats, common_options, refuse_other_adapter
from .server.monitoring import Activity
from .server.protocol import openai_message
from .support.process import plain_errors

# The handler sorts text by tags. Ours is sorted already, so it gets tags that no reply can contain.
TAGS = {state: f"\0{secrets.token_hex(8)}" for state in ("normal", "reasoning", "tool")}
TRANSITIONS = [(tag, state) for state, tag in TAGS.items()]  # from any state, a tag leads to its own
STATES = mlx_lm.TextStateMachine(dict.fromkeys(TAGS, TRANSITIONS))
# The rest of a body is ours to read. The handler would refuse values that we take, such as a max_tokens of -1.
HANDLER_FIELDS = ("model", "prompt", "messages", "tools", "stream", "stream_options", "logprobs", "top_logprobs")


def tagged(event: Event) -> str:
    if isinstance(event, ToolCall):
        return TAGS["tool"] + json.dumps({"name": event.name, "arguments": event.arguments}) + TAGS["normal"]
    if isinstance(event, Reasoning):
        return TAGS["reasoning"] + event.text
    if isinstance(event, Text):
        return TAGS["normal"] + event.text
    return ""


class Generator:
    """What the handler expects of its `response_generator`, for one connection."""

    def __init__(self, llm: LLM, defaults: Json, health: Health, connection: socket.socket) -> None:
        self.llm, self.defaults, self.health, self.connection = llm, defaults, health, connection
        self.options: Json = {}  # read from the body, since the handler passes on only some fields
        self.messages: Any = None  # kept from the handler, which would fetch their images
        self.failure: Exception | None = None
        self.activity: Activity | None = None  # once the request's line has been read
        sampling = llm.prompter.sampling_for(checked(defaults))
        self.cli_args = SimpleNamespace(
            **vars(sampling),
            temp=sampling.temperature,
            max_tokens=DEFAULT_MAX_TOKENS,
            num_draft_tokens=0,
            allowed_origins=(),  # the handler compares them letter by letter, so it gets only the request's own
        )

    @property
    def is_healthy(self) -> bool:
        return self.health.problem() is None

    def generate(
        self, request: Any, args: Any, progress_callback: Callable[[int, int], None]
    ) -> tuple[Any, Iterator[Any]]:
        activity = self.activity
        assert activity
        options = self.options | {
            "logprobs": args.top_logprobs if args.top_logprobs > 0 else args.logprobs,
            "tools": request.tools,
        }
        prompt = self.messages if request.request_type == "chat" else request.prompt
        try:
            prepared = self.llm.prepare(prompt, **with_defaults(options, self.defaults))
        except Exception as error:
            self.failure = error
            activity.fail(error)
            raise ExaoneError(openai_message(error)) from error
        context = mlx_lm.GenerationContext(
            has_tool_calling=True,
            has_thinking=True,
            tool_parser=lambda text, tools: json.loads(text),
            text_sm=STATES,
            initial_state="normal",
            prompt=prepared.request.prompt,
        )
        return context, self._responses(prepared, context, activity, progress_callback)

    def _responses(
        self, prepared: Prepared, context: Any, activity: Activity, on_progress: Callable[[int, int], None]
    ) -> Iterator[Any]:
        """The handler takes one for each token. A step's text goes with its last token."""
        updates: queue.SimpleQueue[Update | Exception] = queue.SimpleQueue()
        job = Job(self.llm, prepared, lambda _, update: updates.put(update))
        result = job.reply.result
        activity.results = [result]
        try:
            while not job.reply.done and not self._client_left():
                sent = len(result.tokens)
                events = job.events(updates.get())
                context.prompt_cache_count = result.stats.cached_tokens
                for event in events:
                    if isinstance(event, Progress):
                        activity.note_progress(0, event)
                        on_progress(event.read, event.total)
                if len(result.tokens) == sent:
                    continue
                *earlier, last = range(sent, len(result.tokens))
                for index in earlier:
                    yield self._response(result, index)
                # The handler drops the text of a response that says "stop", which is its default anyway.
                reason = "length" if result.finish_reason == "length" else None
                yield self._response(result, last, "".join(map(tagged, events)), reason)
        finally:
            job.cancel()

    def _response(self, result: Result, index: int, text: str = "", reason: str | None = None) -> Any:
        token = result.tokens[index]
        entry = result.logprobs[index] if result.logprobs else Logprob(token, 0.0, top=[])
        top = tuple({"id": id, "token": self.llm.tokenizer.decode([id]), "logprob": value} for id, value in entry.top)
        return mlx_lm.Response(text, token, entry.logprob, reason, top)

    def _client_left(self) -> bool:
        """A socket that the client has closed is readable, and has no data."""
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False


def _refuse_what_the_handler_cannot_do(body: Json) -> None:
    """It writes one choice, and has no way to report a grammar that fails midway."""
    names = [format.field for format in answer_formats(body)]
    defaults = {"tool_choice": "auto", "n": 1, "echo": False}
    names += [name for name, default in defaults.items() if body.get(name, default) != default]
    if isinstance(body.get("tools"), list) and any(map(is_custom, body["tools"])):
        names.append("custom tools")
    require(not names, f"mlx-lm's handler would ignore {', '.join(names)}; use `exaone-mlx serve`")


class Handler(mlx_lm.APIHandler):
    """Adds our access rules and limits, and keeps the handler from fetching images or listing the user's models."""

    rfile: io.BufferedIOBase

    def __init__(
        self, llm: LLM, defaults: Json, access: Access, health: Health, connection: socket.socket, *rest: Any
    ) -> None:
        self.llm, self.access, self._role_sent = llm, access, False
        super().__init__(Generator(llm, defaults, health, connection), connection, *rest)

    def handle_one_request(self) -> None:
        self.response_generator.activity = None
        try:
            with suppress(ConnectionError):  # the client has left
                super().handle_one_request()
        finally:
            if activity := self.response_generator.activity:
                activity.finish()

    def log_request(self, code: Any = 0, size: Any = 0) -> None:
        """Called as a response starts. Our line is written when it has ended."""
        if activity := self.response_generator.activity:
            activity.status = int(code)

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        activity = self.response_generator.activity = Activity(self.command, self.path.partition("?")[0])
        if self.access.allows(origin := self.headers.get("Origin", "")):
            self.response_generator.cli_args.allowed_origins = (origin,)
        try:
            self.access.check(self.command, self.path, self.headers)
            if self.command == "POST":
                self._take_body()
        except ExaoneError as error:
            activity.fail(error)
            self._answer(status_of(error), {"error": str(error)})
            return False
        return True

    def _take_body(self) -> None:
        """Read the body by our rules, and leave the handler only what it can be trusted with."""
        body = parse_body(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        refuse_other_adapter(body, self.llm.settings.adapter_path)
        chat = self.path.endswith("/chat/completions")
        self.response_generator.options = common_options(body, chat)
        _refuse_what_the_handler_cannot_do(body)
        if chat:
            require(is_conversation(body.get("messages", [])), "messages must be a list with at least one message")
            self.response_generator.messages = body["messages"]
            body["messages"] = []
        data = json.dumps({name: body[name] for name in HANDLER_FIELDS if body.get(name, {}) != {}}).encode()
        self.rfile.close()
        self.rfile = io.BytesIO(data)
        del self.headers["Content-Length"]
        self.headers["Content-Length"] = str(len(data))

    def generate_response(self, *arguments: Any, **options: Any) -> Json:
        """The handler repeats the role in every chunk, which the OpenAI SDK would join into one long role."""
        response = super().generate_response(*arguments, **options)
        if self._role_sent:
            response["choices"][0].get("delta", {}).pop("role", None)
        self._role_sent = True
        return response

    def _set_completion_headers(self, status_code: int = 200) -> None:
        """The handler would answer every failure of `generate` with 404."""
        failure = self.response_generator.failure
        super()._set_completion_headers(status_of(failure) if failure else status_code)

    def handle_models_request(self) -> None:
        self._answer(200, {"object": "list", "data": [model_card(self.llm)]})

    def _answer(self, status: int, content: Json) -> None:
        self._set_completion_headers(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m exaone_mlx.mlx_lm_server", description=__doc__)
    add_version_flag(parser)
    serve.add_arguments(parser)
    with plain_errors(), serve.serving(parser.parse_args()) as (llm, defaults, access, listener):
        handler = partial(Handler, llm, defaults, access, Health(llm))
        server = ThreadingHTTPServer(("", 0), handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        server.serve_forever()


if __name__ == "__main__":
    main()
