"""The model of `chat` and `generate`: a running server's if one will do, so that the Mac holds only one copy."""

import argparse
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import fields
from typing import Any, Unpack

from ..chat.events import Done, Event, Progress, Reasoning, Result, Stats, Text, ToolCall
from ..chat.options import RequestOptions
from ..chat.prompter import Prompt
from ..config import Json
from ..engine.request import Logprob
from ..errors import ExaoneError, require
from ..llm import LLM
from ..support.folders import files_digest
from ..support.process import launched_rank
from ..support.units import format_bytes
from . import flags
from .display import note
from .running import Server, running_servers, server_at, setup_of

# These change only speed and memory, so a server may have its own where the command leaves them at their defaults.
TUNING = {
    *("prefill_step_size", "decode_concurrency", "memory_limit", "read_ahead", "kernels", "stream_experts"),
    *("prompt_cache_bytes", "prompt_cache_dir", "prompt_cache_dir_bytes", "drafter", "mtp_window", "mtp_rope"),
}
PLAIN_EVENTS = {"progress": Progress, "reasoning": Reasoning, "text": Text, "tool_call": ToolCall}


class RemoteStream:
    """A reply's events, as `LLM.stream` gives them."""

    def __init__(self, server: Server, body: Json, verbose: bool) -> None:
        self._server, self._verbose = server, verbose
        self._connection = server.connect()
        self._socket = self._connection.sock
        self._cancelled_early = False
        with server.failures():
            lines = server.request(self._connection, "/events", body)
            self._chunks = (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: "))
        start = self._next_chunk()
        self._id, self._awaits_load = start["id"], not start["loaded"]

    def __iter__(self) -> Iterator[Event]:
        if self._awaits_load and self._verbose:
            note("The server is loading the model.")
        with closing(self._connection):
            while not isinstance(event := self._next_event(), Done):
                yield event
        yield event

    def answer_now(self) -> None:
        self._tell("/v1/chat/completions/control", {"id": self._id, "action": "reasoning_end"})

    def cancel(self) -> None:
        """The reply ends with a `Done`. While the model loads there is no reply to wait for, so this hangs up."""
        if self._awaits_load:
            self._cancelled_early = True
            self._hang_up()
        else:
            self._tell("/events/cancel", {"id": self._id})

    def _tell(self, path: str, body: Json) -> None:
        try:
            self._server.call(path, body, patient=False)
        except ExaoneError:
            self._hang_up()  # the reader then reports a lost connection

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _next_event(self) -> Event:
        try:
            while (chunk := self._next_chunk())["type"] == "loading":
                if self._verbose:
                    note(f"Loading: {format_bytes(chunk['processed'])} of {format_bytes(chunk['total'])}")
        except ExaoneError:
            if self._cancelled_early:
                return Done(Result(Stats(0), finish_reason="cancelled"))
            raise
        self._awaits_load = False
        return Done(_result(chunk["result"])) if chunk["type"] == "done" else _made(PLAIN_EVENTS[chunk["type"]], chunk)

    def _next_chunk(self) -> Json:
        with self._server.failures():
            chunk: Json = next(self._chunks, {})
        require(chunk, f"the connection to {self._server.url} was lost before the reply ended", ExaoneError)
        if chunk["type"] == "error":
            raise ExaoneError(chunk["error"]["message"])
        return chunk


def _made(kind: Any, given: Json) -> Any:
    """A dataclass from JSON. A server that has run since before an upgrade may send other fields."""
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})


def _result(given: Json) -> Result:
    nested = {
        "stats": _made(Stats, given["stats"]),
        "tool_calls": [_made(ToolCall, call) for call in given["tool_calls"]],
        "logprobs": [Logprob(**entry) for entry in given["logprobs"]],
    }
    return _made(Result, given | nested)


class RemoteModel:
    """What the commands need of an `LLM`, from a server."""

    def __init__(self, server: Server, status: Json, verbose: bool, private: bool) -> None:
        self._server, self._verbose, self._private = server, verbose, private
        self.name, self.is_demo = status["model"], status["is_demo"]

    def stream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> RemoteStream:
        body = {"prompt": prompt, "options": options, "private": self._private}
        return RemoteStream(self._current_server(), body, self._verbose)

    def measure(self, prompt: Prompt, options: Json) -> tuple[int, int]:
        answer = self._current_server().call("/events/check", {"prompt": prompt, "options": options})
        return answer["prompt_tokens"], answer["context_length"]

    def start_loading(self) -> None:
        def load() -> None:
            with suppress(ExaoneError):  # the first reply tries again, and shows the error
                self._server.call("/load", {})

        threading.Thread(target=load, daemon=True).start()

    def _current_server(self) -> Server:
        """A chat goes on after its server has been restarted."""
        if self._server.pid and not self._server.is_running:
            successors = [server for server in running_servers() if server.setup == self._server.setup]
            stopped = f"the server at {self._server.url} has stopped; start it again, with the same settings, to go on"
            require(successors, stopped, ExaoneError)
            self._server = successors[0]
        return self._server


Model = LLM | RemoteModel


def measure(model: Model, prompt: Prompt, options: Json) -> tuple[int, int]:
    """Checks a request without running it. Returns the tokens of its prompt, and those of the context."""
    if isinstance(model, RemoteModel):
        return model.measure(prompt, options)
    return len(model.prepare(prompt, **options).request.prompt), model.context_length


def open_model(args: argparse.Namespace, **overrides: Any) -> AbstractContextManager[Model]:
    """`overrides` are settings for a model that is loaded in this process."""
    found = _named_server(args) if args.url and args.server else _matching_server(args)
    if found is None:
        return flags.load_model(args, **overrides)
    server, status = found
    if args.verbose:
        note(f"Using {status['model']} on the server at {server.url}.")
    private = not args.history and not args.prompt_cache_dir
    return nullcontext(RemoteModel(server, status, args.verbose, private))


def _named_server(args: argparse.Namespace) -> tuple[Server, Json]:
    require(launched_rank() is None, "--url loads no model, so run it without mlx.launch")
    server = server_at(args.url)
    status = server.status()
    if unused := [name for name, value in setup_of(args).items() if server.setup.get(name) != value]:
        note(f"The server keeps its own model and settings, so these have no effect: {_as_flags(unused)}.")
    return server, status


def _matching_server(args: argparse.Namespace) -> tuple[Server, Json] | None:
    if not args.server or launched_rank() is not None:  # the other ranks are loading their shares
        return None
    refusals = []
    for server in running_servers():
        try:
            return server, _status_if_alike(server, args)
        except ExaoneError as reason:
            refusals.append(f"Not using your server at {server.url}: {reason}. `--url {server.url}` uses it anyway.")
    for refusal in refusals:
        note(refusal)
    return None


def _status_if_alike(server: Server, args: argparse.Namespace) -> Json:
    """Raises, with the reason, unless the server answers as the model that `args` would load."""
    ours, theirs = setup_of(args), server.setup
    compared = ours.keys() | (theirs.keys() - TUNING)
    differing = [name for name in compared if ours.get(name) != theirs.get(name)]
    require(not differing, f"it differs in {_as_flags(differing)}")
    status = server.status()
    on_disk = files_digest(theirs.get("model"), theirs.get("adapter_path"), theirs.get("drafter"))
    require(status["files"] == on_disk, "its files have changed since it loaded them; `exaone-mlx unload` renews them")
    return status


def _as_flags(names: list[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in sorted(names))
