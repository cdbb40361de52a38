"""The one thread that runs the engine, since MLX's streams belong to the thread that made them."""

import gc
import itertools
import logging
import os
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from enum import StrEnum
from typing import Any, NamedTuple

import mlx.core as mx

from ..engine.engine import Engine
from ..engine.request import Priority, Request
from ..engine.sequence import Listener
from ..errors import ClosedError, ExaoneError, require
from ..machine.holders import Claim
from ..support.process import Wakefulness, launched_rank
from ..support.threads import Interruptible, own_mlx_streams
from .ranks import HEARTBEAT_SECONDS, Ranks

log = logging.getLogger(__name__)
MAX_PREFETCHES = 16
GENERATION_PROMPT_TOKENS = 8  # at most; the next prompt may write them differently
Start = Callable[[Ranks | None, Claim], Engine]


class Verb(StrEnum):
    SUBMIT = "submit"
    CANCEL = "cancel"
    ANSWER_NOW = "answer now"
    LOGITS = "logits"
    REPORT_IDLE = "report idle"
    WAKE = "wake"  # does nothing but end the wait for a command
    CLOSE = "close"


class EngineCommand(NamedTuple):
    verb: Verb
    id: int = 0  # of its listener, or of the request that it acts on; ids start at 1
    payload: Any = None

    def to_json(self) -> list[Any]:
        payload = self.payload.to_json() if self.verb is Verb.SUBMIT else self.payload
        return [self.verb, self.id, payload]

    @classmethod
    def from_json(cls, data: list[Any]) -> "EngineCommand":
        verb, id, payload = data
        if verb == Verb.SUBMIT:
            payload = Request.from_json(payload)
        return cls(Verb(verb), id, payload)


class NextTurn(NamedTuple):
    after: list[int]  # the prompt that was just answered
    prompt: Callable[[], list[int]]  # how the next prompt will begin

    def is_superseded_by(self, other: "NextTurn") -> bool:
        history = self.after[:-GENERATION_PROMPT_TOKENS]
        return other.after[: len(history)] == history


class Worker:
    """Loads the engine on its own thread, and takes commands for that thread from any other."""

    def __init__(self, start: Start) -> None:
        self._commands: queue.SimpleQueue[EngineCommand] = queue.SimpleQueue()
        self._listeners: dict[int, Callable[[Any], None]] = {}
        self._next_turns: deque[NextTurn] = deque(maxlen=MAX_PREFETCHES)
        self._ids = itertools.count(1)
        self._client: int | None = None  # within `together`
        self._process = os.getpid()
        self._ended = threading.Event()
        self._loading = Interruptible()
        self._awake = Wakefulness()
        self._closing = False
        self._lock = threading.RLock()
        self.ranks: Ranks | None = None
        self.engine: Engine
        started: Future[None] = Future()
        self.thread = threading.Thread(target=self._run, args=(start, started), name="exaone-mlx", daemon=True)
        self.thread.start()
        try:
            failure = started.exception()
        except (KeyboardInterrupt, SystemExit):
            # Left alone, the thread would load the whole model and keep it, or abort Python's exit.
            if launched_rank() is None:  # a rank may be waiting for one that is gone, and its launcher ends it
                self._loading.interrupt()
                self.close()
            raise
        if failure:
            self.close()
            raise failure

    def submit(self, request: Request, listener: Listener) -> int:
        with self.together() as client:
            return self._send(Verb.SUBMIT, replace(request, client=client), listener)

    @contextmanager
    def together(self) -> Iterator[int]:
        """Requests submitted within this block reach the engine in one step, and share one client's turn."""
        self._require_this_process()
        with self._lock:
            outer = self._client
            self._client = outer or next(self._ids)
            try:
                yield self._client
            finally:
                self._client = outer

    def cancel(self, id: int) -> None:
        self._commands.put(EngineCommand(Verb.CANCEL, id))

    def answer_now(self, id: int) -> None:
        self._commands.put(EngineCommand(Verb.ANSWER_NOW, id))

    def logits(self, tokens: list[int]) -> mx.array:
        answers: queue.SimpleQueue[mx.array | Exception] = queue.SimpleQueue()
        self._send(Verb.LOGITS, tokens, answers.put)
        answer = answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def prefetch(self, turn: NextTurn) -> None:
        """Prefill a conversation's next prompt when idle. Its earlier prompts are dropped: they would evict it."""
        with self._lock:
            current = [earlier for earlier in self._next_turns if not earlier.is_superseded_by(turn)]
            self._next_turns = deque([*current, turn], maxlen=MAX_PREFETCHES)
        self._commands.put(EngineCommand(Verb.WAKE))

    def wait_until_idle(self) -> None:
        idle = threading.Event()
        self._send(Verb.REPORT_IDLE, None, lambda _: idle.set())
        idle.wait()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closing = True
            self._commands.put(EngineCommand(Verb.CLOSE))
        if threading.current_thread() is self.thread:
            return
        # Python must not exit while the thread is inside MLX, which would abort. So Ctrl-C waits for the pass to end.
        interrupt = None
        while not self._ended.is_set():
            try:
                self._ended.wait()
            except (KeyboardInterrupt, SystemExit) as error:
                interrupt = error
                log.warning("Waiting for the pass that is running to end.")
        self.thread.join()
        if interrupt:
            raise interrupt

    def _require_this_process(self) -> None:
        message = "a model cannot be used in a forked process, which lacks its thread; load it there, and use 'spawn'"
        require(os.getpid() == self._process, message, ExaoneError)

    def _send(self, verb: Verb, payload: Any, listener: Callable[[Any], None]) -> int:
        self._require_this_process()
        with self._lock:
            require(not self._closing, "the model has been closed", ClosedError)
            id = next(self._ids)
            self._listeners[id] = listener
            self._commands.put(EngineCommand(verb, id, payload))
        return id

    def _run(self, start: Start, started: Future[None]) -> None:
        claim = Claim()
        with ExitStack() as at_end:  # in reverse order
            at_end.callback(self._ended.set)
            at_end.callback(self._awake.end)
            at_end.callback(claim.release)
            at_end.callback(mx.clear_cache)
            at_end.callback(gc.collect)  # the traceback of a failed pass, for one, holds the weights in a cycle
            with own_mlx_streams():
                self._load_and_serve(start, claim, started)

    def _load_and_serve(self, start: Start, claim: Claim, started: Future[None]) -> None:
        try:
            with self._loading:
                self._load(start, claim)
        except KeyboardInterrupt:
            started.set_exception(KeyboardInterrupt())  # a new one: the traceback would keep the weights alive
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # their variables hold the weights
            started.set_exception(error)
        else:
            started.set_result(None)
            self._serve()
            self._next_turns.clear()
            if self.ranks:
                self.ranks.close()
            mx.synchronize()
            del self.engine

    def _load(self, start: Start, claim: Claim) -> None:
        if launched_rank() is not None and (ranks := Ranks()).size > 1:
            self.ranks = ranks
        self.engine = start(self.ranks, claim)
        if self.ranks:
            self.ranks.gather(0)  # the slowest rank may load for minutes, which must not count as silence
            self.ranks.watch()

    def _serve(self) -> None:
        engine, closing = self.engine, False
        idle_waiters: list[Callable[[Any], None]] = []
        while not closing:
            commands: list[EngineCommand] = []
            now = 0.0
            with self._contained():
                commands, now = self._receive()
            for verb, id, payload in commands:
                with self._contained():
                    if verb is Verb.SUBMIT:
                        engine.submit(id, payload, self._take_listener(id))
                    elif verb is Verb.CANCEL:
                        engine.cancel(id)
                    elif verb is Verb.ANSWER_NOW:
                        engine.answer_now(id)
                    elif verb is Verb.LOGITS:
                        self._answer_logits(payload, self._take_listener(id))
                    elif verb is Verb.REPORT_IDLE:
                        idle_waiters.append(self._take_listener(id))
                    elif verb is Verb.CLOSE:
                        closing = True
                        engine.close()
            if engine.busy and not closing:
                with self._contained():
                    self._awake.renew()
                    engine.step(now)
            while idle_waiters and (closing or not self._has_work):
                idle_waiters.pop()(None)

    def _take_listener(self, id: int) -> Callable[[Any], None]:
        """A listener refers to its model. If this thread kept one while idle, `del llm` would free nothing."""
        return self._listeners.pop(id, lambda _: None)

    @property
    def _has_work(self) -> bool:
        return self.engine.busy or bool(self._next_turns)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """An error fails the running requests. With several ranks it ends the process, or they would lose step."""
        try:
            yield
        except Exception as error:
            if self.ranks:
                self.ranks.abort(error)
            log.debug("a pass failed", exc_info=True)
            self.engine.fail_running(error)

    def _answer_logits(self, tokens: list[int], listener: Callable[[Any], None]) -> None:
        try:
            listener(self.engine.logits(tokens))
        except Exception as error:
            listener(error)

    def _receive(self) -> tuple[list[EngineCommand], float]:
        """The commands for the next step, and the time. With several ranks, all get those of rank 0."""
        if not self.ranks:
            return self._take_commands(), time.perf_counter()
        commands = self._take_commands() if self.ranks.rank == 0 else []
        shared, now = self.ranks.broadcast([command.to_json() for command in commands], time.perf_counter())
        return [EngineCommand.from_json(data) for data in shared], now

    def _take_commands(self) -> list[EngineCommand]:
        """Waits for a command if there is no work. When the engine is idle, the next turn is prefetched."""
        commands: list[EngineCommand] = []
        if not self._has_work:
            with suppress(queue.Empty):
                commands.append(self._commands.get(timeout=HEARTBEAT_SECONDS if self.ranks else None))
        with self._lock:  # waits until all that is submitted `together` is in the queue
            while not self._commands.empty():
                commands.append(self._commands.get())
            if commands or self.engine.busy or not self._next_turns:
                return commands
            turn = self._next_turns.pop()
        try:
            prompt = turn.prompt()
        except ExaoneError:  # a conversation that cannot be rendered is simply not prefetched
            return []
        if len(prompt) >= self.engine.context_length or not self.engine.caches.would_keep(len(prompt)):
            return []
        request = Request(prompt, max_tokens=0, priority=Priority.BACKGROUND)
        return [EngineCommand(Verb.SUBMIT, next(self._ids), request)]
