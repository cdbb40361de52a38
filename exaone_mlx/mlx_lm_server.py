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
from .chat.options import with_defaults
from .chat.prompter import Prepared, is_conversation
from .cli import serve
from .cli.main import add_version_flag
from .config import Json
from .engine.request import Logprob, Update
from .errors import require
from .llm import LLM
from .runtime.events import Job
from .server.access import SHUTTING_DOWN, Access, Refusal, parse_body, status_of
from .server.app import model_card
from .server.fields import answer_formats, common_options, refuse_system_field
from .server.monitoring import Activity, Health
from .server.protocol import Exchange, loop_field, openai_message, sse
from .support.process import plain_errors

# The handler sorts text by tags. Ours is sorted already, so it gets tags that no reply can contain.
TAGS = {state: f"\0{secrets.token_hex(8)}" for state in ("normal", "reasoning", "tool")}
TRANSITIONS = [(tag, state) for state, tag in TAGS.items()]  # from any state, a tag leads to its own
STATES = mlx_lm.TextStateMachine(dict.fromkeys(TAGS, TRANSITIONS))
CHAT_PATHS, TEXT_PATH = ("/v1/chat/completions", "/chat/completions"), "/v1/completions"
# The handler gets only the fields that shape its response. It would fetch the images in messages, and refuse values
# that we take, such as a max_tokens of -1.
HANDLER_FIELDS = ("model", "stream", "stream_options", "logprobs", "top_logprobs")
# The handler checks these defaults of the other fields, and passes them to `generate`, which ignores them.
UNUSED_DEFAULTS = {"temp": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "max_tokens": 1, "num_draft_tokens": 0}


def _tagged(event: Event) -> str:
    if isinstance(event, ToolCall):
        return TAGS["tool"] + json.dumps({"name": event.name, "arguments": event.arguments}) + TAGS["normal"]
    if isinstance(event, Reasoning):
        return TAGS["reasoning"] + event.text
    if isinstance(event, Text):
        return TAGS["normal"] + event.text
    return ""


class Generator:
    """What the handler expects of its `response_generator`, for one connection."""

    prepared: Prepared  # once the request's body has been read

    def __init__(self, llm: LLM, health: Health, connection: socket.socket) -> None:
        self.llm, self.health, self.connection = llm, health, connection
        self.activity: Activity | None = None  # once the request's line has been read
        # The handler compares origins letter by letter, so it is given only the request's own.
        self.cli_args = SimpleNamespace(**UNUSED_DEFAULTS, allowed_origins=())

    @property
    def is_healthy(self) -> bool:
        return self.health.problem() is None

    def generate(
        self, request: Any, args: Any, progress_callback: Callable[[int, int], None]
    ) -> tuple[Any, Iterator[Any]]:
        context = mlx_lm.GenerationContext(
            has_tool_calling=True,
            has_thinking=True,
            tool_parser=lambda text, tools: json.loads(text),
            text_sm=STATES,
            initial_state="normal",
            prompt=self.prepared.request.prompt,
        )
        return context, self._responses(context, progress_callback)

    def _responses(self, context: Any, on_progress: Callable[[int, int], None]) -> Iterator[Any]:
        """The handler takes one response for each token. A step's text goes with the step's last token."""
        activity = self.activity
        assert activity
        updates: queue.SimpleQueue[Update | Exception] = queue.SimpleQueue()
        job = Job(self.llm, self.prepared, lambda _, update: updates.put(update))
        result = job.reply.result
        activity.results = [result]
        try:
            while not job.reply.done and not self._client_left():
                sent = len(result.tokens)
                events = job.events(updates.get())
                if result.finish_reason == "cancelled":  # the handler would report it as a finished reply
                    raise Refusal(503, SHUTTING_DOWN)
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
                yield self._response(result, last, "".join(map(_tagged, events)), reason)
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
    """The handler writes one choice, and has no way to report a grammar that fails midway."""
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
        self.llm, self.defaults, self.access = llm, defaults, access
        self._role_sent = False
        super().__init__(Generator(llm, health, connection), connection, *rest)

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
            if self.command == "POST" and self.path in (*CHAT_PATHS, TEXT_PATH):
                self._take_body()
        except ConnectionError:
            raise
        except Exception as error:
            activity.fail(error)
            self._answer(status_of(error), {"error": openai_message(error)})
            return False
        return True

    def _take_body(self) -> None:
        """Prepare the request by our rules, and leave the handler a body that it can be trusted with."""
        body = parse_body(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        if body.get("top_logprobs") == -1:  # mlx-lm's value for none
            del body["top_logprobs"]
        chat = self.path in CHAT_PATHS
        refuse_system_field(body)
        options = common_options(body, chat, self.llm.settings.adapter_path)
        _refuse_what_the_handler_cannot_do(body)
        prompt = body.get("messages" if chat else "prompt", [])
        require(not chat or is_conversation(prompt), "messages must be a list with at least one message")
        self.response_generator.prepared = self.llm.prepare(prompt, **with_defaults(options, self.defaults))

        kept = {name: body[name] for name in HANDLER_FIELDS if body.get(name, {}) != {}}
        data = json.dumps(kept | {"messages": [], "prompt": ""}).encode()
        self.rfile.close()
        self.rfile = io.BytesIO(data)
        del self.headers["Content-Length"]
        self.headers["Content-Length"] = str(len(data))

    def handle_completion(self, *arguments: Any) -> None:
        """When a reply fails, the handler only drops the connection, which a client takes for the stream's end."""
        try:
            super().handle_completion(*arguments)
        except ConnectionError:
            raise
        except Exception as error:
            self.response_generator.activity.fail(error)
            if self.stream:  # the status has been sent, so the error goes in the stream
                self.wfile.write(sse(Exchange.error(error)).encode())
            else:
                self._headers_buffer: list[bytes] = []  # it holds a 200 that is not sent yet
                self._answer(status_of(error), Exchange.error(error))

    def generate_response(self, *arguments: Any, **options: Any) -> Json:
        """The handler repeats the role in every chunk, which the OpenAI SDK would join into one long role."""
        response = super().generate_response(*arguments, **options)
        if self._role_sent:
            response["choices"][0].get("delta", {}).pop("role", None)
        self._role_sent = True
        if response["choices"][0]["finish_reason"] and (activity := self.response_generator.activity):
            response["choices"][0] |= loop_field(*activity.results)
        return response

    def handle_models_request(self) -> None:
        self._answer(200, {"object": "list", "data": [model_card(self.llm)]})

    def _answer(self, status: int, content: Json) -> None:
        self._set_completion_headers(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m exaone_mlx.mlx_lm_server", description=__doc__)
    add_version_flag(parser)
    serve.add_shared_arguments(parser)
    with plain_errors(), serve.listening(parser.parse_args()) as serving:
        llm, defaults, access, listener = serving
        llm.open()
        llm.start()
        serve.announce(serving)
        handler = partial(Handler, llm, defaults, access, Health(llm))
        server = ThreadingHTTPServer(("", 0), handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        server.serve_forever()


if __name__ == "__main__":
    main()
