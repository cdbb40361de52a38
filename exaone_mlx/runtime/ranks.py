"""Keeps several processes in step.

Every rank runs the same engine. Rank 0 sends its commands and its clock before each step; all else
follows from those, since the reductions leave the same logits on every rank.
"""

import hashlib
import json
import os
import sys
import threading
import time
from typing import Any, NoReturn, cast

import mlx.core as mx
import numpy as np

from ..errors import CheckpointError, require

HEARTBEAT_SECONDS = 1.0
SILENCE_VARIABLE, SILENCE_SECONDS = "EXAONE_MLX_RANK_TIMEOUT", 120
DIGEST_BYTES = 7  # so that it fits a signed 64-bit integer


class Ranks:
    def __init__(self) -> None:
        self.group = mx.distributed.init(strict=True)
        self.rank, self.size = self.group.rank(), self.group.size()
        self._heard = time.monotonic()
        self._closed = threading.Event()

    def _sum(self, values: np.ndarray) -> np.ndarray:
        with mx.stream(mx.cpu):
            total = np.array(mx.distributed.all_sum(mx.array(values), group=self.group))
        self._heard = time.monotonic()
        return total

    def gather(self, value: int) -> list[int]:
        """Every rank's value. Each rank adds its own to zeros, since a sum is all that the ranks exchange."""
        values = np.zeros(self.size, np.int64)
        values[self.rank] = value
        return cast(list[int], self._sum(values).tolist())

    def require_same(self, description: str, what: str) -> None:
        digest = hashlib.blake2b(description.encode(), digest_size=DIGEST_BYTES).digest()
        digests = self.gather(int.from_bytes(digest))
        odd = [rank for rank, other in enumerate(digests) if other != digests[0]]
        require(not odd, f"rank {', '.join(map(str, odd))} and rank 0 have different {what}", CheckpointError)

    def broadcast(self, commands: list[Any], now: float) -> tuple[list[Any], float]:
        # JSON and not pickle: the links between ranks are not authenticated.
        data = np.frombuffer(json.dumps(commands).encode() if commands else b"", np.uint8)
        header = np.array([data.size, int(now * 1e6)], np.int64)
        # The other ranks add zeros, so each sum is what rank 0 sent.
        is_sender = self.rank == 0
        size, microseconds = self._sum(header if is_sender else np.zeros_like(header))
        if size:
            commands = json.loads(self._sum(data if is_sender else np.zeros(size, np.uint8)).tobytes())
        return commands, float(microseconds) / 1e6

    def watch(self) -> None:
        """A collective whose peer has gone may block for ever, so another thread ends the process."""
        patience = float(os.environ.get(SILENCE_VARIABLE, SILENCE_SECONDS))

        def wait() -> None:
            while not self._closed.wait(HEARTBEAT_SECONDS):
                if time.monotonic() - self._heard > patience:
                    self.abort(f"no word from the other ranks for {patience:.0f} seconds")

        threading.Thread(target=wait, daemon=True).start()

    def abort(self, reason: object) -> NoReturn:
        print(f"error: rank {self.rank} is stopping: {reason}", file=sys.stderr, flush=True)
        os._exit(1)

    def close(self) -> None:
        self._closed.set()
